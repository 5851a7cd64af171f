"""Check that the images, imported bases and dependency layers are whole.
Exits with 1 on damage, also where it was repaired.

Example:
  fatsqsh verify --deep --repair
"""

from argparse import Namespace

from fatsqsh.cache.catalog import full_key
from fatsqsh.cache.inventory import Inventory
from fatsqsh.cache.verify import verify
from fatsqsh.cli import tables
from fatsqsh.cli.asking import cache_from
from fatsqsh.cli.options import Option, Parser

OPERANDS = "[KEY...]"
OPTIONS = (
    *tables.OPTIONS,
    Option("deep", "", "read every byte, and compare checksums"),
    Option("repair", "", "remove what is damaged, so that it is built again"),
)


def add_arguments(parser: Parser) -> None:
    parser.add_argument("keys", metavar="KEY", nargs="*", help="default: everything")


def run(arguments: Namespace) -> int:
    cache = cache_from(arguments)
    slots = [cache.image(full_key(cache, text)) for text in arguments.keys]
    slots = slots or sorted(
        item.slot(cache) for item in Inventory(cache).images("image", "base", "deps")
    )
    verdicts = {slot.name: verify(cache, slot, arguments.deep, arguments.repair) for slot in slots}
    states = [verdict.state for verdict in verdicts.values()]
    bad = sum(state not in ("ok", "skipped") for state in states)
    if arguments.format == "json":
        tables.print_json(
            {
                "damaged": bad,
                "checked": [{"name": name} | v._asdict() for name, v in verdicts.items()],
            }
        )
    else:
        tables.print_table(
            ("NAME", "STATE", "DETAIL"), [(name, *verdict) for name, verdict in verdicts.items()]
        )
        advice = (
            "; --repair takes damaged files out of service"
            if "damaged" in states and not arguments.repair
            else ""
        )
        print(f"Checked {tables.counted(len(slots), 'file')}: {bad} damaged or unreadable{advice}.")
    return int(bad > 0)
