"""Opens the cache for a command that works on the cache itself."""

from collections.abc import Mapping

from fatsqsh.cache.layout import Cache
from fatsqsh.cli.console import say
from fatsqsh.model.options import CacheOptions
from fatsqsh.resolve.request import settings_from
from fatsqsh.support.option import options_in, read_options


def open_cache(options: Mapping[str, object]) -> Cache:
    """Such a command has nothing to fall back on, so a cache that hangs raises a failure."""
    given = {name: options.get(name) for name in options_in(CacheOptions)}
    settings = settings_from(read_options(CacheOptions, given))
    cache = Cache(settings.cache_dir, settings.cache_timeout)
    if not cache.exists():
        advice = "if you expected one, check --cache-dir"
        say(f"fatsqsh: there is no cache at {cache.directory} yet; {advice}")
    return cache
