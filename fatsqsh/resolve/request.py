"""Turns the options of a call into its settings and its request."""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import TypeVar

from fatsqsh.guest.errors import Cause, InstallError
from fatsqsh.guest.source_variables import HEADER_VARIABLE
from fatsqsh.model.checkout import Checkout
from fatsqsh.model.recipe import Additions, load_recipe
from fatsqsh.model.references import parse_base, parse_tarball
from fatsqsh.model.request import Request, Settings
from fatsqsh.resolve.handed_over import HandedOver, handed_over
from fatsqsh.support import context, tasks
from fatsqsh.support.errors import Failure, UsageError
from fatsqsh.support.masking import hide, hide_variables
from fatsqsh.support.option import Values

T = TypeVar("T")


def settings_from(values: Values) -> Settings:
    caches = context.environ().get("XDG_CACHE_HOME") or "~/.cache"
    cache_dir = os.path.abspath(os.path.expanduser(f"{caches}/fatsqsh"))
    return values.laid_over(Settings(cache_dir))


def request_from(values: Values) -> Request:
    """Raises a failure if the file system of the inputs hangs."""
    _check_options(values)
    settings = settings_from(values)
    handed = handed_over()
    # These files often lie on the same scratch as the cache, and hang with it.
    request = _in_time(settings, lambda: _read_references(values, settings))
    if values.source:
        request = request._replace(checkout=_read_checkout(values.source, settings, handed))
    if handed:
        additions = handed.additions
    else:
        additions = _in_time(settings, lambda: _read_additions(values, request))
    if not request.source and not additions.packages and request.recipe.install.needs_source:
        raise _nothing_to_install(values)
    if request.tarball:
        _hide_header()
    hide_variables(*request.recipe.install.passed_names)
    return request._replace(recipe=request.recipe.with_additions(additions))


def _check_options(values: Values) -> None:
    if not values.base:
        raise UsageError("no base given; pass --base or set FATSQSH_BASE")
    if values.tarball and values.source:
        raise UsageError(
            "--tarball and --source exclude each other, also as FATSQSH_TARBALL and "
            "FATSQSH_SOURCE; give one"
        )
    if not values.tarball and (values.sha256 or values.tarball_id):
        raise UsageError("no tarball given, though --sha256 or --tarball-id describes one")


def _nothing_to_install(values: Values) -> UsageError:
    if values.requirements:
        return UsageError(f"--requirements: {values.requirements[0]} names no package")
    return UsageError(
        "no tarball given; pass --tarball or set FATSQSH_TARBALL, "
        "or else pass --source, --package or --requirements"
    )


def _in_time(settings: Settings, read: Callable[[], T]) -> T:
    seconds = settings.cache_timeout
    message = f"the base, tarball or recipe did not answer in {seconds:g}s (see --cache-timeout)"
    return tasks.within(seconds, Failure(Cause.TIMEOUT, message), read)


def _read_references(values: Values, settings: Settings) -> Request:
    base = parse_base(values.base)
    tarball = None
    if values.tarball:
        tarball = parse_tarball(values.tarball)
    return Request(
        base,
        tarball,
        values.tarball_id or None,
        values.sha256,
        values.arch or os.uname().machine,
        load_recipe(values.recipe, values.profile),
        settings,
    )


def _read_checkout(path: str, settings: Settings, handed: HandedOver | None) -> Checkout:
    if handed and handed.content:
        return Checkout(path, handed.content)
    from fatsqsh.sources.scan import scan_checkout

    if not _in_time(settings, lambda: os.path.isdir(path)):
        raise UsageError(f"--source: {path} is not a directory; an archive goes with --tarball")
    # Reading a large directory takes long, though its file system answers.
    late = Failure(Cause.TIMEOUT, f"reading {path} took too long (see --build-timeout)")
    return tasks.within(
        settings.build_timeout, late, lambda: scan_checkout(os.path.realpath(path), settings)
    )


def _read_additions(values: Values, request: Request) -> Additions:
    additions = Additions()
    checkout = request.checkout
    if values.package or values.requirements:
        from fatsqsh.resolve.packages import read_packages

        has_source = request.source is not None
        additions = read_packages(values.package, values.requirements, has_source, checkout)
    if checkout and checkout.files and not values.recipe:
        has_project = "pyproject.toml" in checkout.files or "setup.py" in checkout.files
        return additions._replace(project=has_project)
    return additions


def _hide_header() -> None:
    if not context.environ().get(HEADER_VARIABLE):
        return
    from fatsqsh.guest.in_job.download import header_secrets

    try:
        for secret in header_secrets(context.environ()):
            hide(secret)
    except InstallError as error:
        raise UsageError(str(error)) from None
