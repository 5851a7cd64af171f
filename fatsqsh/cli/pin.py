"""Keep an image whatever its age and the cache's budget.

Example:
  fatsqsh pin 3f9c
"""

from argparse import Namespace

from fatsqsh.cache import marks
from fatsqsh.cache.catalog import full_key
from fatsqsh.cli import tables
from fatsqsh.cli.asking import cache_from
from fatsqsh.cli.options import Parser

OPERANDS = "KEY..."
OPTIONS = tables.OPTIONS


def add_arguments(parser: Parser) -> None:
    parser.add_argument("keys", metavar="KEY", nargs="+", help="a unique prefix is enough")


def run(arguments: Namespace, pinned: bool = True) -> int:
    cache = cache_from(arguments)
    keys = [full_key(cache, text, must_exist=pinned) for text in arguments.keys]
    for key in keys:
        marks.set_pin(cache, key, pinned)
    if arguments.format == "json":
        tables.print_json({"keys": keys, "pinned": pinned})
    else:
        print(f"{'Pinned' if pinned else 'Unpinned'} {', '.join(keys)}.")
    return 0
