"""Reads the options that a user gives to srun or sbatch."""

from collections.abc import Sequence
from itertools import pairwise


def value_in(words: Sequence[str], flag: str, short_flag: str | None = None) -> str | None:
    """The value of an option. Of several, the last wins, as it does in Slurm."""
    value = None
    for word, following in pairwise([*words, ""]):
        if word in (flag, short_flag):
            value = following
        elif word.startswith(f"{flag}="):
            value = word.removeprefix(f"{flag}=")
        elif short_flag and word.startswith(short_flag):
            value = word.removeprefix(short_flag)
    return value
