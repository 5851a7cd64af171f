"""Keep an image whatever its age and the cache's budget.

Example:
  fatsqsh pin 3f9c
"""

from argparse import Namespace

from fatsqsh.cli import tables
from fatsqsh.cli.asking import cache_from
from fatsqsh.cli.options import Parser
from fatsqsh.ops.keeping import set_pins

OPERANDS = "KEY..."
OPTIONS = tables.OPTIONS


def add_arguments(parser: Parser) -> None:
    parser.add_argument("keys", metavar="KEY", nargs="+", help="a unique prefix is enough")


def run(arguments: Namespace, pinned: bool = True) -> int:
    keys = set_pins(cache_from(arguments), arguments.keys, pinned)
    if arguments.format == "json":
        tables.print_json({"keys": keys, "pinned": pinned})
    else:
        print(f"{'Pinned' if pinned else 'Unpinned'} {', '.join(keys)}.")
    return 0
