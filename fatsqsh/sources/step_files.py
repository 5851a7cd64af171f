"""Reaches a file on a server as a step's installer would: with its logins, proxies and CAs."""

from __future__ import annotations

import hashlib
from collections.abc import Mapping
from urllib.parse import urlsplit

from fatsqsh.core.causes import Cause
from fatsqsh.core.constants import NO_HOME
from fatsqsh.core.errors import Failure
from fatsqsh.core.passed_variables import INDEXES
from fatsqsh.sources import http


def step_remote(url: str, variables: Mapping[str, str], seconds: float) -> http.RemoteFile:
    environ = {**variables, "HOME": NO_HOME}
    if "PIP_CERT" in environ:
        environ["REQUESTS_CA_BUNDLE"] = environ["PIP_CERT"]
    login = http.login_in(url) or _index_login(url, variables) or http.netrc_login(url, environ)
    return http.RemoteFile(url, http.basic_auth(login), environ, seconds)


def file_version(url: str, variables: Mapping[str, str], seconds: float) -> str:
    """The file's ETag or date, or "" if its server gives neither."""
    try:
        with step_remote(url, variables, seconds) as remote:
            version = remote.probe()
    except http.HTTP_ERRORS as error:
        raise Failure(Cause.DOWNLOAD, http.explain(error)) from None
    if version is None:
        raise Failure(Cause.DOWNLOAD, "the server gives an HTML page in place of the file")
    if version.etag:
        return version.etag
    if version.modified:
        return f"{version.modified} {version.size}"
    return ""


def _index_login(url: str, variables: Mapping[str, str]) -> str:
    """pip uses the login of an index for the other files of its server too."""
    wanted = urlsplit(url)
    for name in INDEXES:
        for index in map(urlsplit, variables.get(name, "").split()):
            if index.scheme == wanted.scheme and index.netloc.endswith(f"@{wanted.netloc}"):
                return http.login_in(index.geturl())
    return ""


def sha256_at(url: str, variables: Mapping[str, str], seconds: float) -> str | None:
    """The SHA-256 of the file now at `url`, or None if the download fails."""
    try:
        with step_remote(url, variables, seconds) as remote, remote.open({}) as response:
            if response.status_code != 200:
                return None
            sha256 = hashlib.sha256()
            while data := http.read_chunk(response):
                sha256.update(data)
            return sha256.hexdigest()
    except http.HTTP_ERRORS:
        return None
