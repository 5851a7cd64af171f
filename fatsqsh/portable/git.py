"""Gives a build what it needs from git: a checkout's history, and logins for git requirements.

The build gets a small .git with every commit and tag up to HEAD, but no file contents. If the image
has no git to read it, `scm_version` computes the project's version instead.
"""

from __future__ import annotations

import re
import shutil
import subprocess
import time
from pathlib import Path
from typing import Mapping, Sequence
from urllib.parse import quote, unquote

from fatsqsh.portable.records import GitState
from fatsqsh.portable.requirements import VARIABLE, expand

_CONFIG = "[core]\nrepositoryformatversion = 0\n"
_CONFIG_FOR_SHA256 = "[core]\nrepositoryformatversion = 1\n[extensions]\nobjectformat = sha256\n"
_SHA1_DIGITS = 40
_VERSION_IN_TAG = re.compile(r"\d+(\.\d+)*([-.]?(a|b|rc|post|dev)\.?\d+)*")

_URL_WITH_LOGIN = re.compile(r"git\+(https?://)([^/\s]+)@([^/\s]+)([^@#?\s]*)")
# This is how git hands `-c` to its children. Unlike GIT_CONFIG_COUNT, it works before git 2.31.
_CONFIG_VARIABLE = "GIT_CONFIG_PARAMETERS"
_HELPER = '!f() { printf "username=%%s\\npassword=%%s\\n" "$%s" "$%s"; }; f'


def copy_history(
    git: Sequence[str], env: Mapping[str, str], state: GitState, git_dir: Path
) -> None:
    """Create `git_dir`. The command `git` runs git on the checkout. Raises CalledProcessError."""

    def run_git(command: Sequence[str], *words: str, given: bytes = b"") -> bytes:
        return subprocess.run(
            [*command, *words], input=given, env=env, cwd="/", capture_output=True, check=True
        ).stdout

    (git_dir / "refs").mkdir(parents=True)
    (git_dir / "objects").mkdir()
    is_sha1 = len(state.commit) == _SHA1_DIGITS
    (git_dir / "config").write_text(_CONFIG if is_sha1 else _CONFIG_FOR_SHA256)
    commit = state.commit
    tag_format = "--format=%(objectname) %(refname)"
    tags = run_git(git, "for-each-ref", f"--merged={commit}", tag_format, "refs/tags")
    branch = f"{commit} {state.branch}\n" if state.branch else ""
    (git_dir / "packed-refs").write_bytes(branch.encode(errors="surrogateescape") + tags)
    head = f"ref: {state.branch}" if state.branch else commit
    (git_dir / "HEAD").write_text(head + "\n", "utf-8", "surrogateescape")
    if run_git(git, "rev-parse", "--is-shallow-repository").strip() == b"true":
        (git_dir / "shallow").write_bytes(run_git(git, "rev-list", "--max-parents=0", commit))

    objects = run_git(git, "rev-list", commit).split()
    objects += run_git(git, "rev-parse", commit + "^{tree}").split()
    objects += re.findall(rb"(?m)^040000 tree (\w+)", run_git(git, "ls-tree", "-rd", commit))
    objects += re.findall(rb"(?m)^\w+", tags)
    pack = run_git(git, "pack-objects", "-q", "--stdout", given=b"\n".join(objects) + b"\n")

    copy = [git[0], f"--git-dir={git_dir}", f"--work-tree={git_dir.parent}"]
    run_git(copy, "index-pack", "--stdin", given=pack)
    run_git(copy, "read-tree", commit)
    if not state.is_dirty:
        # Filters such as LFS make files differ from their blobs, which the copy would call dirty.
        names = run_git(copy, "ls-files", "-z")
        run_git(copy, "update-index", "-z", "--assume-unchanged", "--stdin", given=names)


def can_ask_git(tree: Path, env: Mapping[str, str]) -> bool:
    return (tree / ".git").exists() and shutil.which("git", path=env.get("PATH")) is not None


def scm_version(state: GitState, has_local_part: bool) -> str:
    """As setuptools-scm counts by default: 2.5.0 at that tag, and 2.5.1.dev3+g1a2b3c4d5 after."""
    tagged = _VERSION_IN_TAG.search(state.tag)
    if tagged and not state.distance and not state.is_dirty:
        return tagged[0]
    following = re.sub(r"\d+$", lambda last: str(int(last[0]) + 1), tagged[0] if tagged else "0.0")
    version = f"{following.partition('.dev')[0]}.dev{state.distance}"
    if not has_local_part:
        return version
    version += f"+g{state.commit[:9]}"
    if state.is_dirty:
        version += time.strftime(".d%Y%m%d", time.gmtime())
    return version


class GitLogins:
    """Moves logins from git URLs to a credential helper that reads them from the environment.

    A login in a URL would be an argument of git, which every user of the node can see, and would
    stay in the configuration of an editable clone.
    """

    def __init__(self, env: Mapping[str, str]) -> None:
        self.env = dict(env)  # `take_from` adds the logins
        self._servers: set[str] = set()
        self._count = 0

    def take_from(self, line: str) -> str:
        """The line without the login of its git URL."""
        text = line
        if not _URL_WITH_LOGIN.search(text):
            text = expand(line, self.env)  # a variable may hold the whole URL
        match = _URL_WITH_LOGIN.search(text)
        if match is None:
            return line
        scheme, login, host, path = match.groups()
        if text == line and ":" not in login and not VARIABLE.search(login):
            return line  # only a user name; git looks up the password itself
        user, _, password = login.partition(":")
        server = scheme + expand(host, self.env)
        if server not in self._servers:  # submodules on this server need the login too
            self._servers.add(server)
            self._add(server, user, password)
        self._add(server + quote(expand(path, self.env), safe="/%"), user, password)
        return text[: match.start(2)] + text[match.start(3) :]

    def _add(self, url: str, user: str, password: str) -> None:
        self._count += 1
        names = (f"FATSQSH_GIT_USER_{self._count}", f"FATSQSH_GIT_PASSWORD_{self._count}")
        for name, value in zip(names, (user, password)):
            self.env[name] = expand(unquote(value), self.env)
        # The empty value disables the image's helpers, which might store the login in a file.
        settings = [f"'credential.{url}.helper={helper}'" for helper in ("", _HELPER % names)]
        self.env[_CONFIG_VARIABLE] = " ".join(
            [self.env.get(_CONFIG_VARIABLE, ""), *settings]
        ).strip()
