"""Packs the guest, and the libraries that it uses, into a zip that Python can run."""

from __future__ import annotations

import ast
import io
import zipfile
from collections.abc import Iterator
from importlib.resources import files
from importlib.resources.abc import Traversable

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


def guest_archive() -> bytes:
    """Running it starts a build's entry point. The same sources always give the same bytes."""
    sources = {"__main__.py": _MAIN, "fatsqsh/__init__.py": ""}
    for name, file in _files():
        sources[name] = _without_prose(file.read_text("utf-8"))
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name, text in sorted(sources.items()):
            archive.writestr(zipfile.ZipInfo(name), text)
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
