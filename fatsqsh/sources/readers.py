"""Who may read what a build stores: nobody who could not read all of the request's inputs.

cache/directory.py says what that means for a file's mode.
"""

from __future__ import annotations

from fatsqsh.cache.directory import Cache, Readers, time_limited
from fatsqsh.core import context
from fatsqsh.core.constants import HEADER_VARIABLE
from fatsqsh.core.masking import mask_urls
from fatsqsh.core.passed_variables import replace_paths
from fatsqsh.core.references import LocalFile, Url
from fatsqsh.core.request import Request
from fatsqsh.sources.checkout import paths_of


def readers_of_inputs(cache: Cache, request: Request) -> Readers:
    """A base from a registry is left out: its import shows whether it needed a login."""
    readers = min(Readers(request.readers), _readers_of_local_inputs(cache, request))
    if request.checkout:  # a large one may take longer than the cache's time-out
        readers = min(readers, cache.readers_of(paths_of(request.checkout)))
    if _uses_a_login(request):
        readers = min(readers, Readers.GROUP)
    return readers


@time_limited
def _readers_of_local_inputs(cache: Cache, request: Request) -> Readers:
    references = (request.base, request.tarball, *request.other_images.values())
    paths = [one.path for one in references if isinstance(one, LocalFile)]
    paths += request.option_files

    def add(path: str) -> str:
        paths.append(path)
        return path

    replace_paths({variable.name: variable.value for variable in request.variables}, add)
    return cache.readers_of(paths)


def _uses_a_login(request: Request) -> bool:
    environ = context.environ()
    install = request.recipe.install
    if isinstance(request.tarball, Url):
        from fatsqsh.sources.http import netrc_login  # here, so that a hit does not load `requests`

        if environ.get(HEADER_VARIABLE) or netrc_login(request.tarball.address, environ):
            return True
    if any(map(environ.get, install.secrets)) or "NETRC" in install.pass_env:
        return True
    if request.dockerfile and request.dockerfile.may_hold_a_login:
        return True
    # The site's own variables are not among the request's. All its users have those logins.
    if any(variable.may_hold_a_login for variable in request.variables):
        return True
    text = f"{request.tarball and request.tarball.address} {install!r}"
    return mask_urls(text) != text
