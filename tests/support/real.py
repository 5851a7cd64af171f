"""Real packages and build backends, bases that have them, and plain pip to compare with.

All of it is made once, and kept in build/real.
"""

import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from filelock import FileLock

from fatsqsh.core.files import remove_tree
from scripts import wheels
from scripts.debian import BUILD, PYTHON, scientific_base
from tests.support import artifacts

_DIRECTORY = BUILD / "real"
WHEELS = _DIRECTORY / "wheels"
_FROM_PIP = ["numpy==1.26.4", "pandas==2.1.4", "pip==24.0"]
_BACKENDS = """setuptools==84.2.1 setuptools-scm==10.3.4 wheel==0.48.0 hatchling==1.33.0
    hatch-vcs==0.5.0 editables==0.6 flit-core==4.2.0 poetry-core==2.5.0 pdm-backend==2.5.0
    meson-python==0.22.1 ninja==1.13.2 patchelf==0.19.3.0 scikit-build-core==1.2.1 cmake==4.5.2
    uv-build==0.14.0 tabulate==0.9.0"""
# Each list is one download, since pip takes one version of a package at a time.
_DOWNLOADS = [
    _FROM_PIP,
    ["numpy==2.2.6", "pandas==2.2.3", "pip==24.2"],
    ["numpy==1.23.5", "pandas==1.5.2", "pip==22.3.1"],
    ["pip==25.0"],
    _BACKENDS.split(),
]
_PROGRAMS = ["matplotlib>=3.8", "pytest>=8", "submitit>=1.5"]
# An old release of the tests' own project, where Debian's packages put their files.
_OLD_APP = """
cd /usr/lib/python3/dist-packages; mkdir app app-0.5.egg-info
echo 'WHO = "the base"' >app/__init__.py
printf 'Metadata-Version: 2.1\\nName: app\\nVersion: 0.5\\n' >app-0.5.egg-info/PKG-INFO
"""


def base(installed_by):
    """An image whose NumPy, pandas and pip were installed by "dpkg", or by "pip" over those."""
    _DIRECTORY.mkdir(parents=True, exist_ok=True)
    image = _DIRECTORY / f"{installed_by}.sqsh"
    with FileLock(_DIRECTORY / "lock"):
        if artifacts.is_out_of_date(image, Path(__file__)):
            for requirements in _DOWNLOADS:
                wheels.download(WHEELS, requirements)
            root = _DIRECTORY / installed_by
            remove_tree(root)
            artifacts.spare_python_its_collections(artifacts.unpack(scientific_base(), root))
            _run_in(root, _OLD_APP)
            if installed_by == "pip":
                _run_in(root, f"python3 -m pip install {' '.join(_FROM_PIP)}")
            unfinished = artifacts.pack(root, _DIRECTORY / "unfinished", *artifacts.QUICK_TO_READ)
            unfinished.rename(image)
    return image


def programs():
    """A directory for a job's PYTHONPATH, with programs that researchers use."""
    _DIRECTORY.mkdir(parents=True, exist_ok=True)
    directory = _DIRECTORY / "programs"
    with FileLock(_DIRECTORY / "programs.lock"):
        if not directory.exists():
            unfinished = directory.with_suffix(".unfinished")
            install = [sys.executable, "-m", "pip", "install", "--quiet", "--no-compile"]
            options = [f"--python-version={PYTHON}", "--only-binary=:all:", "--upgrade"]
            options.append("--no-warn-conflicts")
            subprocess.run([*install, *options, "--target", unfinished, *_PROGRAMS], check=True)
            unfinished.rename(directory)
    return directory


def with_plain_pip(installed_by, install, command, checkout=None):
    """What `command` prints in the unpacked base, after the shell text `install` has run there."""
    original = base(installed_by).with_suffix("")
    root = Path(tempfile.mkdtemp(prefix="copy-", dir=_DIRECTORY))
    try:
        # pip replaces files and does not write to them, so hard links will do for a copy.
        subprocess.run(["cp", "-alT", original, root], check=True)
        if checkout:
            shutil.copytree(checkout, root / "opt/src", symlinks=True)
        return _run_in(root, f'cd /opt; {{ {install}; }} >&2; exec "$@"', *command)
    finally:
        remove_tree(root)


def _run_in(root, script, *arguments):
    command = ["bwrap", "--unshare-user", "--uid", "0", "--gid", "0", "--bind", root, "/"]
    command += ["--proc", "/proc", "--dev", "/dev", "--tmpfs", "/tmp"]
    command += ["--ro-bind", WHEELS, "/tmp/wheels", "sh", "-ec", script, "sh", *arguments]
    env = {
        "PATH": "/usr/local/bin:/usr/bin:/bin",
        "HOME": "/root",
        "PIP_NO_INDEX": "1",
        "PIP_NO_CACHE_DIR": "1",
        "PIP_FIND_LINKS": "/tmp/wheels",
        "PIP_BREAK_SYSTEM_PACKAGES": "1",
    }
    done = subprocess.run(command, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


if __name__ == "__main__":
    base("dpkg")
    base("pip")
    programs()
