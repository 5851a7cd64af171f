"""Packs the guest, and the libraries that it uses, into a zip that Python can run."""

from __future__ import annotations

import ast
import io
import marshal
import zipfile
from collections.abc import Iterator, Mapping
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
_MAIN = "from fatsqsh.guest.build import main\nmain()\n"
_ONLY_FOR_BUILDERS = "fatsqsh/guest/builder/"
# The rest of the header of a .pyc file that is not compared with its source, as in PEP 552.
_UNCHECKED_BYTECODE = (1).to_bytes(4, "little") + bytes(8)


def guest_archive() -> bytes:
    """For the install script. The same sources always give the same bytes."""
    members = {}
    for name, file in _files():
        if not name.startswith(_ONLY_FOR_BUILDERS):
            members[name] = _without_prose(file.read_text("utf-8")).encode()
    return _zipped(members)


def builder_archive() -> bytes:
    """With this Python's bytecode. If the image has the same Python, it starts twice as fast."""
    members = {}
    for name, file in _files():
        members[name] = file.read_bytes()
        code = SourceFileLoader(name, str(file)).get_code(name)
        members[f"{name}c"] = MAGIC_NUMBER + _UNCHECKED_BYTECODE + marshal.dumps(code)
    return _zipped(members)


def _zipped(modules: Mapping[str, bytes]) -> bytes:
    """Running the archive starts a build's entry point."""
    members = {"__main__.py": _MAIN.encode(), "fatsqsh/__init__.py": b"", **modules}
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


def _without_prose(source: str) -> str:
    """Job scripts keep the install script in a variable, and Linux limits one to 128 KiB.

    Docstrings and comments are half of the archive. Line numbers stay, for tracebacks.
    """
    lines = source.split("\n")
    pending: list[ast.Module | ast.ClassDef | ast.FunctionDef] = [ast.parse(source)]
    for node in pending:
        pending += [item for item in node.body if isinstance(item, ast.ClassDef | ast.FunctionDef)]
        if ast.get_docstring(node, clean=False):
            docstring = node.body[0]
            span = range(docstring.lineno - 1, docstring.end_lineno or docstring.lineno)
            for number in span:
                lines[number] = ""
            lines[span[0]] = " " * docstring.col_offset + '""'
    return "\n".join("" if line.lstrip().startswith("# ") else line for line in lines)
