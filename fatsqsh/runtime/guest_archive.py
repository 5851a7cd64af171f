"""Packs the guest, and the libraries that it uses, into a zip that Python can run."""

from __future__ import annotations

import io
import marshal
import zipfile
from collections.abc import Iterator
from importlib.machinery import SourceFileLoader
from importlib.resources import files
from importlib.resources.abc import Traversable
from importlib.util import MAGIC_NUMBER

_PACKAGING_MODULES = (
    "__init__",
    "_elffile",
    "_manylinux",
    "_musllinux",
    "_parser",
    "_structures",
    "_tokenizer",
    "markers",
    "requirements",
    "specifiers",
    "tags",
    "utils",
    "version",
)
_ENTRY_POINT = {
    "__main__.py": b"from fatsqsh.guest.build import main\nmain()\n",
    "fatsqsh/__init__.py": b"",
}
_ONLY_FOR_BUILDERS = "fatsqsh/guest/builder/"
# The rest of the header of a .pyc file that is not compared with its source, as in PEP 552.
_UNCHECKED_BYTECODE = (1).to_bytes(4, "little") + bytes(8)


def job_modules() -> dict[str, bytes]:
    """The sources that the install script carries, by their names in the archive."""
    modules = dict(_ENTRY_POINT)
    for name, file in _files():
        if not name.startswith(_ONLY_FOR_BUILDERS):
            modules[name] = file.read_bytes()
    return modules


def builder_archive() -> bytes:
    """With this Python's bytecode, which spares an image that has the same Python the compiling."""
    members = dict(_ENTRY_POINT)
    for name, file in _files():
        members[name] = file.read_bytes()
        code = SourceFileLoader(name, str(file)).get_code(name)
        members[f"{name}c"] = MAGIC_NUMBER + _UNCHECKED_BYTECODE + marshal.dumps(code)
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name, data in sorted(members.items()):
            archive.writestr(zipfile.ZipInfo(name), data)
    return buffer.getvalue()


def _files() -> Iterator[tuple[str, Traversable]]:
    yield from _modules_in(files("fatsqsh.guest"), "fatsqsh/guest")
    yield from _modules_in(files("tomli"), "tomli")
    for module in _PACKAGING_MODULES:
        yield f"packaging/{module}.py", files("packaging") / f"{module}.py"


def _modules_in(package: Traversable, prefix: str) -> Iterator[tuple[str, Traversable]]:
    for entry in package.iterdir():
        if entry.is_dir():
            yield from _modules_in(entry, f"{prefix}/{entry.name}")
        elif entry.name.endswith(".py"):
            yield f"{prefix}/{entry.name}", entry
