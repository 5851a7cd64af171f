"""Packs the code that runs in a container: zipped for a builder, shrunk for the install script.

The install script must be small, since Linux limits a variable to 128 KiB. Shrinking only deletes
text and never regenerates it, because a newer Python may write code that the image's rejects.
"""

from __future__ import annotations

import ast
import io
import marshal
import re
import zipfile
from collections import Counter
from collections.abc import Iterator, Mapping
from functools import cache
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
    "__main__.py": b"from fatsqsh.guest.main import main\nmain()\n",
    "fatsqsh/__init__.py": b"",
}
_NOT_FOR_A_FALLBACK = (
    "fatsqsh/guest/build_requirements.py",
    "fatsqsh/guest/by_difference.py",
    "fatsqsh/guest/kernel_cache.py",
    "fatsqsh/guest/opened_files.py",
)
# The rest of the header of a .pyc file that is not compared with its source, as in PEP 552.
_UNCHECKED_BYTECODE = (1).to_bytes(4, "little") + bytes(8)

_WORD = re.compile(rb"\w+")
_EXPORTS = re.compile(rb"^__all__ = \[.*?\]", re.MULTILINE | re.DOTALL)
_BEFORE_A_COMMENT = re.compile(rb"""^((?:[^"'#]|"[^"\\]*"|'[^'\\]*')*)  # .*""")

_Definition = ast.Module | ast.ClassDef | ast.FunctionDef


def job_modules() -> dict[str, bytes]:
    """The sources that the install script carries, by their names in the archive."""
    modules = dict(_ENTRY_POINT)
    for name, file in _files():
        if name not in _NOT_FOR_A_FALLBACK:
            modules[name] = file.read_bytes()
    return modules


@cache
def builder_archive() -> bytes:
    """A zip of the sources with bytecode, so an image with our Python version need not compile."""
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
    yield from _modules_in(files("fatsqsh.portable"), "fatsqsh/portable")
    yield from _modules_in(files("tomli"), "tomli")
    for module in _PACKAGING_MODULES:
        yield f"packaging/{module}.py", files("packaging") / f"{module}.py"


def _modules_in(package: Traversable, prefix: str) -> Iterator[tuple[str, Traversable]]:
    for entry in package.iterdir():
        if entry.is_dir():
            yield from _modules_in(entry, f"{prefix}/{entry.name}")
        elif entry.name.endswith(".py"):
            yield f"{prefix}/{entry.name}", entry


def shrink(sources: Mapping[str, bytes]) -> bytes:
    """The name and the shrunk source of each module, all separated by NUL bytes."""
    modules = {name: _Module(source) for name, source in sorted(sources.items())}
    words: Counter[bytes] = Counter()
    for module in modules.values():
        module.cut_annotations()
        module.cut_prose()
        words.update(_WORD.findall(_EXPORTS.sub(b"", module.text())))
    parts = []
    for name, module in modules.items():
        if name.startswith("packaging/"):
            module.cut_unused_functions(words)
        parts += [name.encode(), module.text()]
    return b"\0".join(parts)


class _Module:
    """A source being shrunk. Lines are emptied, not removed, so tracebacks keep their numbers."""

    def __init__(self, source: bytes) -> None:
        self._lines = source.split(b"\n")
        self._definitions: list[_Definition] = [ast.parse(source)]
        for definition in self._definitions:  # it grows as the loop goes
            self._definitions += [node for node in definition.body if isinstance(node, _Definition)]
        self._functions = [node for node in self._definitions if isinstance(node, ast.FunctionDef)]

    def text(self) -> bytes:
        return b"\n".join(self._lines)

    def cut_annotations(self) -> None:
        """Cut one-line annotations, except where a NamedTuple or a decorator may read them."""
        annotations = []
        for function in self._functions:
            if function.decorator_list:
                continue
            parameters = [*function.args.args, *function.args.kwonlyargs]
            annotations += [function.returns, *(arg.annotation for arg in parameters)]
        # From the right, so that one cut does not shift the next.
        for annotation in sorted(filter(None, annotations), key=lambda node: -node.col_offset):
            line = self._lines[annotation.lineno - 1]
            before = line[: annotation.col_offset]
            if before.endswith((b": ", b" -> ")) and annotation.lineno == annotation.end_lineno:
                before = before.removesuffix(b": ").removesuffix(b" -> ")
                self._lines[annotation.lineno - 1] = before + line[annotation.end_col_offset :]

    def cut_prose(self) -> None:
        """Cut docstrings and comments, which are half of the text."""
        for definition in self._definitions:
            if ast.get_docstring(definition, clean=False):
                docstring = definition.body[0]
                self._replace(docstring, docstring.lineno, b'""')
        for number, line in enumerate(self._lines):
            if line.lstrip().startswith(b"# "):
                self._lines[number] = b""
            elif b"  # " in line:
                self._lines[number] = _BEFORE_A_COMMENT.sub(rb"\1", line)

    def cut_unused_functions(self, words: Counter[bytes]) -> None:
        """Cut functions named only once. Private ones stay: a computed name may call them."""
        for function in reversed(self._functions):  # the inner ones first
            if not function.name.startswith("_") and words[function.name.encode()] == 1:
                first_line = min(
                    [function.lineno, *(node.lineno for node in function.decorator_list)]
                )
                self._replace(function, first_line, b"pass")

    def _replace(self, node: ast.stmt, first_line: int, text: bytes) -> None:
        for number in range(first_line - 1, node.end_lineno or node.lineno):
            self._lines[number] = b""
        self._lines[first_line - 1] = b" " * node.col_offset + text
