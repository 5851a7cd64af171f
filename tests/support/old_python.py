"""A base image with Python 3.8, the oldest that the guest must run on."""

import re
import shutil
import subprocess
import sys
from pathlib import Path

from scripts.debian import BUILD
from tests.support import artifacts

FROM_CONDA_FORGE = BUILD / "python3.8/bin/python3.8"  # `make test` puts it there
_PIP = "pip==25.0.1"  # the last release for Python 3.8
_UNUSED = ("__pycache__", "config-3.8*", "ensurepip", "idlelib", "site-packages", "test", "*tk*")
# These must match the base's loader, so the base keeps its own.
_C_LIBRARY = re.compile(r"lib(c|dl|m|pthread|rt|util)\.so")


def find_python38():
    """The path of a Python 3.8 that runs, or None. A version manager's shim may not run."""
    for candidate in (FROM_CONDA_FORGE, "python3.8"):
        if not shutil.which(candidate):
            continue
        command = [candidate, "-c", "import sys; print(sys.executable)"]
        done = subprocess.run(command, capture_output=True, text=True)
        if done.returncode == 0:
            return Path(done.stdout.strip()).resolve()
    return None


def base_with(python):
    """The slim base with `python` in place of its own. It is made once, and kept in build/."""
    slim = artifacts.slim_base()

    def make_root(directory):
        root = artifacts.unpack(slim, directory / "root")
        _remove_python(root)
        _copy_python(python, root)
        _install_pip(root / "usr/lib/python3.8/site-packages")
        return root

    return artifacts.made_once("python3.8", [slim, Path(__file__)], make_root)


def _remove_python(root):
    for program in root.glob("usr/bin/python3*"):
        program.unlink()
    for library in root.glob("usr/lib/python3*"):
        shutil.rmtree(library)


def _copy_python(python, root):
    """Python finds its standard library beside its program, so it can move to /usr."""
    command = [python, "-c", "import os; print(os.path.dirname(os.__file__))"]
    source = subprocess.check_output(command, text=True).strip()
    shutil.copytree(source, root / "usr/lib/python3.8", ignore=shutil.ignore_patterns(*_UNUSED))
    shutil.copy(python, root / "usr/bin/python3")

    modules = Path(source).glob("lib-dynload/*.so")
    listing = subprocess.check_output(["ldd", python, *modules], text=True)
    for name, path in set(re.findall(r"(\S+) => (/.+) \(0x", listing)):
        if not _C_LIBRARY.match(name):
            shutil.copy(path, root / "usr/lib" / Path(name).name)


def _install_pip(directory):
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-compile"]
    for_python38 = ["--python-version", "3.8", "--only-binary=:all:"]
    subprocess.run([*pip, *for_python38, "--target", directory, _PIP], check=True)
