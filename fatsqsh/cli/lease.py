"""Keep an image while a Slurm job is pending or running. A job that asks for
the image itself needs no lease.

Example:
  eval "$(fatsqsh submit)"
  fatsqsh lease "$FATSQSH_KEY" --job "$(sbatch --parsable test.sbatch)"
"""

import re
from argparse import Namespace

from fatsqsh.cache import marks
from fatsqsh.cache.catalog import full_key
from fatsqsh.cli import tables
from fatsqsh.cli.asking import cache_from
from fatsqsh.cli.options import Option, Parser
from fatsqsh.slurm.control import cluster_name
from fatsqsh.support.errors import UsageError

OPERANDS = "KEY"
OPTIONS = (
    *tables.OPTIONS,
    Option("job", "ID", "as `sbatch --parsable` prints it"),
    Option("cluster", "NAME", "the job's cluster (default: this one)"),
)


def add_arguments(parser: Parser) -> None:
    parser.add_argument("key", metavar="KEY", help="it need not be built yet")


def run(arguments: Namespace) -> int:
    if not (
        match := re.fullmatch(
            r"([0-9]{1,18})(?:[_+][0-9]+)?(?:;(.+))?", (arguments.job or "").strip()
        )
    ):
        raise UsageError("--job needs a Slurm job's id, such as 1234")
    cache = cache_from(arguments)
    key = full_key(cache, arguments.key, must_exist=False)
    job, cluster = match[1], marks.cluster_label(arguments.cluster or match[2] or cluster_name())
    marks.lease(cache, key, cluster, job)
    marks.mark(cache, key)  # stops a prune that has already read the leases
    if arguments.format == "json":
        tables.print_json({"key": key, "job": job, "cluster": cluster})
    else:
        print(f"Leased {key} to job {job} on {cluster}.")
    return 0
