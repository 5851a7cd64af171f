"""Asks git for a checkout's files, their hashes in the index, and its commit and history."""

from __future__ import annotations

import os
import re
import shutil
import subprocess
import tempfile
from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from fatsqsh.core import context, process, report, tasks
from fatsqsh.core.build_records import GitState
from fatsqsh.core.causes import Cause
from fatsqsh.core.errors import Failure, UsageError

# Overrides, because a repository's config could hide a change or make git run a program.
_CONFIG_OVERRIDES = (
    "core.fsmonitor=",
    "core.fileMode=true",
    "core.symlinks=true",
    "core.ignoreCase=false",
    "core.trustctime=true",
    "core.checkStat=default",
    "core.splitIndex=false",  # or a change to a copy of the index would write to the repository
    "core.hooksPath=/dev/null",
)
# Passed on so that git finds the user's global ignore list. GIT_DIR and the like must not be.
_PASSED_VARIABLES = (
    "HOME",
    "XDG_CONFIG_HOME",
    "GIT_CONFIG_GLOBAL",
    "GIT_CONFIG_SYSTEM",
    "LD_LIBRARY_PATH",
)
# Attributes that make a file differ from its blob: in any way, or only in its line endings.
_REWRITING_ATTRIBUTES = ("filter", "ident", "working-tree-encoding")
_LINE_ENDING_ATTRIBUTES = ("text", "eol", "crlf")
# An index entry with a SHA-1 id and no conflict, assume-unchanged or skip-worktree flag.
_USUAL_ENTRY = re.compile(r"H (1[02]0[0-7]{3} [0-9a-f]{40}) 0")
_SUBMODULE_MODE = "160000"


_CONFIG = "[core]\nrepositoryformatversion = 0\n"
_CONFIG_FOR_SHA256 = "[core]\nrepositoryformatversion = 1\n[extensions]\nobjectformat = sha256\n"
_SHA1_DIGITS = 40


class Listing(NamedTuple):
    known: dict[str, str]  # as in `Checkout.files`
    unread: set[str]  # tracked files that must be read, since they may be changed or gone
    untracked: list[str]
    nested: list[str]  # the directories of submodules and other repositories


