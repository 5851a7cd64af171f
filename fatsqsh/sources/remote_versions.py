"""Asks servers for the current version (ETag, date, hash or commit) of each requirement's URL."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from functools import partial
from typing import NamedTuple
from urllib.parse import unquote, urlsplit

from fatsqsh.container.site import installer_variables
from fatsqsh.core import process, report, tasks
from fatsqsh.core.causes import Cause
from fatsqsh.core.constants import NO_HOME
from fatsqsh.core.context import hide_passwords, mask
from fatsqsh.core.errors import Failure
from fatsqsh.core.manifest import UrlVersion
from fatsqsh.core.masking import mask_urls, may_be_a_token
from fatsqsh.core.passed_variables import CERTIFICATES, PROXIES
from fatsqsh.core.request import Request, digest
from fatsqsh.core.units import show_duration
from fatsqsh.guest.git_logins import GitLogins
from fatsqsh.guest.steps import InstallRequirements, Step
from fatsqsh.plan.inputs import changing_url
from fatsqsh.plan.requirement_files import logical_lines, parse_line
from fatsqsh.sources.changes import UNFINISHED, Question

_MAX_PARALLEL_QUERIES = 8
_LOGIN = re.compile(r"(?<=://)[^/\s]+@")
_HARMLESS = re.compile(
    r"(?<=://)([\w.-]+:)?\$\{\w+\}:?@|(?<=ssh://)[\w.-]+@|[?&][\w-]+=\$\{\w+\}"
    r"|(?<=://)[\w.-]{1,15}@"  # a user's name without a password, too short for a token
)
_PARAMETER = re.compile(r"[?&]([\w-]+)=([^&#\s]*)")
_REF_LINE = re.compile(r"[0-9a-f]{40,64}\t\S+")
_SHORT_COMMIT = re.compile(r"[0-9a-f]{7,}")
_GIT_ENV = {
    "HOME": NO_HOME,
    "GIT_CONFIG_NOSYSTEM": "1",
    "GIT_TERMINAL_PROMPT": "0",
    "GIT_ALLOW_PROTOCOL": "http:https:ssh:git",
    "GIT_SSH_COMMAND": "ssh -o BatchMode=yes",
}


class Unanswered(Exception):
    """This host cannot find out the current version of a URL."""

    def __init__(self, url: str, why: str) -> None:
        super().__init__(f"cannot ask whether {_masked_url(url)} has changed: {mask(why)}")


class _UrlQuery(NamedTuple):
    url: str
    variables: Mapping[str, str]  # the step's, including logins, proxies and certificates


class RequiredUrls:
    """The URLs of one build's requirements, and the version each had before it was installed."""

    def __init__(self, request: Request) -> None:
        self._request = request
        self._first_versions: dict[tuple[str, str], UrlVersion] = {}

    @property
    def versions(self) -> list[UrlVersion]:
        return list(self._first_versions.values())

    def ask(self, step: Step) -> dict[str, str]:
        """Map each URL, with secrets masked, to a version that changes with its content."""
        return self.ask_about(_lines_of(step), step.name, step.env)

    def ask_about(
        self, requirements: Sequence[str], step_name: str, env: Mapping[str, str]
    ) -> dict[str, str]:
        variables = step_variables(self._request, env)
        lines = _by_url(requirements, variables)
        queries = [_UrlQuery(url, variables) for url in lines]
        seconds = self._request.settings.network_timeout
        question = Question(self._request.settings)
        answers: list[str | Unanswered] = []
        for start in range(0, len(queries), _MAX_PARALLEL_QUERIES):
            answers += _ask_all(queries[start : start + _MAX_PARALLEL_QUERIES], seconds, question)
        for (url, line), answer in zip(lines.items(), answers, strict=True):
            # Without an answer the version stays empty, so any later answer makes the image stale.
            seen = digest(answer) if isinstance(answer, str) else ""
            version = UrlVersion(_masked_url(url), step_name, seen, _without_secret(line))
            is_private = self._request.settings.is_private  # then no later call needs to ask
            if not is_private and _query_for(self._request, version) is None:
                raise Failure(
                    Cause.SECRET,
                    f"a file of the source spells out what may be a secret in {version.url}, so no "
                    "later call could ask whether that has changed. Write the secret as ${NAME}, "
                    "or pin the URL by a commit or a hash",
                )
            self._first_versions.setdefault((step_name, url), version)
        versions: dict[str, str] = {}
        for url, answer in zip(lines, answers, strict=True):
            if isinstance(answer, Unanswered):
                raise answer
            # Two URLs may differ only in what is masked.
            versions[_masked_url(url)] = versions.get(_masked_url(url), "") + answer
        return versions

    def ask_once(self, step: Step) -> None:
        """Record the versions once even for a step with no layer: the image depends on them."""
        urls = _by_url(_lines_of(step), step_variables(self._request, step.env))
        if any((step.name, url) not in self._first_versions for url in urls):
            with suppress(Unanswered):
                self.ask(step)


def _lines_of(step: Step) -> list[str]:
    if not isinstance(step.action, InstallRequirements):
        return []
    return [str(entry.directive) for entry in step.action.possible_entries()]


def versions_now(request: Request, built: Sequence[UrlVersion]) -> dict[UrlVersion, str]:
    """The current version of each URL in `built`, or UNFINISHED. Silent ones are left out."""
    question = Question(request.settings)
    queries = {version: query for version in built if (query := _query_for(request, version))}
    answers = _ask_all(list(queries.values()), question.seconds, question)
    now = {}
    for version, answer in zip(queries, answers, strict=True):
        if isinstance(answer, str):
            now[version] = answer if answer == UNFINISHED else digest(answer)
        elif version.version:
            report.note(f"{answer}; going by what was last seen")
    return now


