"""Zips the code that runs in a builder's container."""

from __future__ import annotations

import io
import marshal
import zipfile
from collections.abc import Iterator
from functools import cache
from importlib.machinery import SourceFileLoader
from importlib.resources import files
from importlib.resources.abc import Traversable
from importlib.util import MAGIC_NUMBER

from fatsqsh.core.constants import HOST_MOUNT_DIR
from fatsqsh.guest.exchange import NO_PYTHON_FILE

_PACKAGES = ("fatsqsh.guest", "packaging", "tomli", "tomli_w")
# The guest may import these of fatsqsh.core, so they keep to Python 3.8 and its own library.
_OF_CORE = """__init__ build_records causes constants file_copier install job_variables kernel
    masking network_faults passed_variables"""
_MAIN = f"""
import os, sys
if sys.version_info < (3, 8):
    sys.exit()
os.remove("{HOST_MOUNT_DIR}/{NO_PYTHON_FILE}")
from fatsqsh.guest.main import main
main()
"""
_ENTRY_POINT = {"__main__.py": _MAIN.encode(), "fatsqsh/__init__.py": b""}
# The rest of the header of a .pyc file that is not compared with its source, as in PEP 552.
_UNCHECKED_BYTECODE = (1).to_bytes(4, "little") + bytes(8)


@cache
def builder_archive() -> bytes:
    """A zip of the sources with bytecode, so an image with our Python version need not compile."""
    members = dict(_ENTRY_POINT)
    for name, file in _modules():
        members[name] = file.read_bytes()
        code = SourceFileLoader(name, str(file)).get_code(name)
        members[f"{name}c"] = MAGIC_NUMBER + _UNCHECKED_BYTECODE + marshal.dumps(code)
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name, data in sorted(members.items()):
            archive.writestr(zipfile.ZipInfo(name), data)
    return buffer.getvalue()


def _modules() -> Iterator[tuple[str, Traversable]]:
    for module in _OF_CORE.split():
        yield f"fatsqsh/core/{module}.py", files("fatsqsh.core") / f"{module}.py"
    for package in _PACKAGES:
        yield from _modules_in(files(package), package.replace(".", "/"))


def _modules_in(package: Traversable, prefix: str) -> Iterator[tuple[str, Traversable]]:
    for entry in package.iterdir():
        if entry.is_dir():
            yield from _modules_in(entry, f"{prefix}/{entry.name}")
        elif entry.name.endswith(".py"):
            yield f"{prefix}/{entry.name}", entry
