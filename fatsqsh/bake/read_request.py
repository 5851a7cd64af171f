"""Turns a call's options, and what a builder job was handed, into settings and a request."""

from __future__ import annotations

import os
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

from fatsqsh.core import context, tasks
from fatsqsh.core.causes import Cause
from fatsqsh.core.context import hide, hide_passwords, hide_variables
from fatsqsh.core.errors import Failure, UsageError
from fatsqsh.core.options import BESIDE_A_RECIPE, flag_of
from fatsqsh.core.recipe import Additions, load_recipe
from fatsqsh.core.references import BaseImage, LocalFile, header_secrets, parse_base, parse_tarball
from fatsqsh.core.request import Checkout, Launcher, Request, Settings
from fatsqsh.core.values import Values
from fatsqsh.core.variables import identify, keyed_values

if TYPE_CHECKING:
    from fatsqsh.bake.dockerfile.reading import DockerfileReader

T = TypeVar("T")


BUILDER_REQUEST = "FATSQSH_BUILDER_REQUEST"  # begins the names of a builder job's variables
_LARGEST_STUB = 64 << 10  # bytes
_WRITE_TWO_LINES = """write these lines in your project's pyproject.toml:
    [tool.fatsqsh]
    base = "registry.example.com/pytorch:25.06\""""


def settings_from(values: Values) -> Settings:
    caches = context.environ().get("XDG_CACHE_HOME") or "~/.cache"
    cache_dir = os.path.abspath(os.path.expanduser(f"{caches}/fatsqsh"))
    settings = values.laid_over(Settings(cache_dir))
    # The hook mounts layers, so no graft is needed.
    if getattr(values, "launcher", None) is Launcher.HOOK:
        return settings._replace(layered=True)
    return settings


def request_from(values: Values) -> Request:
    """Raises a failure if the file system of the inputs hangs."""
    settings = settings_from(values)
    if f"{BUILDER_REQUEST}_1" in context.environ():
        request = _request_of_builder_job()
        return request._replace(settings=request.settings.with_node_cache_of(settings))
    choose_source(values)
    _check_options(values)
    # The base, tarball and recipe are often on the cache's file system, and hang when it does.
    reader = _dockerfile_reader(values, settings) if values.dockerfile else None
    request = _with_timeout(settings, lambda: _read_references(values, settings, reader))
    if values.source:
        request = request._replace(checkout=_read_checkout(values, settings))
    additions = _with_timeout(settings, lambda: _read_additions(values, request))
    if not request.source and not additions.packages and request.recipe.install.needs_source:
        raise _nothing_to_install(values)
    request = request._replace(recipe=request.recipe.with_additions(additions))
    if reader:
        request = _while_scanning(values.source, settings, lambda: reader.complete(request))
    hide_secrets(request)
    install = request.recipe.install
    variables = _with_timeout(settings, lambda: identify(keyed_values(install), install))
    request = request._replace(variables=variables)
    if request.checkout and values.live:
        from fatsqsh.sources.live import as_live

        request = request._replace(checkout=as_live(request, request.checkout))
    return request


def _request_of_builder_job() -> Request:
    """Its submitter's request, if this node sees the same local files under the same names."""
    from fatsqsh.bake.handover import received  # no other call needs it

    handover = received(BUILDER_REQUEST)
    assert handover
    assert handover.request
    request = handover.request
    hide_secrets(request)
    values = {variable.name: variable.value for variable in request.variables}
    here = request._replace(variables=identify(values, request.recipe.install))
    if isinstance(request.base, LocalFile):
        here = here._replace(base=LocalFile.at(request.base.path))
    if isinstance(request.tarball, LocalFile):
        here = here._replace(tarball=LocalFile.at(request.tarball.path))
    if here.key != request.key:
        advice = "a local base, tarball or directory of wheels must be on a shared file system"
        raise UsageError(f"the builder's key is {here.key}, not {request.key}; {advice}")
    return here


def choose_source(values: Values) -> None:
    """Take the source and the recipe from the project, where the call names none."""
    if (
        values.tarball
        and values.is_from_a_file("dockerfile")
        and not values.is_from_a_file("tarball")
    ):
        values.dockerfile = None
    if values.dockerfile:
        _choose_context(values)
    if values.source and values.is_from_a_file("tarball"):
        values.tarball = values.sha256 = values.tarball_id = None
    project = values.project
    if project and not _has_chosen_source(values):
        values.source = str(project.directory)
    if (values.dockerfile or not values.source) and values.is_from_a_file("live"):
        values.live = None
    if project is None or values.recipe:
        return
    if values.tarball:
        values.recipe = project.recipe_for_tarball()
    elif _file_that_names_the_dockerfile(values) or (
        values.source and Path(values.source).resolve() == project.directory
    ):
        values.recipe = project.recipe_for_checkout()


def _choose_context(values: Values) -> None:
    of_project = _file_that_names_the_dockerfile(values)
    if values.file_of("base") not in ("", values.file_of("dockerfile"), of_project):
        values.base = None  # a default that was written for other requests must not replace FROM
    if values.source:
        return
    for origin in values.origins.get("source", ()):
        raise UsageError(f"no context given: {origin.place} is empty")
    if values.project and of_project:
        values.source = values.project.context_for_dockerfile()
    values.source = values.source or os.path.dirname(os.path.abspath(values.dockerfile))


def _file_that_names_the_dockerfile(values: Values) -> str:
    """The project's file, also if the call has named the same Dockerfile again. Or else empty."""
    for file in values.project.files if values.project and values.dockerfile else ():
        named = file.has_dockerfile and file.path.parent / str(file.table["dockerfile"])
        is_same = named and os.path.realpath(named) == os.path.realpath(values.dockerfile)
        if is_same or str(file.path) == values.file_of("dockerfile"):
            return str(file.path)
    return ""


