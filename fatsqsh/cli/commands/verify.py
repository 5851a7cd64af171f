"""`fatsqsh verify`"""

from typing import Annotated, Unpack

import typer

from fatsqsh.cli.opening import open_cache
from fatsqsh.cli.parameters import Format, TableFormat, switch
from fatsqsh.cli.tables import counted, print_json, print_table
from fatsqsh.model.options import CacheOptions
from fatsqsh.ops.verifying import State, verify_cache


def command(
    keys: Annotated[
        list[str] | None, typer.Argument(metavar="[KEY...]", help="Without any, everything.")
    ] = None,
    deep: Annotated[bool, switch("deep", "Read every byte, and compare checksums.")] = False,
    repair: Annotated[bool, switch("repair", "Remove what is damaged, to be rebuilt.")] = False,
    output: TableFormat = Format.TABLE,
    **options: Unpack[CacheOptions],
) -> int:
    """Check that the images, imported bases and layers are whole.

    It exits with 1 on damage, also where that was repaired.

    Example:
      fatsqsh verify --deep --repair
    """
    report = verify_cache(open_cache(options), keys or [], deep, repair)
    if output is Format.JSON:
        checked = [verdict._asdict() for verdict in report.checked]
        print_json({"damaged": report.damaged, "checked": checked})
    else:
        print_table(("NAME", "STATE", "DETAIL"), report.checked)
        advice = ""
        if not repair and any(verdict.state is State.DAMAGED for verdict in report.checked):
            advice = "; --repair takes damaged files out of service"
        files = counted(len(report.checked), "file")
        print(f"Checked {files}: {report.damaged} damaged or unreadable{advice}.")
    return int(report.damaged > 0)
