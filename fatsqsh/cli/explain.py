"""`fatsqsh explain`"""

from contextlib import suppress
from typing import Unpack

from fatsqsh.bake.read_request import request_from
from fatsqsh.cli.console import say
from fatsqsh.cli.parameters import Format, Strict, TableFormat, open_cache
from fatsqsh.cli.tables import print_json, print_table, printable
from fatsqsh.core.errors import CannotBeLive
from fatsqsh.core.options import RequestOptions
from fatsqsh.core.units import show_duration, show_some, show_time
from fatsqsh.core.values import read_options
from fatsqsh.ops.describing import INSTRUCTIONS
from fatsqsh.ops.explain import SOURCE_CONTENT, Explanation, KeyState, explain, is_last_built_live

_MOST_FILES_SHOWN = 20
_WITHOUT_AN_IMAGE = (KeyState.ABSENT, KeyState.PRUNED, KeyState.PURGED)


def explain_command(
    output: TableFormat = Format.TABLE, strict: Strict = False, **options: Unpack[RequestOptions]
) -> int:
    """Say why a request misses.

    It names the input in which the nearest image differs, or says that the
    image was pruned, is being built or failed to build.

    Example:
      fatsqsh explain --base base.sqsh --tarball "$URL" --recipe recipe.toml
    """
    values = read_options(RequestOptions, options)
    cache = open_cache(options)
    request = request_from(values)
    explanation = explain(request, cache)
    checkout = request.installed_checkout
    if checkout and values.live is None and explanation.state in _WITHOUT_AN_IMAGE:
        values.live = values.layered = True
        with suppress(CannotBeLive):
            live = explain(request_from(values), cache)
            if live.state not in _WITHOUT_AN_IMAGE or is_last_built_live(cache, checkout):
                say("fatsqsh: this is the live request of `run` and `srun`; `build` has --no-live")
                explanation = live
    if output is Format.JSON:
        _print_explanation_json(explanation)
    else:
        _print_explanation(explanation)
    return 0


def _print_explanation_json(explanation: Explanation) -> None:
    key, state, findings, nearest, _ = explanation
    listed = [
        {"state": finding.state, "text": finding.text, "time": show_time(finding.time)}
        for finding in findings
    ]
    other = None
    if nearest:
        differences = [difference._asdict() for difference in nearest.differences]
        other = {"key": nearest.key, "differences": differences, "files": nearest.files}
        other["instruction"] = nearest.instruction
    print_json({"key": key, "state": state, "findings": listed, "nearest": other})


def _print_explanation(explanation: Explanation) -> None:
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
        rows = [row for row in rows if row[0] != SOURCE_CONTENT or nearest.files is None]
        if nearest.instruction:
            rows = [row for row in rows if row[0] != INSTRUCTIONS]
        print_table(("INPUT", "THAT IMAGE", "THIS REQUEST"), rows)
        if nearest.instruction:
            print(printable(f"The first instruction that differs: {nearest.instruction}"))
        if nearest.files:
            print(printable(f"Files that differ: {show_some(nearest.files, _MOST_FILES_SHOWN)}"))
