"""Makes the guest's sources smaller, since job scripts keep the install script in a variable.

Linux limits a variable to 128 KiB. Text is only cut out, never written anew, because what a newer
Python writes may not be valid on the image's.
"""

from __future__ import annotations

import ast
import io
import re
import zipfile
from collections import Counter

_WORD = re.compile(rb"\w+")
_EXPORTS = re.compile(rb"^__all__ = \[.*?\]", re.MULTILINE | re.DOTALL)


def shrink(archive: bytes) -> bytes:
    """The name and the text of each module in the archive, with NUL between any two."""
    with zipfile.ZipFile(io.BytesIO(archive)) as opened:
        sources = {name: _without_annotations(opened.read(name)) for name in opened.namelist()}
    words: Counter[bytes] = Counter()
    for source in sources.values():
        words.update(_WORD.findall(_EXPORTS.sub(b"", source)))
    parts = []
    for name, source in sources.items():
        if name.startswith("packaging/"):
            source = _without_unused_functions(source, words)
        parts += [name.encode(), source]
    return b"\0".join(parts)


def _without_annotations(source: bytes) -> bytes:
    """Those of functions, where they fit on a line. A record needs those of its fields."""
    lines = source.split(b"\n")
    annotations = []
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.arg) and node.annotation:
            annotations.append(node.annotation)
        elif isinstance(node, ast.FunctionDef) and node.returns:
            annotations.append(node.returns)
    # From the right, so that one cut does not shift the next.
    for annotation in sorted(annotations, key=lambda node: -node.col_offset):
        line = lines[annotation.lineno - 1]
        start = re.search(rb"(: | -> )$", line[: annotation.col_offset])
        if start and annotation.lineno == annotation.end_lineno:
            lines[annotation.lineno - 1] = line[: start.start()] + line[annotation.end_col_offset :]
    return b"\n".join(lines)


def _without_unused_functions(source: bytes, words: Counter[bytes]) -> bytes:
    """Those whose name is written only once. A private method may be found by a computed name."""
    lines = source.split(b"\n")
    module = ast.parse(source)
    nodes = list(module.body)
    for node in module.body:
        if isinstance(node, ast.ClassDef):
            nodes += node.body
    for node in nodes:
        if not isinstance(node, ast.FunctionDef) or node.name.startswith("_"):
            continue
        if words[node.name.encode()] == 1:
            first = min([node.lineno, *(decorator.lineno for decorator in node.decorator_list)]) - 1
            for number in range(first, node.end_lineno or node.lineno):
                lines[number] = b""
            lines[first] = b" " * node.col_offset + b"pass"
    return b"\n".join(lines)
