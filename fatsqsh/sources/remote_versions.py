"""Asks what the URLs of a step's requirements name now."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from http.client import HTTPException
from urllib.parse import unquote, urlsplit

from fatsqsh.guest.installing.git_logins import GitLogins
from fatsqsh.guest.network.access import trusted_certificates
from fatsqsh.guest.network.connection import Unreachable, login_in
from fatsqsh.guest.network.remote import RemoteFile
from fatsqsh.guest.variables import CERTIFICATES, INDEXES, PROXIES
from fatsqsh.model.request import Request
from fatsqsh.runtime.host_mounts import installer_variables
from fatsqsh.support import process, tasks
from fatsqsh.support.errors import Failure
from fatsqsh.support.masking import hide_passwords, mask
from fatsqsh.support.units import show_duration
from fatsqsh.support.version import __version__

_AT_ONCE = 8
_LOGIN = re.compile(r"(?<=://)[^/\s]+@")
_REF_LINE = re.compile(r"[0-9a-f]{40,64}\t\S+")
_SHORT_COMMIT = re.compile(r"[0-9a-f]{7,}")
_NO_HOME = "/nonexistent"  # a step does not have the caller's ~/.netrc or ~/.gitconfig either
_GIT_ENV = {
    "HOME": _NO_HOME,
    "GIT_CONFIG_NOSYSTEM": "1",
    "GIT_TERMINAL_PROMPT": "0",
    "GIT_ALLOW_PROTOCOL": "http:https:ssh:git",
    "GIT_SSH_COMMAND": "ssh -o BatchMode=yes",
}


class Unanswered(Exception):
    """This host cannot tell what a URL names."""

    def __init__(self, url: str, why: str) -> None:
        super().__init__(f"cannot ask whether {_shown(url)} has changed: {mask(why)}")


def remote_versions(
    urls: Sequence[str], request: Request, env: Mapping[str, str]
) -> dict[str, str]:
    """For each URL, without its secrets, text that changes whenever its content does."""
    if not urls:
        return {}
    variables = {**installer_variables(request.recipe.install.passed_names), **env}
    seconds = request.settings.network_timeout
    distinct = list(dict.fromkeys(urls))
    versions: dict[str, str] = {}
    for start in range(0, len(distinct), _AT_ONCE):
        with ExitStack() as running:
            asked = {}
            for url in distinct[start : start + _AT_ONCE]:
                hide_passwords(url)
                task = tasks.Task(partial(_version, url, variables, seconds), grace=0.1)
                asked[url] = running.enter_context(task)
            for url, task in asked.items():
                if not task.wait(seconds):
                    raise Unanswered(url, f"no answer in {show_duration(seconds)}")
                # Two URLs may differ only in what is masked.
                versions[_shown(url)] = versions.get(_shown(url), "") + task.result()
    return versions


def _shown(url: str) -> str:
    return mask(_LOGIN.sub("", url))


def _version(url: str, variables: Mapping[str, str], seconds: float) -> str:
    try:
        if url.startswith("git+"):
            return _git_version(url, variables)
        return _file_version(url, variables, seconds)
    except (Unreachable, Failure, OSError, HTTPException, ValueError) as error:
        raise Unanswered(url, str(error)) from None


def _file_version(url: str, variables: Mapping[str, str], seconds: float) -> str:
    environ = {**variables, "HOME": _NO_HOME}
    if "PIP_CERT" in environ:
        environ["REQUESTS_CA_BUNDLE"] = environ["PIP_CERT"]
    certificates = trusted_certificates(environ)
    login = _index_login(url, variables)
    agent = f"fatsqsh/{__version__}"
    version = RemoteFile(url, environ, certificates, seconds, login, agent=agent).probe()
    if version is None:
        raise Unanswered(url, "the server does not give the file")
    if version.etag:
        return version.etag
    if version.modified:
        return f"{version.modified} {version.size}"
    raise Unanswered(url, "the server gives neither an ETag nor a date; add #sha256=…")


def _index_login(url: str, variables: Mapping[str, str]) -> str:
    """pip uses the login of an index for the other files of its server too."""
    wanted = urlsplit(url)
    for name in INDEXES:
        for index in map(urlsplit, variables.get(name, "").split()):
            if index.scheme == wanted.scheme and index.netloc.endswith(f"@{wanted.netloc}"):
                return login_in(index)
    return ""


def _git_version(url: str, variables: Mapping[str, str]) -> str:
    for name, value in variables.items():
        if name.startswith("GIT_CONFIG") and "insteadof" in value.lower():
            raise Unanswered(url, f"{name} may send the step's git to another server")
    logins = GitLogins(_git_environment(variables))
    parts = urlsplit(logins.take_from(_with_password(url)).removeprefix("git+"))
    path = parts.path
    revision = "HEAD"
    if "@" in path:
        path, _, revision = path.rpartition("@")
        revision = unquote(revision)
    repository = f"{parts.scheme}://{parts.netloc}{path}"
    refs = _ls_remote(url, repository, revision, logins.env)
    if refs:
        return " ".join(refs)
    if _SHORT_COMMIT.fullmatch(revision):
        return revision
    raise Unanswered(url, f"the repository has no branch or tag {revision}")


def _with_password(url: str) -> str:
    """Variables are expanded by now, so a login without a password may be a token."""
    return re.sub(r"^(git\+https?://[^/:\s]+)@", r"\1:@", url)


def _git_environment(variables: Mapping[str, str]) -> dict[str, str]:
    """Only these: with others, such as GIT_SSH_COMMAND, a recipe would run programs on the host."""
    env = dict(_GIT_ENV)
    for name, value in variables.items():
        is_file_of_the_host = name in (*CERTIFICATES, "NETRC") and os.path.exists(value)
        if is_file_of_the_host or name in (*PROXIES, "GIT_SSL_NO_VERIFY"):
            env[name] = value
    return env


def _ls_remote(url: str, repository: str, revision: str, env: Mapping[str, str]) -> list[str]:
    names = [revision, f"refs/heads/{revision}", f"refs/tags/{revision}"]
    with process.spawn(["git", "ls-remote", "--", repository, *names], env) as git:
        lines = list(git.lines())
    if git.process.returncode:
        raise Unanswered(url, "".join(lines[-1:]) or "git ls-remote failed")
    # git takes each name for the end of one, so it also lists such as refs/heads/old/main.
    return [line for line in lines if _REF_LINE.fullmatch(line) and line.split()[1] in names]
