"""Fetches what a Dockerfile's ADD names by a URL: a file, or a git repository."""

from __future__ import annotations

import posixpath
from collections.abc import Mapping
from pathlib import Path
from urllib.parse import unquote, urlsplit

from fatsqsh.core import process
from fatsqsh.core.causes import Cause
from fatsqsh.core.errors import Failure
from fatsqsh.core.files import remove_tree
from fatsqsh.core.references import Url
from fatsqsh.plan.dockerfile.steps import Download, GitClone
from fatsqsh.sources.download import download_from
from fatsqsh.sources.remote_versions import git_access
from fatsqsh.sources.step_files import step_remote


def download_into(
    directory: Path, wanted: Download, variables: Mapping[str, str], seconds: float
) -> Path:
    name = posixpath.basename(unquote(urlsplit(wanted.url).path).rstrip("/"))
    path = directory / (name if name.strip(".") else "__unnamed__")  # as BuildKit names it
    with path.open("wb") as file:
        remote = step_remote(wanted.url, variables, seconds)
        sha256 = download_from(remote, Url(wanted.url), file).sha256
    path.chmod(0o600)  # as in Docker
    if wanted.sha256 not in ("", sha256):
        raise Failure(Cause.CHECKSUM, f"the download's sha256 is {sha256}, not {wanted.sha256}")
    return path


def clone_into(directory: Path, wanted: GitClone, variables: Mapping[str, str]) -> None:
    """One commit, with its submodules."""
    repository, revision, env = git_access(wanted.requirement, variables)
    git = ["git", "-C", str(directory)]

    def run(*words: str) -> None:
        process.run([*git, *words], Cause.DOWNLOAD, f"git {words[0]} of {repository}", env)

    run("init", "--quiet", "--template=")
    run("remote", "add", "--", "origin", repository)
    run("fetch", "--quiet", "--depth=1", "--", "origin", revision)
    run("checkout", "--quiet", "FETCH_HEAD")
    commit = (directory / ".git/HEAD").read_text().strip()
    if not commit.startswith(wanted.commit):
        raise Failure(Cause.CHECKSUM, f"{revision} is the commit {commit}, not {wanted.commit}")
    run("submodule", "update", "--quiet", "--init", "--recursive", "--depth=1")
    if wanted.keeps_git_dir:  # if the revision is a tag, `git describe` should know it
        process.attempt([*git, "fetch", "--quiet", "--depth=1", "origin", "tag", revision], env)
        return
    remove_tree(directory / ".git")
    for link in list(directory.rglob(".git")):  # a submodule's is a file
        link.unlink()
