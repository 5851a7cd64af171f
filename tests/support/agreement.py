"""Requests and sites on which a hit, every kind of build and a fallback must agree.

To add one, add a `Case` to `CASES`. Each is run with `fatsqsh run`, and those that are marked
`under_pyxis` also on the cluster.
"""

import json
from collections.abc import Callable, Mapping
from types import MappingProxyType
from typing import NamedTuple

from tests.support.artifacts import PACKAGES, project, wheel
from tests.support.driver import BUILDS_ON_NODE

# Prints what a job sees, as one line: the packages, the variables, and the trees in its arguments.
# Bytecode holds the time of its source, so only its name counts.
DESCRIBE = """
import hashlib, importlib.metadata, json, os, pathlib, re, shutil, sys

def describe(path):
    if path.is_symlink():
        return os.readlink(path)
    if path.is_file() and path.suffix != ".pyc":
        return [path.stat().st_mode, hashlib.sha1(path.read_bytes()).hexdigest()]
    return path.stat().st_mode

paths = [path for top in sys.argv[1:] for path in pathlib.Path(top).rglob("*")]
varying = "FATSQSH_|SKIP_|S(LURM|RUN)|_SLURM|ENROOT|CUDA_|GPU_|ROCR_|ZE_|TMPDIR"
print(json.dumps({
    "python": shutil.which("python3"),
    "packages": sorted([each.name, each.version] for each in importlib.metadata.distributions()),
    "variables": {name: text for name, text in os.environ.items() if not re.match(varying, name)},
    "files": {str(path): describe(path) for path in paths if "/.fatsqsh" not in str(path)},
}))
"""


def _nothing(fat):
    pass


class Case(NamedTuple):
    name: str
    install: dict  # the recipe's [install] table
    files: dict  # of the tarball
    expected: tuple  # paths that the job must see, and packages as name==version
    site: Callable = _nothing  # takes `fat`, and changes its variables or its base
    mounts: Mapping = MappingProxyType({})  # for each target, the files of the host's directory
    trees: tuple = ("/opt", "/usr/local", "/tmp")  # what is compared
    under_pyxis: bool = False


def _mirror_in_environ_d(fat):
    """A directory of wheels, whose path has a space."""
    name, data = wheel("mirrored")
    mirror = fat.write(f"the mirror/{name}", data).parent
    fat.write("enroot/environ.d/50-mirror.env", f'PIP_FIND_LINKS="{mirror}"\n')
    fat.env["ENROOT_CONFIG_PATH"] = fat.tmp_dir / "enroot"


_VENV = [
    "python3 -m venv --without-pip --system-site-packages /opt/venv",
    "echo 'export PATH=/opt/venv/bin:$PATH FROM_PROFILE=1' >>/etc/profile",
    "echo 'FROM_FILE=\"a b\"' >>/etc/environment",
]
_REPLACE_DIRECTORY = ["rm -r /etc/pam.d", "mkdir /etc/pam.d", "echo 1 >/etc/pam.d/new"]
_COMMIT = {"App/note": "one", "top": "two"}

_OLD_TOOL = f"""mkdir -p /{PACKAGES}; cd /{PACKAGES}; mkdir tool space tool-0.1.dist-info
echo old >tool/__init__.py; : >tool/gone.py; : >space/theirs.py; : >space/both.py
printf 'Metadata-Version: 2.1\\nName: tool\\nVersion: 0.1\\n' >tool-0.1.dist-info/METADATA
printf '%s,,\\n' tool/__init__.py tool/gone.py tool-0.1.dist-info/METADATA \\
    tool-0.1.dist-info/RECORD >tool-0.1.dist-info/RECORD"""
_OF_EVERY_KIND = {
    "tool/run.sh": "#!/bin/sh\n",
    "tool/broken.py": "def (",
    "tool/a b é.txt": "",
    "tool/__pycache__/shipped.cpython-39.pyc": "",
    "tool_alone.py": "",
    "tool.pth": "/opt\n",
    "space/both.py": "# ours",
    "tool-1.0.dist-info/entry_points.txt": "[console_scripts]\ntool = tool:main\n",
    "tool-1.0.data/scripts/script": "#!python\n",
    "tool-1.0.data/data/share/tool/note": "note",
    "tool-1.0.data/headers/tool.h": "",
    "tool-1.0.data/purelib/tool/moved.py": "",
}

