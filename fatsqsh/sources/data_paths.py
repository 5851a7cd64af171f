"""The paths of a checkout that a job needs beside its code: data directories, and links."""

from __future__ import annotations

import os
from collections.abc import Iterable
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from fatsqsh.core.constants import PLACEHOLDER_FILES
from fatsqsh.core.request import LINK, Checkout
from fatsqsh.sources.git import Repository

# Git ignores these too, but they hold code and what was made from it, which may be out of date.
_NAMES_OF_PRODUCTS = ("__pycache__", "build", "dist", "node_modules", ".eggs", ".tox", ".nox")
_ENDINGS_OF_PRODUCTS = (".egg-info", ".dist-info", ".so", ".py")
_MARKS_OF_PRODUCTS = ("pyvenv.cfg", "conda-meta", "CACHEDIR.TAG", "CMakeCache.txt", "__init__.py")
_MOST_LOOKED_AT = 1000  # of one kind, or in one directory


class DataPaths(NamedTuple):
    directories: list[str]
    links: list[str]


def data_paths(checkout: Checkout) -> DataPaths:
    """Names from the top of the checkout. No link is followed here: its end may hang."""
    top = Path(checkout.path)
    repository = Repository.around(top) if top.is_dir() else None
    files = checkout.files
    if files is None:  # under --key
        files = _kinds_by_git(repository) if repository else {}
    links = sorted(name for name, entry in files.items() if entry.startswith(LINK))
    directories = _kept_by_placeholders(files)
    for name in repository.ignored() if repository else ():
        if _is_a_product(name.removesuffix("/")):
            continue
        if not name.endswith("/"):
            links += [name] if os.path.islink(top / name) else []
        elif not any(os.path.lexists(top / name / mark) for mark in _MARKS_OF_PRODUCTS):
            directories.append(name.removesuffix("/"))
    directories = _outermost(directories)[:_MOST_LOOKED_AT]
    for directory in directories:  # such as data/imagenet, a link to the site's copy
        with suppress(OSError), os.scandir(top / directory) as entries:
            some = islice(entries, _MOST_LOOKED_AT)
            links += sorted(f"{directory}/{entry.name}" for entry in some if entry.is_symlink())
    return DataPaths(directories, list(dict.fromkeys(links))[:_MOST_LOOKED_AT])


def _kinds_by_git(repository: Repository) -> dict[str, str]:
    listing = repository.list_files(left_out=())
    others = (*listing.unread, *listing.untracked)
    kinds = {name: LINK if os.path.islink(repository.directory / name) else "" for name in others}
    return listing.known | kinds


def _kept_by_placeholders(names: Iterable[str]) -> list[str]:
    """Directories such as runs/, of which git has only a .gitkeep."""
    kept: set[str] = set()
    with_files: set[str] = set()
    for name in names:
        directory, _, file = name.rpartition("/")
        (kept if file in PLACEHOLDER_FILES else with_files).add(directory)
    kept.discard("")
    return [
        one for one in kept if not any(f"{other}/".startswith(f"{one}/") for other in with_files)
    ]


def _is_a_product(name: str) -> bool:
    *_, last = parts = name.split("/")
    is_a_venv = last in (".venv", "venv")  # it may be a link, whose end is not looked at
    return (
        is_a_venv
        or last.endswith(_ENDINGS_OF_PRODUCTS)
        or not set(parts).isdisjoint(_NAMES_OF_PRODUCTS)
    )


def _outermost(directories: Iterable[str]) -> list[str]:
    """The shallowest come first."""
    names = set(directories)
    outermost = [name for name in names if names.isdisjoint(map(str, Path(name).parents))]
    return sorted(outermost, key=lambda name: (name.count("/"), name))
