"""Asks git which files a checkout has, and whose hashes can be taken from its index."""

from __future__ import annotations

import os
import re
import subprocess
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path
from typing import NamedTuple

from fatsqsh.support import context, process, report, tasks
from fatsqsh.support.errors import UsageError

# A repository's own settings may hide a change from git, or name a program for it to run.
_SETTINGS = (
    "core.fsmonitor=",
    "core.fileMode=true",
    "core.symlinks=true",
    "core.trustctime=true",
    "core.checkStat=default",
)
# These lead to the user's own list of ignored names. GIT_DIR and its like must not get through.
_PASSED = ("HOME", "XDG_CONFIG_HOME", "GIT_CONFIG_GLOBAL", "GIT_CONFIG_SYSTEM", "LD_LIBRARY_PATH")
# Attributes by which a file differs from its blob. The second kind changes only its line ends.
_REWRITING = ("filter", "ident", "working-tree-encoding")
_LINE_ENDS = ("text", "eol", "crlf")
# A merged entry with a SHA-1 id, which git has not been told to pass over.
_USUAL_ENTRY = re.compile(r"H (1[02]0[0-7]{3} [0-9a-f]{40}) 0")


class Listing(NamedTuple):
    known: dict[str, str]  # as in `Checkout.files`
    unread: set[str]  # tracked, but they may be changed or gone
    untracked: list[str]
    nested: list[str]  # the directories of submodules and other repositories


class Repository(NamedTuple):
    top: Path
    directory: Path  # the top or a directory below it. Every name starts here

    @classmethod
    def around(cls, directory: Path) -> Repository | None:
        """None where there is no git, or where it ignores the whole directory."""
        tops = [top for top in (directory, *directory.parents) if _has_repository(top)]
        if not tops:
            return None
        if not process.which("git"):
            report.note(f"git is not installed, so every file in {directory} counts")
            return None
        repository = cls(tops[0], directory)
        if directory != repository.top and repository._ask("check-ignore", ".", may_be_empty=True):
            return None
        return repository

    def list_files(self, left_out: Iterable[str]) -> Listing:
        """git does not search the directories that are `left_out`."""
        exclusions = [f":(exclude,literal){name}" for name in left_out]
        others = ["ls-files", "-z", "--others", "--exclude-standard", "--", ".", *exclusions]
        searching = tasks.Task(lambda: self._names(*others))
        comparing = tasks.Task(self._changed_names)
        listing = self._read_index()
        doubtful = comparing.result()
        if doubtful is None:
            doubtful = list(listing.known)
        else:
            doubtful += self._converted_names(listing.known)
        for name in doubtful:
            if listing.known.pop(name, None):
                listing.unread.add(name)
        for name in searching.result():
            if name.endswith("/"):
                listing.nested.append(name.removesuffix("/"))
            else:
                listing.untracked.append(name)
        return listing

    def _read_index(self) -> Listing:
        listing = Listing({}, set(), [], [])
        for line in self._names("ls-files", "-z", "--stage", "-v"):
            entry, _, name = line.partition("\t")
            usual = _USUAL_ENTRY.fullmatch(entry)
            if usual:
                listing.known[name] = usual[1]
                continue
            listing.unread.add(name)
            if " 160000 " in entry:
                listing.nested.append(name)
        return listing

    def _changed_names(self) -> list[str] | None:
        """None for another user's repository: to compare, git would run that user's filters."""
        owners = {self.top.stat().st_uid, (self.top / ".git").stat().st_uid}
        if owners != {os.geteuid()}:
            return None
        return self._names("diff-files", "-z", "--name-only", "--relative", "--ignore-submodules")

    def _converted_names(self, known: Mapping[str, str]) -> list[str]:
        """The files that git calls unchanged, though their bytes may not be their blobs'."""
        setting = tasks.Task(lambda: self._ask("config", "core.autocrlf", may_be_empty=True))
        fields = self._names("check-attr", "-z", "--all", "--stdin", given="\0".join(known))
        rewritten = []
        texts = set()
        for name, attribute, value in zip(fields[::3], fields[1::3], fields[2::3], strict=True):
            if attribute in _REWRITING and value != "unset":
                rewritten.append(name)
            elif attribute in _LINE_ENDS:
                texts.add(name)
        if setting.result() not in ("", "false\n"):
            texts = set(known)
        return rewritten + self._of_another_size(texts, known)

    def _of_another_size(self, names: Collection[str], known: Mapping[str, str]) -> list[str]:
        """Converting line ends changes the size, and sizes are much cheaper than contents."""
        if not names:
            return []
        blobs = "".join(known[name].partition(" ")[2] + "\n" for name in names)
        question = ("cat-file", "--buffer", "--batch-check=%(objectsize)")
        asking = tasks.Task(lambda: self._ask(*question, given=blobs))
        sizes = [_size_of(f"{self.directory}/{name}") for name in names]
        compared = zip(names, sizes, asking.result().splitlines(), strict=True)
        return [name for name, size, blob_size in compared if str(size) != blob_size]

    def _names(self, *words: str, given: str = "") -> list[str]:
        return self._ask(*words, given=given).split("\0")[:-1]

    def _ask(self, *words: str, given: str = "", may_be_empty: bool = False) -> str:
        """In bytes, because Python's text mode would change a carriage return in a name."""
        command = [process.require("git"), f"--git-dir={self.top}/.git", f"--work-tree={self.top}"]
        for setting in _SETTINGS:
            command += ["-c", setting]
        environ = context.environ()
        env = process.clean_environment()
        env |= {name: environ[name] for name in _PASSED if name in environ}
        env["GIT_ALLOW_PROTOCOL"] = "none"  # a partial clone must not fetch
        env["GIT_FLUSH"] = "0"  # or check-attr makes a system call for each file
        done = subprocess.run(
            [*command, *words],
            input=os.fsencode(given),
            capture_output=True,
            cwd=self.directory,
            env=env,
        )
        if done.returncode and not (may_be_empty and done.returncode == 1):
            problem = " ".join(os.fsdecode(done.stderr).split())
            raise UsageError(f"git cannot read the checkout {self.directory}: {problem}")
        return os.fsdecode(done.stdout)


def _has_repository(directory: Path) -> bool:
    """In a submodule or a linked work tree, .git is a file."""
    return os.path.isfile(directory / ".git") or os.path.isfile(directory / ".git/HEAD")


def _size_of(path: str) -> int | None:
    try:
        return os.lstat(path).st_size
    except OSError:
        return None
