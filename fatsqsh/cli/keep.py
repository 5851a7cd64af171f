"""`verify`, `pin`, `unpin` and `lease`."""

from typing import Annotated, Unpack

import typer

from fatsqsh.cache.pins import parse_pin_name
from fatsqsh.cache.verify import VerifyState
from fatsqsh.cli.console import say
from fatsqsh.cli.parameters import Format, Keys, TableFormat, open_cache, switch
from fatsqsh.cli.tables import counted, print_json, print_table, printable
from fatsqsh.core.errors import UsageError
from fatsqsh.core.options import CacheOptions
from fatsqsh.ops.keeping import entry_to_pin, lease, parse_job, pin, unpin
from fatsqsh.ops.names import acting_on
from fatsqsh.ops.verifying import verify_cache


def verify_command(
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
        if not repair and any(verdict.state is VerifyState.DAMAGED for verdict in report.checked):
            advice = "; --repair takes damaged files out of service"
        files = counted(len(report.checked), "file")
        print(f"Checked {files}: {report.damaged} damaged or unreadable{advice}.")
    return int(report.damaged > 0)


def pin_command(
    keys: Keys,
    name: Annotated[str, typer.Option(metavar="NAME", help="For `--key NAME`.")] = "",
    note: Annotated[str, typer.Option(metavar="TEXT", help="Why it is kept.")] = "",
    live: Annotated[
        bool, typer.Option("--live", help="Take a live entry, without its code.")
    ] = False,
    output: TableFormat = Format.TABLE,
    **options: Unpack[CacheOptions],
) -> int:
    """Keep this build of an image, or an import, whatever its age and the budget.

    The pin holds all that the build lies on, until `fatsqsh unpin`.

    Example:
      fatsqsh pin 3f9c --name release-2.5 --note "the paper's results"
    """
    if name:
        parse_pin_name(name)
    if name and len(keys) > 1:
        raise UsageError("--name is for one key")
    cache = open_cache(options)
    entries = []
    for key in keys:  # first, so that a mistake in one key pins none
        with acting_on(cache, key) as part:
            entries.append(entry_to_pin(part, key, live))
    whole_keys = []
    for key, entry in zip(keys, entries, strict=True):
        with acting_on(cache, key) as part:
            record = pin(part, key, entry, name, note)
        whole_keys.append(record.image or record.key)
    if output is Format.JSON:
        print_json({"keys": whole_keys, "pinned": True, "name": name or None})
    else:
        print(f"Pinned {', '.join(whole_keys)}{name and f' as {name}'}.")
    return 0


def unpin_command(
    keys: Keys, output: TableFormat = Format.TABLE, **options: Unpack[CacheOptions]
) -> int:
    """Let prune have a pinned image again.

    It takes off your pins of a name or a key, and other users' only if you have
    none. The image itself may be gone already.

    Example:
      fatsqsh unpin 3f9c
    """
    cache = open_cache(options)
    whole_keys = []
    remaining = {}
    for prefix in keys:
        with acting_on(cache, prefix) as part:
            unpinned = unpin(part, prefix)
        whole_keys.append(unpinned.key)
        remaining[unpinned.key] = unpinned.remaining
        if unpinned.other_owners:
            say(f"fatsqsh: {prefix} was pinned by {', '.join(sorted(unpinned.other_owners))}")
    for key, pins in remaining.items():
        for other in pins:
            say(printable(f"fatsqsh: {key} stays pinned by {other.owner}, as {other.label}"))
    if output is Format.JSON:
        print_json({"keys": whole_keys, "pinned": any(remaining.values())})
    else:
        print(f"Unpinned {', '.join(whole_keys)}.")
    return 0


def lease_command(
    key: Annotated[str, typer.Argument(metavar="KEY", help="It need not be built yet.")],
    job: Annotated[
        str, typer.Option(envvar="FATSQSH_JOB", metavar="ID", help="From `sbatch --parsable`.")
    ] = "",
    cluster: Annotated[
        str,
        typer.Option(envvar="FATSQSH_CLUSTER", metavar="NAME", help="The job's (this one)."),
    ] = "",
    output: TableFormat = Format.TABLE,
    **options: Unpack[CacheOptions],
) -> int:
    """Keep an image while a Slurm job is pending or running.

    A job that asks for the image itself needs no lease.

    Example:
      eval "$(fatsqsh submit)"
      fatsqsh lease "$FATSQSH_KEY" --job "$(sbatch --parsable test.sbatch)"
    """
    slurm_job = parse_job(job, cluster)
    granted = lease(open_cache(options), key, slurm_job)
    if output is Format.JSON:
        print_json(granted._asdict())
    else:
        print(f"Leased {granted.key} to job {granted.job} on {granted.cluster}.")
    return 0
