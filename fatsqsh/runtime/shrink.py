"""Makes the guest's sources smaller, since job scripts keep the install script in a variable.

Linux limits a variable to 128 KiB. Text is only cut out, never written anew, because what a newer
Python writes may not be valid on the image's.
"""

from __future__ import annotations

import ast
import re
from collections import Counter
from collections.abc import Mapping

_WORD = re.compile(rb"\w+")
_EXPORTS = re.compile(rb"^__all__ = \[.*?\]", re.MULTILINE | re.DOTALL)

_Definition = ast.Module | ast.ClassDef | ast.FunctionDef


def shrink(sources: Mapping[str, bytes]) -> bytes:
    """The name and the text of each module, with NUL between any two."""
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
    """Lines are emptied and never removed, so that tracebacks have the right numbers."""

    def __init__(self, source: bytes) -> None:
        self._lines = source.split(b"\n")
        self._definitions: list[_Definition] = [ast.parse(source)]
        for definition in self._definitions:  # it grows as the loop goes
            self._definitions += [node for node in definition.body if isinstance(node, _Definition)]
        self._functions = [one for one in self._definitions if isinstance(one, ast.FunctionDef)]

    def text(self) -> bytes:
        return b"\n".join(self._lines)

    def cut_annotations(self) -> None:
        """Those of functions, where they fit on a line. A record needs those of its fields."""
        annotations = []
        for function in self._functions:
            parameters = [*function.args.args, *function.args.kwonlyargs]
            annotations += [function.returns, *(one.annotation for one in parameters)]
        # From the right, so that one cut does not shift the next.
        for annotation in sorted(filter(None, annotations), key=lambda node: -node.col_offset):
            line = self._lines[annotation.lineno - 1]
            before = line[: annotation.col_offset]
            if before.endswith((b": ", b" -> ")) and annotation.lineno == annotation.end_lineno:
                before = before.removesuffix(b": ").removesuffix(b" -> ")
                self._lines[annotation.lineno - 1] = before + line[annotation.end_col_offset :]

    def cut_prose(self) -> None:
        """Docstrings and comments are half of the text."""
        for definition in self._definitions:
            if ast.get_docstring(definition, clean=False):
                docstring = definition.body[0]
                self._replace(docstring, docstring.lineno, b'""')
        for number, line in enumerate(self._lines):
            if line.lstrip().startswith(b"# "):
                self._lines[number] = b""

    def cut_unused_functions(self, words: Counter[bytes]) -> None:
        """Those whose name is written once. A private method may be found by a computed name."""
        for function in reversed(self._functions):  # the inner ones first
            if not function.name.startswith("_") and words[function.name.encode()] == 1:
                first_line = min(
                    [function.lineno, *(one.lineno for one in function.decorator_list)]
                )
                self._replace(function, first_line, b"pass")

    def _replace(self, node: ast.stmt, first_line: int, text: bytes) -> None:
        for number in range(first_line - 1, node.end_lineno or node.lineno):
            self._lines[number] = b""
        self._lines[first_line - 1] = b" " * node.col_offset + text
