"""The options that describe a request, and the request that they make."""

from __future__ import annotations

import os
from argparse import Namespace
from typing import Any

from fatsqsh.cache.layout import Cache
from fatsqsh.cli.console import say
from fatsqsh.cli.options import Option, absolute, one_of
from fatsqsh.guest.errors import Cause
from fatsqsh.model.recipe import load_recipe
from fatsqsh.model.references import parse_arch, parse_base, parse_sha256, parse_tarball
from fatsqsh.model.request import Request, Settings
from fatsqsh.support import context, tasks
from fatsqsh.support.errors import Failure, UsageError
from fatsqsh.support.units import parse_count, parse_duration, parse_size


def _duration(name: str, text: str) -> Option:
    return Option(name, "TIME", text, parse_duration)


CACHE = (
    Option("cache-dir", "DIR", "the cache (default: $XDG_CACHE_HOME/fatsqsh)", absolute),
    _duration("cache-timeout", "longest wait for the cache's file system (10s)"),
)
WORK_DIR = Option("work-dir", "DIR", "node-local scratch for a build", absolute)
NODE = (
    Option(
        "runtime",
        "auto|enroot|bwrap",
        "auto takes Enroot if it is installed",
        one_of("auto", "enroot", "bwrap"),
    ),
    WORK_DIR,
)
REQUEST = (
    Option("base", "IMAGE", "a .sqsh file or a registry image"),
    Option("tarball", "URL|PATH", "a tar archive or a single wheel"),
    Option("sha256", "HEX", "the tarball's checksum; saves asking the server", parse_sha256),
    Option("tarball-id", "NAME", "stands for the URL in the key", str.strip),
    Option("recipe", "FILE", "what to install (default: detect it)"),
    Option(
        "profile",
        "NAME",
        "a profile of the recipe; repeats",
        str.strip,
        split=lambda text: text.split(","),
    ),
    Option("arch", "ARCH", "the image's architecture, if not this node's", parse_arch),
    *CACHE,
    *NODE,
    Option(
        "method", "auto|graft|plain", "auto grafts where it can", one_of("auto", "graft", "plain")
    ),
    Option("strict", "", "exit with 1 on a miss or a fallback"),
    Option("refresh", "", "build again, dependency layer included", has_variable=False),
    _duration("lock-timeout", "longest wait for another builder (45m)"),
    _duration("build-timeout", "longest build (2h)"),
    _duration("network-timeout", "longest silence of a server, for each try (30s)"),
    _duration("takeover-after", "silence after which a builder counts as gone (60s)"),
    _duration("retry-after", "how long a failed recipe is remembered (10m)"),
    _duration("deps-max-age", "age at which a dependency layer is built again (24h)"),
    Option("max-unpacked-size", "SIZE", "limit on the unpacked tarball (200G)", parse_size),
    Option("max-members", "N", "limit on the tarball's members (2000000)", parse_count),
)


def settings_from(arguments: Namespace) -> Settings:
    given: dict[str, Any] = {name: getattr(arguments, name, None) for name in Settings._fields}
    given = {name: value for name, value in given.items() if value is not None}
    for name in ("cache_timeout", "network_timeout", "takeover_after", "build_timeout"):
        if given.get(name) == 0:
            raise UsageError(f"--{name.replace('_', '-')} must be more than 0")
    default = absolute(f"{context.environ().get('XDG_CACHE_HOME') or '~/.cache'}/fatsqsh")
    return Settings(default)._replace(**given)


def cache_from(arguments: Namespace) -> Cache:
    """The cache of an operation, which has nothing to fall back on."""
    settings = settings_from(arguments)
    cache = Cache(settings.cache_dir, settings.cache_timeout)
    if not cache.with_timeout(cache.exists):
        say(
            f"fatsqsh: there is no cache at {cache.directory} yet; if you expected one, check --cache-dir"
        )
    return cache


def request_from(arguments: Namespace) -> Request:
    for name in ("base", "tarball"):
        if not getattr(arguments, name):
            raise UsageError(f"no {name} given; pass --{name} or set FATSQSH_{name.upper()}")
    settings = settings_from(arguments)

    def read() -> Request:
        return Request(
            parse_base(arguments.base),
            parse_tarball(arguments.tarball),
            arguments.tarball_id or None,
            arguments.sha256,
            arguments.arch or os.uname().machine,
            load_recipe(arguments.recipe, arguments.profile),
            settings,
        )

    # These files often lie on the same scratch as the cache, and hang with it.
    message = f"the base, tarball or recipe did not answer in {settings.cache_timeout:g}s (see --cache-timeout)"
    return tasks.within(settings.cache_timeout, Failure(Cause.TIMEOUT, message), read)
