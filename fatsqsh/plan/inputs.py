"""Finds the files and URLs that a step depends on, so that commits can share its layer.

Only the kinds of requirement line known here are shared. Any other may have hidden dependencies.
"""

from __future__ import annotations

import os
import re
import tempfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from fatsqsh.core.causes import Cause, InstallError
from fatsqsh.core.passed_variables import INSTALLER_FILES
from fatsqsh.guest.requirements import (
    VARIABLE,
    Directive,
    Flag,
    RequirementLine,
    TargetKind,
    expand,
    parse_target,
)
from fatsqsh.plan.detect import matching
from fatsqsh.plan.requirement_files import RequirementsReader, is_inside, parse_line

_SELF_CONTAINED = (
    Flag.NO_INDEX,
    Flag.TRUSTED_HOST,
    Flag.PRE,
    Flag.PREFER_BINARY,
    Flag.REQUIRE_HASHES,
    Flag.USE_FEATURE,
    Flag.NO_BINARY,
    Flag.ONLY_BINARY,
)
_INDEXES = (Flag.INDEX_URL, Flag.EXTRA_INDEX_URL, Flag.FIND_LINKS)
_HASHED_URL = re.compile(r"https?://[^#]*#(.*&)?sha(256|384|512)=[0-9a-f]{64}")
_COMMIT_URL = re.compile(r"(git|hg)\+(https?|ssh|git)://[^#]*@[0-9a-f]{40}(#|$)")
_ASKABLE_URL = re.compile(r"(https?|git\+(https?|ssh|git))://")


def find_inputs(tree: Path, patterns: Iterable[str]) -> tuple[str, ...]:
    paths = []
    for pattern in patterns:
        # Before Python 3.13, a ** at the end matches directories alone.
        matches = matching(tree, pattern + "/*" if pattern.endswith("**") else pattern)
        if not matches:
            raise InstallError(Cause.RECIPE, f"inputs: {pattern!r} matches nothing in the source")
        paths += [os.path.relpath(match, tree) for match in matches]
    return files_under(tree, paths)


def files_under(tree: Path, paths: Iterable[str]) -> tuple[str, ...]:
    """The files at or below `paths`. What a link points to within the source counts too."""
    found: set[str] = set()
    seen: set[str] = set()
    pending = [tree.resolve() / path for path in paths]
    while pending:
        path = pending.pop()
        name = os.path.relpath(path, tree.resolve())
        if name in seen or not os.path.lexists(path):
            continue
        seen.add(name)
        if link := _first_link(path, tree.resolve()):
            found.add(os.path.relpath(link, tree.resolve()))
            pending += _follow_link(link, path, tree)
        elif path.is_dir() and os.listdir(path):
            pending += path.iterdir()
        else:
            found.add(name)
    return tuple(sorted(found))


def _first_link(path: Path, top: Path) -> Path | None:
    """The symbolic link that lies first on the way to `path`, which may be `path` itself."""
    if os.path.realpath(path) == str(path):
        return None
    for part in path.relative_to(top).parts:
        top = top / part
        if top.is_symlink():
            return top
    return None


def _follow_link(link: Path, path: Path, tree: Path) -> Iterator[Path]:
    target = os.readlink(link)
    followed = Path(os.path.normpath(link.parent / target / path.relative_to(link)))
    if not os.path.isabs(target) and is_inside(followed, tree):
        yield followed


def visible_tree(tree: Path, files: Iterable[str] | None) -> Path:
    """A new directory next to `tree` that holds only `files`. If `files` is None, `tree` itself."""
    if files is None:
        return tree
    target = Path(tempfile.mkdtemp(prefix="inputs-", dir=tree.parent))
    for file in files:
        (target / file).parent.mkdir(parents=True, exist_ok=True)
        if (tree / file).is_dir() and not (tree / file).is_symlink():
            (target / file).mkdir(exist_ok=True)
        else:
            os.link(tree / file, target / file, follow_symlinks=False)
    return target


class NotShared(Exception):
    """A step's layer cannot be shared among commits. The message names the line and the reason."""

    def __init__(self, line: object, reason: str) -> None:
        super().__init__(f"{str(line)[:300]!r} {reason}")


