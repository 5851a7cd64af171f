"""A cache of ready-to-run Enroot images for Slurm clusters."""

__version__ = "0.1.0"
