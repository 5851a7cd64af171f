"""Say why a request misses: the input in which the nearest image differs, or
that its image was pruned, is being built or failed to build.

Example:
  fatsqsh explain --base base.sqsh --tarball "$URL" --recipe fatsqsh.toml
"""

from argparse import Namespace

from fatsqsh.cli import tables
from fatsqsh.cli.asking import REQUEST, cache_from, request_from
from fatsqsh.cli.options import output_format
from fatsqsh.ops.explain import explain
from fatsqsh.support.units import show_duration, show_time

OPTIONS = (*REQUEST, output_format("table", "json"))


def run(arguments: Namespace) -> int:
    request, cache = request_from(arguments), cache_from(arguments)
    key, state, found, other, now = explain(request, cache)
    if arguments.format == "json":
        near = other and {
            "key": other.key,
            "differences": [one._asdict() for one in other.differences],
        }
        listed = [
            {"state": one.state, "text": one.text, "time": show_time(one.time)} for one in found
        ]
        tables.print_json({"key": key, "state": state, "findings": listed, "nearest": near})
        return 0
    print(f"The key is {key}.")
    for finding in found:
        when = f" ({show_time(finding.time)}, {show_duration(now - finding.time)} ago)"
        print(f"- {finding.text}{when if finding.time else ''}")
    if not found:
        print("- there is no such image, and no record of one")
    if other:
        print(f"\nThe nearest image is {other.key}:")
        tables.print_table(
            ("INPUT", "THAT IMAGE", "THIS REQUEST"), [one.shown() for one in other.differences]
        )
    return 0
