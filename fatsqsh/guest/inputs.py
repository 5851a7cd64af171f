"""What a shared step depends on. It is given these files of the source, and no others."""

from __future__ import annotations

import os
import tempfile
from pathlib import Path
from typing import Iterable, Iterator, Mapping, NamedTuple

from fatsqsh.guest.detect import matching
from fatsqsh.guest.errors import Cause, InstallError
from fatsqsh.guest.requirements.reader import is_inside
from fatsqsh.guest.wheels import Wheel


class Inputs(NamedTuple):
    identity: object  # what the step is told to do, as JSON. It counts in the layer's key
    parts: Mapping[str, object]  # the same under names, by which a change is explained
    files: tuple[str, ...] = ()  # from the top of the source, with links and empty directories
    urls: tuple[str, ...] = ()  # that count by what they name now
    own: tuple[Wheel, ...] = ()  # the source's own packages, which it was resolved beside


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
            pending += _behind(link, path, tree)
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


def _behind(link: Path, path: Path, tree: Path) -> Iterator[Path]:
    target = os.readlink(link)
    followed = Path(os.path.normpath(link.parent / target / path.relative_to(link)))
    if not os.path.isabs(target) and is_inside(followed, tree):
        yield followed


def visible_tree(tree: Path, files: Iterable[str] | None) -> Path:
    """A directory beside `tree` with these of its files alone. For None, `tree` itself."""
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