def _query_for(request: Request, version: UrlVersion) -> _UrlQuery | None:
    """Finds the URL again, with its secrets, which are not stored."""
    install = request.recipe.install
    step_envs = [step.env for step in install.steps if step.name == version.step]
    variables = step_variables(request, dict(sum(step_envs, install.env)))
    if version.line:
        urls = list(_by_url([version.line], variables))
    else:
        added = request.dockerfile.urls if request.dockerfile else ()
        urls = list(_by_url([*install.package_lines, *added], variables))
        urls = [url for url in urls if _masked_url(url) == version.url]
    return _UrlQuery(urls[0], variables) if len(urls) == 1 else None


def step_variables(request: Request, env: Mapping[str, str]) -> dict[str, str]:
    return {**installer_variables(request.recipe.install.passed_names, request.variables), **env}


def _by_url(lines: Sequence[str], variables: Mapping[str, str]) -> dict[str, str]:
    """Map each URL whose content can change to its requirement line."""
    found = {}
    for line in logical_lines("\n".join(lines)):
        for directive in parse_line(line):
            if url := changing_url(directive, variables):
                found[url] = line
    return found


def _without_secret(line: str) -> str | None:
    """The line if it is safe to store (its login and query hold no secret), else None."""
    bare = _HARMLESS.sub("", line)
    bare = _PARAMETER.sub(lambda one: one[0] if may_be_a_token(*one.groups()) else "", bare)
    return line if mask_urls(bare) == bare else None


def _ask_all(
    queries: Sequence[_UrlQuery], seconds: float, question: Question
) -> list[str | Unanswered]:
    """Ask all at once. A server has `seconds` to answer, and `question` limits any download."""

    def ask(url: str, variables: Mapping[str, str]) -> str | Unanswered:
        hide_passwords(url)
        try:
            with tasks.Task(partial(_version, url, variables, seconds), grace=0.1) as task:
                if not task.wait(seconds):
                    return Unanswered(url, f"no answer in {show_duration(seconds)}")
                return task.result() or _contents_version(url, variables, seconds, question)
        except Unanswered as why:
            return why

    with ExitStack() as running:
        asked = [running.enter_context(tasks.Task(partial(ask, *query))) for query in queries]
        return [task.result() for task in asked]


def _contents_version(
    url: str, variables: Mapping[str, str], seconds: float, question: Question
) -> str:
    from fatsqsh.sources.step_files import sha256_at

    problem = f"{_masked_url(url)} has neither an ETag nor a date"
    report.note(f"{problem}, so its contents are compared; #sha256=… saves that")
    sha256 = question.read(lambda: sha256_at(url, variables, seconds))
    if sha256 is None:
        raise Unanswered(url, "its download failed")
    return sha256


def _masked_url(url: str) -> str:
    return mask(_LOGIN.sub("", url))


def _version(url: str, variables: Mapping[str, str], seconds: float) -> str:
    try:
        if url.startswith("git+"):
            return _git_version(url, variables)
        from fatsqsh.sources.step_files import file_version  # most builds need no `requests`

        return file_version(url, variables, seconds)
    except (Failure, OSError, ValueError) as error:
        raise Unanswered(url, str(error)) from None


def _git_version(url: str, variables: Mapping[str, str]) -> str:
    for name, value in variables.items():
        if name.startswith("GIT_CONFIG") and "insteadof" in value.lower():
            raise Unanswered(url, f"{name} may send the step's git to another server")
    repository, revision, env = git_access(url, variables)
    refs = _ls_remote(url, repository, revision, env)
    if refs:
        return " ".join(refs)
    if _SHORT_COMMIT.fullmatch(revision):
        return revision
    raise Unanswered(url, f"the repository has no branch or tag {revision}")


class GitAccess(NamedTuple):
    repository: str  # its URL, without a login
    revision: str
    env: Mapping[str, str]  # for git on the host


def git_access(url: str, variables: Mapping[str, str]) -> GitAccess:
    """`url` is spelled as for pip."""
    logins = GitLogins(_git_environment(variables))
    parts = urlsplit(logins.take_from(_with_password(url)).removeprefix("git+"))
    path = parts.path
    revision = "HEAD"
    if "@" in path:
        path, _, revision = path.rpartition("@")
        revision = unquote(revision)
    return GitAccess(f"{parts.scheme}://{parts.netloc}{path}", revision, logins.env)


def _with_password(url: str) -> str:
    """Give a lone user name an empty password: with variables expanded, it may be a token."""
    return re.sub(r"^(git\+https?://[^/:\s]+)@", r"\1:@", url)


def _git_environment(variables: Mapping[str, str]) -> dict[str, str]:
    """Pass few variables: with GIT_SSH_COMMAND or the like, a recipe could run host programs."""
    env = dict(_GIT_ENV)
    for name, value in variables.items():
        is_host_file = name in (*CERTIFICATES, "NETRC") and os.path.exists(value)
        if is_host_file or name in (*PROXIES, "GIT_SSL_NO_VERIFY"):
            env[name] = value
    return env


def _ls_remote(url: str, repository: str, revision: str, env: Mapping[str, str]) -> list[str]:
    names = [revision, f"refs/heads/{revision}", f"refs/tags/{revision}"]
    with process.spawn(["git", "ls-remote", "--", repository, *names], env) as git:
        lines = list(git.lines())
    if git.process.returncode:
        raise Unanswered(url, "".join(lines[-1:]) or "git ls-remote failed")
    # ls-remote matches by suffix, so `main` also lists refs/heads/old/main.
    return [line for line in lines if _REF_LINE.fullmatch(line) and line.split()[1] in names]
