"""Turns the options of a call into its settings and its request."""

from __future__ import annotations

import os

from fatsqsh.guest.errors import Cause
from fatsqsh.model.recipe import load_recipe
from fatsqsh.model.references import parse_base, parse_tarball
from fatsqsh.model.request import Request, Settings
from fatsqsh.support import context, tasks
from fatsqsh.support.errors import Failure, UsageError
from fatsqsh.support.masking import hide_variables
from fatsqsh.support.option import Values


def settings_from(values: Values) -> Settings:
    caches = context.environ().get("XDG_CACHE_HOME") or "~/.cache"
    cache_dir = os.path.abspath(os.path.expanduser(f"{caches}/fatsqsh"))
    return values.laid_over(Settings(cache_dir))


def request_from(values: Values) -> Request:
    """Raises a failure if the file system of the inputs hangs."""
    for name in ("base", "tarball"):
        if not getattr(values, name):
            raise UsageError(f"no {name} given; pass --{name} or set FATSQSH_{name.upper()}")
    settings = settings_from(values)

    def read() -> Request:
        return Request(
            parse_base(values.base),
            parse_tarball(values.tarball),
            values.tarball_id or None,
            values.sha256,
            values.arch or os.uname().machine,
            load_recipe(values.recipe, values.profile),
            settings,
        )

    # These files often lie on the same scratch as the cache, and hang with it.
    seconds = settings.cache_timeout
    message = f"the base, tarball or recipe did not answer in {seconds:g}s (see --cache-timeout)"
    request = tasks.within(seconds, Failure(Cause.TIMEOUT, message), read)
    hide_variables(*request.recipe.install.passed_names)
    return request