class RequirementPaths:
    """Collects the paths that requirement lines read. Raises NotShared if they cannot be known."""

    def __init__(self, tree: Path, directory: str, variables: Mapping[str, str]) -> None:
        """`directory` is where the installer runs. `variables` are all that the recipe declares."""
        self.paths: list[str] = []  # files and directories, from the top of the source
        self._tree = tree
        self._directory = directory
        self._variables = variables

    def add(self, entries: Iterable[RequirementLine]) -> None:
        for entry in entries:
            if why_not_shared := self._add(entry):
                raise NotShared(entry.directive, why_not_shared)

    def _add(self, entry: RequirementLine) -> str:
        directive = entry.directive
        for name in VARIABLE.findall(str(directive)):
            if name not in self._variables:
                return f"uses {name}, which is not in the recipe's secrets, pass-env or env"
        value = expand(directive.value, self._variables)
        if directive.flag in _SELF_CONTAINED:
            return ""
        if directive.flag in _INDEXES and re.match("https?://", value):
            return ""
        if directive.flag is Flag.FIND_LINKS:
            return self._add_path(os.path.join(os.path.dirname(entry.file), value))
        if directive.flag in (Flag.INCLUDE, Flag.CONSTRAIN):
            return "names a file that is not in the source"
        if directive.flag is Flag.EDITABLE:
            return "is editable, and its dependencies cannot be told apart from it"
        if directive.flag is not Flag.REQUIREMENT:
            return "is not understood"
        target = parse_target(value)
        if target.kind is TargetKind.NAME:
            return ""
        if target.kind is TargetKind.URL:
            if _is_pinned(target.location, directive) or _ASKABLE_URL.match(target.location):
                return ""
            return "names a URL that cannot be asked whether it has changed"
        if target.kind is TargetKind.PATH:
            return self._add_path(os.path.join(self._directory, target.location))
        return "is not understood"

    def _add_path(self, path: str) -> str:
        full = self._tree / path
        if not is_inside(full, self._tree) or not os.path.exists(full):
            return "names a path that is not in the source"
        relative = os.path.relpath(full, self._tree)
        if os.path.realpath(full) != os.path.normpath(self._tree.resolve() / relative):
            return "names a path behind a link"
        self.paths.append(relative)
        return ""


def changing_url(directive: Directive, variables: Mapping[str, str]) -> str | None:
    """The URL that a line names, if its content can change and a server can be asked about that."""
    url = expand(directive.value, variables)
    if directive.flag in (Flag.REQUIREMENT, Flag.EDITABLE):
        url = parse_target(url).location
    elif directive.flag not in (Flag.INCLUDE, Flag.CONSTRAIN):
        return None
    if _is_pinned(url, directive) or not _ASKABLE_URL.match(url):
        return None
    return url


def _is_pinned(url: str, directive: Directive) -> bool:
    return directive.has_hash or bool(_HASHED_URL.match(url) or _COMMIT_URL.match(url))


class NamedFiles(NamedTuple):
    files: list[str]  # from the top of the source
    variables: dict[str, str]  # variables whose paths were rewritten for the container


def named_files(
    tree: Path, variables: Mapping[str, str], known_tops: Sequence[str], top: str
) -> NamedFiles:
    """Find source files that variables name, and move their paths from `known_tops` to `top`."""
    named = NamedFiles([], {})
    for name, value in variables.items():
        words = value.split()
        for number, word in enumerate(words):
            file = _file_in_source(tree, word, known_tops)
            if file is None:
                continue
            named.files.append(file)
            if name in INSTALLER_FILES:
                reader = RequirementsReader(tree)
                reader.read_file(tree / file)
                named.files.extend(reader.files)
            if name in INSTALLER_FILES or os.path.isabs(word):
                words[number] = f"{top}/{file}"
        if words != value.split():
            named.variables[name] = " ".join(words)
    return named


def _file_in_source(tree: Path, word: str, known_tops: Sequence[str]) -> str | None:
    for top in known_tops:
        if word.startswith(f"{top}/"):
            word = os.path.relpath(word, top)
    if os.path.isabs(word) or not is_inside(tree / word, tree) or not os.path.isfile(tree / word):
        return None
    return os.path.normpath(word)


def names_a_path(line: str) -> bool:
    """Whether a requirement line names a relative path, and so a file of the source."""
    for directive in parse_line(line):
        path = directive.value if directive.flag is Flag.FIND_LINKS else None
        path = path or RequirementLine(directive).local_path
        if path and not os.path.isabs(path) and "://" not in path:
            return True
    return False
