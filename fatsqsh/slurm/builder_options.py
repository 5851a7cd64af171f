"""What the options of `submit` and `srun` say about the builder job."""

from fatsqsh.slurm.batch import Builder
from fatsqsh.support.option import Values
from fatsqsh.support.units import HOUR


def builder_from(values: Values) -> Builder:
    return values.laid_over(Builder())


def timeout_from(values: Values) -> float | None:
    """How long to wait for the job. None is not at all."""
    if getattr(values, "no_wait", False):
        return None
    if values.timeout is None:
        return HOUR
    return float(values.timeout)
