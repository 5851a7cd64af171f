"""`fatsqsh lease`"""

from typing import Annotated, Unpack

import typer

from fatsqsh.cli.opening import open_cache
from fatsqsh.cli.parameters import Format, TableFormat
from fatsqsh.cli.tables import print_json
from fatsqsh.model.options import CacheOptions
from fatsqsh.ops.keeping import lease, parse_job


def command(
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
