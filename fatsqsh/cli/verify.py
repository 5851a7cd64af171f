"""Check that the images, imported bases and dependency layers are whole.
Exits with 1 on damage, also where it was repaired.

Example:
  fatsqsh verify --deep --repair
"""

from argparse import Namespace

from fatsqsh.cli import tables
from fatsqsh.cli.asking import cache_from
from fatsqsh.cli.options import Option, Parser
from fatsqsh.ops.verifying import State, verify_cache

OPERANDS = "[KEY...]"
OPTIONS = (
    *tables.OPTIONS,
    Option("deep", "", "read every byte, and compare checksums"),
    Option("repair", "", "remove what is damaged, so that it is built again"),
)


def add_arguments(parser: Parser) -> None:
    parser.add_argument("keys", metavar="KEY", nargs="*", help="default: everything")


def run(arguments: Namespace) -> int:
    report = verify_cache(cache_from(arguments), arguments.keys, arguments.deep, arguments.repair)
    states = [verdict.state for verdict in report.checked]
    bad = report.damaged
    if arguments.format == "json":
        tables.print_json(
            {
                "damaged": bad,
                "checked": [verdict._asdict() for verdict in report.checked],
            }
        )
    else:
        tables.print_table(("NAME", "STATE", "DETAIL"), report.checked)
        advice = (
            "; --repair takes damaged files out of service"
            if State.DAMAGED in states and not arguments.repair
            else ""
        )
        print(
            f"Checked {tables.counted(len(report.checked), 'file')}: {bad} damaged or unreadable{advice}."
        )
    return int(bad > 0)
