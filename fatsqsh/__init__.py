"""A cache of ready-to-run Enroot images for Slurm clusters."""

from typing import TYPE_CHECKING

from fatsqsh.core.version import __version__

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
    "import_image",
    "key",
    "lookup",
    "prune",
    "submit",
]

if TYPE_CHECKING:
    from fatsqsh.api import Result, build, import_image, key, lookup, prune, submit
    from fatsqsh.core.causes import Cause
    from fatsqsh.core.context import Listener, Outcome
    from fatsqsh.core.errors import Failure, UsageError
    from fatsqsh.core.request import Status
else:

    def __getattr__(name):
        """Load the API on first use, since importing any module of the package runs this file."""
        if name not in __all__:
            raise AttributeError(f"module 'fatsqsh' has no attribute {name!r}")
        from fatsqsh import api

        return getattr(api, name)

    def __dir__():
        return __all__
