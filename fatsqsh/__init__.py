"""A cache of ready-to-run Enroot images for Slurm clusters."""

from fatsqsh.support.version import __version__

__all__ = ["__version__"]
