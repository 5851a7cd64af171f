"""The request of a job under `run`, `srun`, `shell` or `enter`: its image, and its `JobSetup`."""

from __future__ import annotations

import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from fatsqsh.bake.exact import exact_entry
from fatsqsh.bake.read_request import choose_source, request_from, scanned
from fatsqsh.cache.catalog import manifest_of
from fatsqsh.cache.directory import Cache
from fatsqsh.core import context, report
from fatsqsh.core.causes import Cause
from fatsqsh.core.errors import CannotBeLive, Failure
from fatsqsh.core.job_setup import JobSetup
from fatsqsh.core.request import Answer, Request
from fatsqsh.core.values import Values
from fatsqsh.launch.view import live_mounts


def job_setup(values: Values, chdir: str | None = None, has_workdir: bool = False) -> JobSetup:
    """`chdir` is a real path."""
    variables: dict[str, str] = {}
    for variable in values.env:
        variables |= variable
    here = _names_of_current_directory()
    job = JobSetup(
        mounts=values.mount,
        variables=variables,
        directory=chdir or [*here, "/"][0],
        is_chdir=bool(chdir),
        has_workdir=has_workdir,
    )
    if values.container_mount_home is False:
        return job
    job = job._replace(own_directories=[*here, *filter(None, [chdir])])
    home = os.path.normpath(context.environ().get("HOME") or os.path.expanduser("~"))
    if not os.path.isabs(home):
        return job
    return job._replace(home=home, links_in_home=_links_in(home) if values.mount_data else ())


def _names_of_current_directory() -> list[str]:
    """Its real path, and the shell's name for it, which users write as "$PWD"."""
    names = []
    with suppress(OSError):  # it may have been removed
        names.append(os.getcwd())
        by_shell = os.path.normpath(context.environ().get("PWD", ""))
        if by_shell != names[0] and os.path.isabs(by_shell) and os.path.samefile(by_shell, "."):
            names.append(by_shell)
    return names


def _links_in(home: str) -> list[str]:
    """Homes are small, so users link ~/.cache, ~/.cache/huggingface and the like to scratch."""
    names = []
    for prefix in ("", ".cache/"):
        if prefix.rstrip("/") not in names:
            with suppress(OSError), os.scandir(f"{home}/{prefix}") as entries:
                names += sorted(prefix + entry.name for entry in entries if entry.is_symlink())
    return names


def exact_job(values: Values, job: JobSetup) -> tuple[Request, Answer]:
    """For --key."""
    request, answer = exact_entry(values)
    checkout = request.checkout
    if checkout and not checkout.is_live:
        cache = Cache.of(request.settings)
        revision = cache.with_timeout(lambda: manifest_of(cache, answer.slot)).revision
        request = request._replace(revision=revision)
        if not values.source:
            path = _callers_checkout(values, checkout.path, revision.commit if revision else "")
            if path is None:
                return request._replace(job=job), answer
            request = request._replace(checkout=checkout._replace(path=path))
            if values.project and path == str(values.project.directory):  # as without --key
                job = job._replace(is_chdir=True)
    return _with_data(request, values, job), answer


def _callers_checkout(values: Values, built_from: str, commit: str) -> str | None:
    """Checkouts with equal files share a key, and a job must not get another user's data."""
    from fatsqsh.sources.git import Repository

    if values.project and commit:
        repository = Repository.around(values.project.directory)
        if repository and repository.has_commit(commit):
            return str(values.project.directory)
    with suppress(OSError):
        is_ours = os.stat(built_from).st_uid == os.geteuid()
        if is_ours or Path.cwd().is_relative_to(built_from):
            return built_from
    return None


def job_request(values: Values, job: JobSetup, is_live_by_default: bool) -> Request:
    is_named = bool(values.source)
    choose_source(values)
    is_checkout = values.source and not values.dockerfile
    if is_checkout and not is_named:  # the caller is somewhere in the project
        job = job._replace(is_chdir=True)
    if is_live_by_default and values.live is None and is_checkout:
        values.live = True
        job = job._replace(may_freeze=True)
    try:
        request = request_from(values)
        live_mounts(request)  # refuse a checkout that cannot be mounted before building
    except CannotBeLive as why:
        if not job.may_freeze:
            raise
        values.live = False
        request = request_from(values)
        job = _for_frozen_copy(job, str(why))
    return _with_data(request, values, job)


def _with_data(request: Request, values: Values, job: JobSetup) -> Request:
    if request.installed_checkout and values.mount_data:
        from fatsqsh.sources.data_paths import data_paths

        directories, links = data_paths(request.installed_checkout)
        job = job._replace(data_directories=directories, links=links)
    return request._replace(job=job)


def answered(request: Request, ask: Callable[[Request], Answer]) -> tuple[Request, Answer]:
    """The request and its answer. If the build finds that it cannot be live, a frozen one's."""
    answer = ask(request)
    if answer.failure and (instead := frozen_instead(request, answer.failure)):
        return instead, ask(instead)
    return request, answer


def frozen_instead(request: Request, failure: Failure) -> Request | None:
    job = request.job
    if failure.cause is not Cause.NOT_LIVE or not (job and job.may_freeze and request.checkout):
        return None
    checkout = scanned(request.checkout.path, request.settings, is_live=False)
    return request._replace(checkout=checkout, job=_for_frozen_copy(job, str(failure)))


def _for_frozen_copy(job: JobSetup, why: str) -> JobSetup:
    report.note(f"the job gets a frozen, read-only copy of the checkout, because {why}")
    return job._replace(may_freeze=False, is_chdir=True)
