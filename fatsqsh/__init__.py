"""A cache of ready-to-run Enroot images for Slurm clusters."""

from typing import TYPE_CHECKING

from fatsqsh.support.version import __version__

__all__ = [
    "Cause",
    "Failure",
    "Listener",
    "Outcome",
    "Result",
    "Status",
    "UsageError",
    "__version__",
    "build",
    "key",
    "lookup",
    "prune",
    "submit",
]

if TYPE_CHECKING:
    from fatsqsh.api import Result, build, key, lookup, prune, submit
    from fatsqsh.guest.errors import Cause
    from fatsqsh.model.result import Status
    from fatsqsh.support.errors import Failure, UsageError
    from fatsqsh.support.listener import Listener, Outcome
else:

    def __getattr__(name):
        """Load the API on first use, since importing any module of the package runs this file."""
        if name not in __all__:
            raise AttributeError(f"module 'fatsqsh' has no attribute {name!r}")
        from fatsqsh import api

        return getattr(api, name)

    def __dir__():
        return __all__
