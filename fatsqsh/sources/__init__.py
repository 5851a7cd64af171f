"""Where bases and tarballs come from: their freshness, and how they are fetched."""

from fatsqsh.model.references import Url
from fatsqsh.model.request import Request
from fatsqsh.sources.local import LocalTarball
from fatsqsh.sources.source import Source
from fatsqsh.sources.url import UrlTarball


def tarball_source(request: Request) -> Source:
    if isinstance(request.tarball, Url):
        return UrlTarball(request.tarball, request)
    return LocalTarball(request.tarball, request)
