"""Prints an operation's result: a table for people, or JSON."""

from __future__ import annotations

import json
import sys
from collections.abc import Mapping, Sequence

Row = Sequence[str]

_STYLES = {
    "ok": "green",
    "warning": "yellow",
    "failure": "red",
    "damaged": "red",
    "spared": "yellow",
}
_MAX_RICH_ROWS = 300  # rich lays out about a thousand rows a second
_WIDEST_UNFOLDED = 16  # the length of a key, which must not be folded


def print_json(document: Mapping[str, object]) -> None:
    if sys.stdout.isatty():
        print(json.dumps(document, indent=2))
    else:
        print(json.dumps(document))


def print_table(headings: Row, rows: Sequence[Row], right: Row = ()) -> None:
    """`right` names the columns that are aligned to the right. Empty headings are not shown."""
    if not rows:
        return
    rows = [_printable_row(row) for row in rows]
    widths = [max(map(len, column)) for column in zip(headings, *rows, strict=True)]
    if sys.stdout.isatty() and len(rows) <= _MAX_RICH_ROWS:
        _print_folded(headings, rows, right, widths)
    else:
        _print_lines(headings, rows, right, widths)


def printable(text: str) -> str:
    """Escape control characters, which would break a row or control the terminal."""
    if text.isprintable():
        return text
    return "".join(map(_printable_character, text))


def _printable_character(character: str) -> str:
    if character.isprintable():
        return character
    return repr(character)[1:-1]


def _printable_row(row: Row) -> Row:
    return [printable(cell) for cell in row]


def counted(number: int, noun: str) -> str:
    if number == 1:
        return f"1 {noun}"
    return f"{number} {noun}s"


def _print_lines(headings: Row, rows: Sequence[Row], right: Row, widths: list[int]) -> None:
    """Each row is one whole line, for grep."""
    columns = []
    for name, width in zip(headings, widths, strict=True):
        if name in right:
            columns.append(f"%{width}s")
        else:
            columns.append(f"%-{width}s")
    template = "  ".join(columns)
    if any(headings):
        rows = [headings, *rows]
    print("\n".join((template % tuple(row)).rstrip() for row in rows))


def _print_folded(headings: Row, rows: Sequence[Row], right: Row, widths: list[int]) -> None:
    """Long cells fold to fit the terminal."""
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    table = Table(box=None, pad_edge=False, show_header=any(headings), header_style="bold")
    for name, width in zip(headings, widths, strict=True):
        table.add_column(name, no_wrap=width <= _WIDEST_UNFOLDED, overflow="fold")
        if name in right:
            table.columns[-1].justify = "right"
    for row in rows:
        table.add_row(*(Text(cell, style=_STYLES.get(cell, "")) for cell in row))
    Console().print(table)
