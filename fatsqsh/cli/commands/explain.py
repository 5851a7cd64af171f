"""`fatsqsh explain`"""

from typing import Unpack

from fatsqsh.cli.opening import open_cache
from fatsqsh.cli.parameters import Format, Strict, TableFormat
from fatsqsh.cli.tables import print_json, print_table, printable
from fatsqsh.model.options import RequestOptions
from fatsqsh.ops.explain import Explanation, explain
from fatsqsh.resolve.request import request_from
from fatsqsh.support.option import read_options
from fatsqsh.support.units import show_duration, show_time


def command(
    output: TableFormat = Format.TABLE, strict: Strict = False, **options: Unpack[RequestOptions]
) -> int:
    """Say why a request misses.

    It names the input in which the nearest image differs, or says that the
    image was pruned, is being built or failed to build.

    Example:
      fatsqsh explain --base base.sqsh --tarball "$URL" --recipe fatsqsh.toml
    """
    request = request_from(read_options(RequestOptions, options))
    explanation = explain(request, open_cache(options))
    if output is Format.JSON:
        _print_fields(explanation)
    else:
        _print_text(explanation)
    return 0


def _print_fields(explanation: Explanation) -> None:
    key, state, findings, nearest, _ = explanation
    listed = [
        {"state": finding.state, "text": finding.text, "time": show_time(finding.time)}
        for finding in findings
    ]
    other = None
    if nearest:
        differences = [difference._asdict() for difference in nearest.differences]
        other = {"key": nearest.key, "differences": differences}
    print_json({"key": key, "state": state, "findings": listed, "nearest": other})


def _print_text(explanation: Explanation) -> None:
    key, _, findings, nearest, now = explanation
    print(f"The key is {key}.")
    for finding in findings:
        when = ""
        if finding.time:
            when = f" ({show_time(finding.time)}, {show_duration(now - finding.time)} ago)"
        print(f"- {printable(finding.text)}{when}")
    if not findings:
        print("- there is no such image, and no record of one")
    if nearest:
        print(f"\nThe nearest image is {nearest.key}:")
        rows = [difference.shown() for difference in nearest.differences]
        print_table(("INPUT", "THAT IMAGE", "THIS REQUEST"), rows)
