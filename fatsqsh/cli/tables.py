"""Prints an operation's result: a table for people, or JSON."""

from __future__ import annotations

import json
import sys
from collections.abc import Sequence
from typing import Any

from fatsqsh.cli.asking import CACHE
from fatsqsh.cli.options import output_format

OPTIONS = (*CACHE, output_format("table", "json"))

_STYLES = {
    "ok": "green",
    "warning": "yellow",
    "failure": "red",
    "damaged": "red",
    "spared": "yellow",
}
_MOST_RICH_ROWS = 300  # rich lays out about a thousand rows a second


def print_json(document: Any) -> None:
    print(json.dumps(document, indent=2 if sys.stdout.isatty() else None))


def print_table(
    headings: Sequence[str], rows: Sequence[Sequence[str]], right: Sequence[str] = ()
) -> None:
    """On a terminal, long cells fold to fit. In a pipe, each row is one whole line."""
    if not rows:
        return
    widths = [max(map(len, column)) for column in zip(headings, *rows, strict=True)]
    if not sys.stdout.isatty() or len(rows) > _MOST_RICH_ROWS:
        cells = [
            f"%{'' if name in right else '-'}{width}s"
            for name, width in zip(headings, widths, strict=True)
        ]
        line = "  ".join(cells)
        print(
            "\n".join(
                (line % tuple(row)).rstrip()
                for row in ([headings, *rows] if any(headings) else rows)
            )
        )
        return
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    table = Table(box=None, pad_edge=False, show_header=any(headings), header_style="bold")
    for name, width in zip(headings, widths, strict=True):
        table.add_column(
            name, justify="right" if name in right else "left", no_wrap=width <= 16, overflow="fold"
        )
    for row in rows:
        table.add_row(*(Text(cell, style=_STYLES.get(cell, "")) for cell in row))
    Console().print(table)


def counted(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"
