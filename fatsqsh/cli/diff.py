"""Show the inputs and packages in which two images differ.

Example:
  fatsqsh diff 3f9c 81d0
"""

from argparse import Namespace

from fatsqsh.cli import tables
from fatsqsh.cli.asking import cache_from
from fatsqsh.cli.options import Parser
from fatsqsh.ops.describing import compare_images

OPERANDS = "KEY KEY"
OPTIONS = tables.OPTIONS


def add_arguments(parser: Parser) -> None:
    parser.add_argument("keys", metavar="KEY", nargs=2, help="a unique prefix is enough")


def run(arguments: Namespace) -> int:
    comparison = compare_images(cache_from(arguments), *arguments.keys)
    keys = [comparison.old, comparison.new]
    parts = {"input": comparison.inputs, "package": comparison.packages}
    if arguments.format == "json":
        lists = {
            f"{name}s": [difference._asdict() for difference in part]
            for name, part in parts.items()
        }
        tables.print_json({"old": keys[0], "new": keys[1]} | lists)
        return 0
    for name, part in parts.items():
        tables.print_table((name.upper(), *keys), [difference.shown() for difference in part])
        print("" if part else f"The {name}s are the same.\n", end="\n" if name == "input" else "")
    return 0
