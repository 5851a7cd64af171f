"""Keep an image while a Slurm job is pending or running. A job that asks for
the image itself needs no lease.

Example:
  eval "$(fatsqsh submit)"
  fatsqsh lease "$FATSQSH_KEY" --job "$(sbatch --parsable test.sbatch)"
"""

from argparse import Namespace

from fatsqsh.cli import tables
from fatsqsh.cli.asking import cache_from
from fatsqsh.cli.options import Option, Parser
from fatsqsh.ops.keeping import lease, parse_job

OPERANDS = "KEY"
OPTIONS = (
    *tables.OPTIONS,
    Option("job", "ID", "as `sbatch --parsable` prints it"),
    Option("cluster", "NAME", "the job's cluster (default: this one)"),
)


def add_arguments(parser: Parser) -> None:
    parser.add_argument("key", metavar="KEY", help="it need not be built yet")


def run(arguments: Namespace) -> int:
    slurm_job = parse_job(arguments.job, arguments.cluster)
    key, job, cluster = lease(cache_from(arguments), arguments.key, slurm_job)
    if arguments.format == "json":
        tables.print_json({"key": key, "job": job, "cluster": cluster})
    else:
        print(f"Leased {key} to job {job} on {cluster}.")
    return 0