def _has_chosen_source(values: Values) -> bool:
    """A source that is given and empty, as from an unset `$URL`, is chosen too: it is a mistake."""
    if "tarball" in values.origins or "source" in values.origins or values.source:
        return True
    for name in ("package", "requirements"):
        if getattr(values, name) and not values.is_from_a_file(name):
            return True
    if not values.recipe:
        return False
    recipe = _with_timeout(
        settings_from(values), lambda: load_recipe(values.recipe, values.profile, BESIDE_A_RECIPE)
    )
    return not recipe.install.needs_source


def _check_options(values: Values) -> None:
    if values.dockerfile and values.tarball:
        raise UsageError("--dockerfile takes its files from a directory, and not from --tarball")
    if values.dockerfile and values.live:
        raise UsageError("--live does not go with --dockerfile, whose copied files are in the key")
    for name in ("build_arg", "target"):
        if values.is_a_flag(name) and getattr(values, name) and not values.dockerfile:
            raise UsageError(f"{flag_of(name)} is for a Dockerfile; name one with --dockerfile")
    if not values.base and not values.dockerfile:
        raise UsageError(f"no base given; pass --base, set FATSQSH_BASE, or {_WRITE_TWO_LINES}")
    if values.tarball and values.source:
        raise UsageError(
            "--tarball and --source exclude each other, also as FATSQSH_TARBALL and "
            "FATSQSH_SOURCE; give one"
        )
    if values.live and not values.source:
        raise UsageError("--live mounts a checkout; name it with --source")
    if not values.tarball and (values.sha256 or values.tarball_id):
        raise UsageError("no tarball given, though --sha256 or --tarball-id describes one")


def _nothing_to_install(values: Values) -> UsageError:
    if values.requirements:
        return UsageError(f"--requirements: {values.requirements[0]} names no package")
    for name in ("tarball", "source"):
        for origin in values.origins.get(name, ()):
            return UsageError(f"no {name} given: {origin.place} is empty")
    flags = "pass --tarball, --source, --package or --requirements"
    return UsageError(f"no tarball given, and no project here; {flags}, or {_WRITE_TWO_LINES}")


def _with_timeout(settings: Settings, read: Callable[[], T]) -> T:
    seconds = settings.cache_timeout
    message = f"the base, tarball or recipe did not answer in {seconds:g}s (see --cache-timeout)"
    return tasks.within(seconds, Failure(Cause.TIMEOUT, message), read)


def _dockerfile_reader(values: Values, settings: Settings) -> DockerfileReader:
    from fatsqsh.bake.dockerfile.reading import DockerfileReader  # no other call needs it

    arch = values.arch or os.uname().machine
    return _with_timeout(settings, lambda: DockerfileReader(values, arch, _read_base))


def _read_base(name: str) -> BaseImage:
    base = parse_base(name)
    if isinstance(base, LocalFile) and base.state and base.state.size <= _LARGEST_STUB:
        from fatsqsh.export.stubs import base_behind  # a hit on a real base does not load this

        return base_behind(base)
    return base


def _read_references(
    values: Values, settings: Settings, reader: DockerfileReader | None
) -> Request:
    base = reader.base if reader else _read_base(values.base)
    tarball = None
    if values.tarball:
        tarball = parse_tarball(values.tarball)
    option_files = filter(None, [values.recipe, *(values.requirements or ())])
    return Request(
        base,
        tarball,
        values.tarball_id or None,
        values.sha256,
        values.arch or os.uname().machine,
        load_recipe(values.recipe, values.profile, BESIDE_A_RECIPE),
        settings,
        option_files=list(filter(os.path.isfile, map(os.path.realpath, option_files))),
    )


def _read_checkout(values: Values, settings: Settings) -> Checkout:
    path = values.source
    if not _with_timeout(settings, lambda: os.path.isdir(path)):
        raise UsageError(f"--source: {path} is not a directory; an archive goes with --tarball")
    if values.dockerfile:  # the recipe decides too which of its files count
        return Checkout(os.path.realpath(path), content="")
    return scanned(path, settings, bool(values.live))


def scanned(path: str, settings: Settings, is_live: bool) -> Checkout:
    from fatsqsh.sources.scan import scan_checkout

    return _while_scanning(
        path, settings, lambda: scan_checkout(os.path.realpath(path), settings, is_live)
    )


def _while_scanning(path: str, settings: Settings, scan: Callable[[], T]) -> T:
    """It has the longer timeout: a large checkout is slow to read even on a healthy file system."""
    late = Failure(Cause.TIMEOUT, f"reading {path} took too long (see --build-timeout)")
    return tasks.within(settings.build_timeout, late, scan)


def _read_additions(values: Values, request: Request) -> Additions:
    additions = Additions()
    checkout = request.checkout
    if values.package or values.requirements:
        from fatsqsh.bake.read_packages import read_packages

        has_source = request.source is not None
        additions = read_packages(values.package, values.requirements, has_source, checkout)
    if checkout and checkout.files and not values.recipe:
        has_project = "pyproject.toml" in checkout.files or "setup.py" in checkout.files
        return additions._replace(project=has_project)
    return additions


def hide_secrets(request: Request) -> None:
    """Mask the request's tokens and logins for the rest of this call."""
    install = request.recipe.install
    hide_variables(*install.passed_names)
    for text in (*install.package_lines, *(variable.value for variable in request.variables)):
        hide_passwords(text)
    if request.dockerfile:
        hide_passwords(request.dockerfile.all_text)
        for token in request.dockerfile.tokens:
            hide(token)
    if request.tarball:
        hide_passwords(request.tarball.address)
        for secret in header_secrets(context.environ()):
            hide(secret)
