"""Like build, but a CPU-only Slurm job does the building: one job for a key,
however many ask. Its log is shown as it is written.

Example:
  eval "$(fatsqsh submit --partition cpu --no-wait)"
  sbatch --dependency="$FATSQSH_DEPENDENCY" --gpus=8 test.sbatch
"""

import shlex
from argparse import Namespace

from fatsqsh.cli import answer
from fatsqsh.cli.options import Option
from fatsqsh.slurm.batch import Builder
from fatsqsh.slurm.submit import submit
from fatsqsh.support.units import HOUR, parse_count, parse_duration

# srun has options of these names, so under `fatsqsh srun` they begin with --builder-.
RESOURCES = (
    Option("partition", "NAME", "the builder's partition"),
    Option("account", "NAME", "the builder's account"),
    Option("time", "LIMIT", "the builder's time limit, as sbatch reads it"),
    Option("cpus", "N", "the builder's CPUs (2)", parse_count),
    Option("mem", "SIZE", "the builder's memory, as sbatch reads it"),
)
BUILDER = (
    Option(
        "sbatch-arg",
        "ARG",
        "for the builder, as in --sbatch-arg=--qos=ci; repeats",
        split=shlex.split,
    ),
    Option("builder-command", "COMMAND", "how to run fatsqsh on the builder's node", shlex.split),
    Option("timeout", "TIME", "longest wait for the builder job (1h)", parse_duration),
)
OPTIONS = (
    *answer.OPTIONS,
    *RESOURCES,
    *BUILDER,
    Option("no-wait", "", "print the builder's job id, and do not wait"),
)


def builder_from(arguments: Namespace) -> Builder:
    return Builder(
        **{name: value for name in Builder._fields if (value := getattr(arguments, name))}
    )


def timeout_from(arguments: Namespace) -> float:
    return HOUR if arguments.timeout is None else float(arguments.timeout)


def run(arguments: Namespace) -> int:
    builder, timeout = (
        builder_from(arguments),
        None if arguments.no_wait else timeout_from(arguments),
    )
    return answer.answer(
        arguments, lambda request: submit(request, builder, timeout), with_job=arguments.no_wait
    )