class Repository(NamedTuple):
    top: Path
    directory: Path  # `top` or a directory below it; file names are relative to this

    @classmethod
    @context.once_per_call
    def around(cls, directory: Path) -> Repository | None:
        """The repository around `directory`. None without one or git, or if git ignores it."""
        tops = [top for top in (directory, *directory.parents) if _has_repository(top)]
        if not tops:
            return None
        if not process.which("git"):
            report.note(f"git is not installed, so every file in {directory} counts")
            return None
        repository = cls(tops[0], directory)
        if directory != repository.top and repository._git("check-ignore", ".", may_be_empty=True):
            return None
        return repository

    def list_files(self, left_out: Iterable[str]) -> Listing:
        """List the files. The `left_out` directories are not searched for untracked ones."""
        untracked_task = tasks.Task(lambda: self.untracked(left_out))
        changed_task = tasks.Task(self._changed_names)
        listing = self._read_index()
        doubtful = changed_task.result()
        if doubtful is None:
            doubtful = list(listing.known)
        else:
            doubtful += self._converted_names(listing.known)
        for name in doubtful:
            if listing.known.pop(name, None):
                listing.unread.add(name)
        for name in untracked_task.result():
            if name.endswith("/"):
                listing.nested.append(name.removesuffix("/"))
            else:
                listing.untracked.append(name)
        return listing

    def untracked(self, left_out: Iterable[str] = ()) -> list[str]:
        """A nested repository is one name, which ends with a slash."""
        exclusions = [f":(exclude,literal){name}" for name in left_out]
        return self._git_z(
            "ls-files", "-z", "--others", "--exclude-standard", "--", ".", *exclusions
        )

    def ignored(self) -> list[str]:
        """A directory of which git ignores everything is one name, which ends with a slash."""
        return self._git_z(
            "ls-files", "-z", "--others", "--ignored", "--exclude-standard", "--directory"
        )

    def head(self) -> str:
        """Empty before the first commit."""
        return self._git("rev-parse", "--quiet", "--verify", "HEAD", may_be_empty=True).strip()

    def has_commit(self, commit: str) -> bool:
        """`commit` may come from the shared cache, and so be any text."""
        question = ("rev-parse", "--quiet", "--verify", f"{commit}^{{commit}}")
        return commit.isalnum() and bool(self._git(*question, may_be_empty=True))

    def files_at(self, commit: str) -> dict[str, str]:
        """As in `Checkout.files`, but without the files of submodules."""
        files = {}
        for line in self._git_z("ls-tree", "-rz", commit):
            entry, _, name = line.partition("\t")
            mode, _, blob = entry.split()
            if mode != _SUBMODULE_MODE:
                files[name] = f"{mode} {blob}"
        return files

    def diff(self, commit: str, untracked: Sequence[str]) -> bytes:
        """The patch that turns `commit` into the tracked files and these untracked ones."""
        if not self._is_ours():
            raise UsageError(f"a diff of {self.top} would run another user's filters")
        index = self._git("rev-parse", "--git-path", "index").removesuffix("\n")
        # Git compares only what an index lists, so a copy of it gets the untracked names.
        with tempfile.TemporaryDirectory(prefix="fatsqsh-index-") as directory:
            copy = str(shutil.copy2(self.directory / index, directory))
            prefix = self.directory.relative_to(self.top)
            names = "".join(f"100644 {commit}\t{prefix / name}\0" for name in untracked)
            self._git("update-index", "-z", "--add", "--index-info", stdin=names, index=copy)
            diff = ("diff-index", "--patch", "--binary", "--submodule=diff", commit, "--", ".")
            return os.fsencode(self._git(*diff, index=copy))

    def _read_index(self) -> Listing:
        listing = Listing({}, set(), [], [])
        for line in self._git_z("ls-files", "-z", "--stage", "-v"):
            entry, _, name = line.partition("\t")
            usual = _USUAL_ENTRY.fullmatch(entry)
            if usual:
                listing.known[name] = usual[1]
                continue
            listing.unread.add(name)
            if f" {_SUBMODULE_MODE} " in entry:
                listing.nested.append(name)
        return listing

    def _changed_names(self) -> list[str] | None:
        if not self._is_ours():
            return None
        return self._git_z("diff-files", "-z", "--name-only", "--relative", "--ignore-submodules")

    def _is_ours(self) -> bool:
        """Whether we own the repository. In another user's, a diff would run their filters."""
        owners = {self.top.stat().st_uid, (self.top / ".git").stat().st_uid}
        return owners == {os.geteuid()}

    def state(self, files: Mapping[str, str]) -> GitState | None:
        """None before the first commit. `files` are the checkout's, as in `Checkout.files`."""
        commit = self.head()
        if not commit:
            return None
        branch = self._git("symbolic-ref", "--quiet", "HEAD", may_be_empty=True).strip()
        described = self._git("describe", "--tags", "--long", "--always", "--match=*[0-9]*", commit)
        tag, distance = "", ""
        if found := re.fullmatch(r"(.+)-(\d+)-g[0-9a-f]+\n", described):
            tag, distance = found.groups()
        else:
            distance = self._git("rev-list", "--count", commit)
        is_top = self.directory == self.top
        return GitState(commit, branch, tag, int(distance), self._is_dirty(files), is_top)

    def _is_dirty(self, files: Mapping[str, str]) -> bool:
        if self._is_ours():
            return bool(self._git("status", "--porcelain", "--untracked-files=no"))
        return any(files.get(name) != entry for name, entry in self.files_at("HEAD").items())

    def copy_history(self, state: GitState, git_dir: Path) -> None:
        try:
            copy_history(self._command(), self._environment(), state, git_dir)
        except subprocess.CalledProcessError as error:
            problem = " ".join(os.fsdecode(error.stderr).split())
            message = f"git cannot copy the history of {self.directory}: {problem}"
            raise Failure(Cause.TARBALL, message) from None

    def _converted_names(self, known: Mapping[str, str]) -> list[str]:
        """Files that git reports as unchanged, though their bytes may differ from their blobs."""
        autocrlf = tasks.Task(lambda: self._git("config", "core.autocrlf", may_be_empty=True))
        fields = self._git_z("check-attr", "-z", "--all", "--stdin", stdin="\0".join(known))
        rewritten = []
        texts = set()
        for name, attribute, value in zip(fields[::3], fields[1::3], fields[2::3], strict=True):
            if attribute in _REWRITING_ATTRIBUTES and value != "unset":
                rewritten.append(name)
            elif attribute in _LINE_ENDING_ATTRIBUTES:
                texts.add(name)
        if autocrlf.result() not in ("", "false\n"):
            texts = set(known)
        return rewritten + self._differing_in_size(texts, known)

    def _differing_in_size(self, names: Collection[str], known: Mapping[str, str]) -> list[str]:
        """Find files with converted line endings by size, which is cheaper than reading them."""
        if not names:
            return []
        blobs = "".join(known[name].partition(" ")[2] + "\n" for name in names)
        size_query = ("cat-file", "--buffer", "--batch-check=%(objectsize)")
        blob_sizes = tasks.Task(lambda: self._git(*size_query, stdin=blobs))
        sizes = [_size_of(f"{self.directory}/{name}") for name in names]
        compared = zip(names, sizes, blob_sizes.result().splitlines(), strict=True)
        return [name for name, size, blob_size in compared if str(size) != blob_size]

    def _git_z(self, *args: str, stdin: str = "") -> list[str]:
        return self._git(*args, stdin=stdin).split("\0")[:-1]

    def _command(self) -> list[str]:
        command = [process.require("git"), f"--git-dir={self.top}/.git", f"--work-tree={self.top}"]
        for setting in _CONFIG_OVERRIDES:
            command += ["-c", setting]
        return command

    def _environment(self) -> dict[str, str]:
        environ = context.environ()
        env = process.clean_environment()
        env |= {name: environ[name] for name in _PASSED_VARIABLES if name in environ}
        env["GIT_ALLOW_PROTOCOL"] = "none"  # a partial clone must not fetch
        env["GIT_FLUSH"] = "0"  # or check-attr makes a system call for each file
        env["GIT_OPTIONAL_LOCKS"] = "0"  # or `status` writes to the index
        return env

    def _git(self, *args: str, stdin: str = "", may_be_empty: bool = False, index: str = "") -> str:
        """Run git with binary pipes, since text mode would alter a carriage return in a name."""
        done = subprocess.run(
            [*self._command(), *args],
            input=os.fsencode(stdin),
            capture_output=True,
            cwd=self.directory,
            env=self._environment() | ({"GIT_INDEX_FILE": index} if index else {}),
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


def copy_history(
    git: Sequence[str], env: Mapping[str, str], state: GitState, git_dir: Path
) -> None:
    """Create a small `git_dir` with every commit and tag up to HEAD, but no file's contents.

    The command `git` runs git on the checkout. Raises CalledProcessError.
    """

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