CASES = [
    Case(
        "wheels with every kind of file, one of which replaces a package",
        install={"setup": [_OLD_TOOL]},
        files=dict(
            [
                wheel("tool", more=_OF_EVERY_KIND, programs=["tool/run.sh"]),
                wheel("other", more={"space/other.py": ""}),
            ]
        ),
        expected=(
            "tool==1.0",
            "/usr/local/bin/tool",
            f"/{PACKAGES}/space/theirs.py",
            f"/{PACKAGES}/space/__pycache__/other.cpython-311.pyc",
            f"/{PACKAGES}/tool/__pycache__/moved.cpython-311.pyc",
        ),
    ),
    Case(
        "a venv from setup, a checkout over the source, and a home with a pip.conf",
        install={"setup": _VENV, "finish": ["cat App/src/main.py >made", "rm App/src/main.py"]},
        files=project(),
        mounts={
            "/opt/src/App": {"src/main.py": "mine"},
            "/root": {".config/pip/pip.conf": "[global]\nrequire-hashes = true\n"},
        },
        expected=("/opt/venv/lib/python3.11/site-packages/left", "/opt/src/made", "app==1.0"),
    ),
    Case(
        "the source in /tmp, a replaced directory of the base, and a mount",
        install={
            "source-dir": "/tmp",
            "setup": [*_REPLACE_DIRECTORY, "echo lost >/tmp/from-setup", "mkdir -p /opt /etc/ci"],
            "finish": ["cat App/note >/opt/made", "echo theirs >/etc/ci/note"],
            "check": ["test -f App/note"],
        },
        files=_COMMIT,
        mounts={"/etc/ci": {"note": "mine"}},
        expected=("/tmp/App/note", "/tmp/top", "/etc/pam.d/new", "/etc/ci/note"),
        trees=("/opt", "/tmp", "/etc/pam.d", "/etc/ci"),
        under_pyxis=True,
    ),
    Case(
        "a mirror in environ.d",
        install={"installer": "uv", "packages": ["mirrored"]},
        files=_COMMIT,
        site=_mirror_in_environ_d,
        expected=("mirrored==1.0",),
    ),
]


class Trial:
    """Sets a case up, and runs it. `launch` takes the mounts, fatsqsh's flags and a command."""

    def __init__(self, fat, case, launch):
        self.fat = fat
        self.case = case
        self.launch = launch
        lines = [f"{key} = {json.dumps(value)}" for key, value in case.install.items()]
        fat.recipe("\n".join(["[install]", *lines]))
        fat.tarball(case.files)
        case.site(fat)
        self.mounts = {}
        for number, (target, files) in enumerate(case.mounts.items()):
            self.mounts[fat.tmp_dir / f"mount-{number}"] = target
            for name, text in files.items():
                fat.write(f"mount-{number}/{name}", text)

    def view(self, *flags, installs=False):
        """What a job sees. It must have left the host's files as they were."""
        flags = ["--no-container-mount-home", *flags]  # the test's own directory is under /tmp
        job = self.launch(self.mounts, flags, ["python3", "-B", "-c", DESCRIBE, *self.case.trees])
        assert job.code == 0, job
        assert (BUILDS_ON_NODE in job.stderr) == installs, job
        for directory, target in self.mounts.items():
            files = [path for path in directory.rglob("*") if path.is_file()]
            found = {str(path.relative_to(directory)): path.read_text() for path in files}
            assert found == self.case.mounts[target]
        view = job.json
        packages = {f"{name}=={version}" for name, version in view["packages"]}
        assert set(self.case.expected) - packages - view["files"].keys() == set()
        return view

    def fallback_view(self):
        return self.view("--cache-dir=/proc/none", installs=True)
