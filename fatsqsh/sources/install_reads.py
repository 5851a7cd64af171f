"""What the install of a live checkout has read, and whether another checkout has the same.

A build observes the files that its steps open, and the directories that they list. Neither shows
which names the program looked for in vain. Nearly every install lists the top of its project, where
jobs also leave their results, so not every new name can count. `picks` says which do.
"""

from __future__ import annotations

import os
import re
import zlib
from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path

from msgspec.structs import replace

from fatsqsh.core.records import Record
from fatsqsh.core.request import LINK
from fatsqsh.guest.projects import BUILD_FILES
from fatsqsh.sources.scan import entry_of

_SCRIPT = re.compile(r".*(\.(py|sh|cmake|mk)|CMakeLists\.txt|Makefile|meson\.build|build\.rs)")
_WORD = re.compile(r"[\w.+-]+")
_SPELLED_ENDING = re.compile(r"""(?:["'}]|%s|\*[\w-]*)(\.\w+)\b(?![./])""")  # ".cu", *.cu
_LISTS_FILES = re.compile(r"(glob|listdir|scandir|iterdir|walk|read_dir)\(|GLOB|wildcard|\w/\*")
_END_OF_A_PATH = re.compile(r"""(?<=["'/])[\w.+-]+(?=/?["'])|[\w.+-]+(?=/\*)""")  # "a/b" or b/*
_ANY_ENDING = "*"


class InstallReads(Record):
    """Names start at the top of the checkout, which is itself the directory ""."""

    content: str  # the `Checkout.content` in the key of that build
    files: Mapping[str, str]  # those that were read, as in `Checkout.files`
    # For each directory, the endings of the files that the install takes from it.
    # None for a directory that it neither listed nor read a file of.
    endings: Mapping[str, Sequence[str] | None]
    # Any word of the install's scripts may be a file's name, or a secret. So these are hashes.
    words: Sequence[int]
    picked: Sequence[str] = ()  # what `picks` gave for the checkout of that build

    def changes(self, files: Mapping[str, str]) -> list[str]:
        """The names in which a checkout differs, as far as that install could tell."""
        edited = {name for name, entry in self.files.items() if files.get(name) != entry}
        return sorted(edited | (self.picks(files) ^ set(self.picked)))

    def picks(self, names: Collection[str]) -> set[str]:
        """The files and the directories that count by being there."""
        words = set(self.words)
        read_names = {os.path.basename(name) for name in self.files}
        packages = {os.path.dirname(name) for name in names if name.endswith("/__init__.py")}
        named = self._named_directories(names, words)
        picked = {f"{directory}/" for directory in named}
        for name in names:
            directory, _, file = name.rpartition("/")
            ending = os.path.splitext(file)[1]
            endings = self._endings_taken_from(directory)
            # A directory that a script names may be on a search path, as one of headers is.
            may_shadow = file in read_names and not named.isdisjoint(_above(name))
            if (_hash(file) in words or may_shadow) and file != "__init__.py":
                picked.add(name)
            elif endings is None:
                continue
            elif ending in endings or _ANY_ENDING in endings:
                picked.add(name)
            elif ending == ".py" and not packages.intersection(_above(directory)):
                # An editable install lists the outermost packages. Python finds the inner ones.
                picked.add(name if file == "__init__.py" else f"{directory}/")
        return picked

    def _named_directories(self, names: Iterable[str], words: set[int]) -> set[str]:
        """Those that a script names. Nothing in a new one that it does not name can be meant."""
        directories = set(map(os.path.dirname, names))
        directories.update(*map(_above, list(directories)))
        named = set()
        for directory in sorted(directories - {""}):
            parent, name = os.path.split(directory)
            is_reached = parent in self.endings or parent in named
            if is_reached and _hash(name) in words and not name.isdecimal():
                named.add(directory)
        return named

    def _endings_taken_from(self, directory: str) -> Sequence[str] | None:
        """A directory that is new since the build is treated as the nearest one above it."""
        while directory and directory not in self.endings:
            directory = os.path.dirname(directory)
        return self.endings.get(directory)


def reads_of(content: str, tree: Path, opened: Collection[str]) -> InstallReads:
    """`tree` has the checkout's files as they were before the install opened those paths."""
    listings = _listings(tree)
    names = [name for listing in listings.values() for name in listing]
    # A file that is opened through a link is reported under its own name, so every link counts.
    read = {name for name in names if name in opened or (tree / name).is_symlink()}
    files = {name: entry_of(tree / name) for name in read}
    texts = {
        name: os.fsdecode((tree / name).read_bytes())
        for name, entry in files.items()
        if (_SCRIPT.fullmatch(name) or name.endswith(BUILD_FILES)) and not entry.startswith(LINK)
    }
    scripts = [text for name, text in texts.items() if _SCRIPT.fullmatch(name)]
    spelled = {ending for script in scripts for ending in _SPELLED_ENDING.findall(script)}
    taken_whole = {name for script in scripts for name in _directories_taken_whole(script)}
    endings: dict[str, list[str] | None] = dict.fromkeys(listings)
    for directory, listing in listings.items():
        if (directory or ".") in opened or not read.isdisjoint(listing):
            taken = spelled | _endings_read_in_full(listing, read)
            if os.path.basename(directory) in taken_whole:
                taken.add(_ANY_ENDING)
            endings[directory] = sorted(taken)
    words = {_hash(word) for text in texts.values() for word in _WORD.findall(text)}
    reads = InstallReads(content, files, endings, sorted(words))
    return replace(reads, picked=sorted(reads.picks(names)))


def _directories_taken_whole(script: str) -> list[str]:
    """A script that lists files, and spells no ending for them, may list any path that it names."""
    lines = filter(_LISTS_FILES.search, script.splitlines())
    if all(map(_SPELLED_ENDING.search, lines)):
        return []
    return _END_OF_A_PATH.findall(script)


def _listings(tree: Path) -> dict[str, list[str]]:
    """The files and links of each directory."""
    listings: dict[str, list[str]] = {}
    pending = [""]
    for directory in pending:  # the loop appends the subdirectories
        listings[directory] = []
        for entry in os.scandir(tree / directory):
            name = os.path.join(directory, entry.name)
            if not entry.is_dir(follow_symlinks=False):
                listings[directory].append(name)
            elif entry.name != ".git":
                pending.append(name)
    return listings


def _endings_read_in_full(listing: Sequence[str], read: set[str]) -> set[str]:
    """An install that has read every file of a kind in a directory would read one more."""
    others = {name for name in listing if os.path.basename(name) not in BUILD_FILES}
    endings = _endings(others & read) - _endings(others - read)
    if listing and others == set(listing) and others <= read:
        endings.add(_ANY_ENDING)
    return endings


def _endings(names: Iterable[str]) -> set[str]:
    return {os.path.splitext(name)[1] for name in names}


def _above(directory: str) -> Iterable[str]:
    while directory := os.path.dirname(directory):
        yield directory


def _hash(word: str) -> int:
    return zlib.crc32(os.fsencode(word))
