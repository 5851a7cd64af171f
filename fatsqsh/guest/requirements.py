"""Reads requirements as pip would, far enough to tell what they depend on. pip itself gets the files untouched."""

from __future__ import annotations

import os
import re
from email.parser import HeaderParser
from pathlib import Path
from typing import Iterable
from urllib.parse import unquote

from fatsqsh.guest.common import decode_text
from fatsqsh.guest.errors import Cause, InstallError
from fatsqsh.guest.unpack import wheel_file

NESTED = re.compile(r"(-r|-c|--requirement|--constraint)[ =]*(.+)")
FIND_LINKS = re.compile(r"(?:-f|--find-links|-i|--index-url|--extra-index-url)[ =]*(.+)")
EDITABLE = re.compile(r"(?:-e|--editable)[ =]*(.+)")
PINNED_URL = re.compile(r"[#&]sha(256|384|512)=|--hash|\b(git|hg)\+\S+@[0-9a-f]{40}\b")
ARCHIVE = re.compile(r"\.(whl|zip|tar|tar\.\w+|tgz)$")


class Requirements:
    def __init__(self, tree: Path) -> None:
        self.tree = tree
        self.lines: list[
            str
        ] = []  # of every file, nested ones in place, without comments or file names
        self.local_paths: list[str] = []
        self.unshareable = ""  # why the result may differ although `lines` is the same

    def read(self, path: Path, parents: tuple[str, ...] = ()) -> None:
        real = os.path.realpath(path)
        if real in parents:
            raise InstallError(
                Cause.RECIPE, f"{path.name} includes itself through -r or -c; remove that line"
            )
        if not real.startswith(os.path.realpath(self.tree) + "/") or not path.is_file():
            self.unshareable = f"{path.name} is not in the tarball"
            return
        self.add([decode_text(path.read_bytes(), "replace")], path.parent, (*parents, real))

    def add(self, texts: Iterable[str], directory: Path, parents: tuple[str, ...] = ()) -> None:
        for line in (line for text in texts for line in logical_lines(text)):
            nested = NESTED.fullmatch(line)
            if nested and "://" not in line and "${" not in line:
                self.lines.append(nested[1] + " {")
                self.read(directory / nested[2].strip("'\""), parents)
                self.lines.append("}")
                continue
            self.lines.append(line)
            why = self.examine(line)
            if why:
                self.unshareable = f"{line!r} {why}"

    def examine(self, line: str) -> str:
        index, editable = FIND_LINKS.match(line), EDITABLE.match(line)
        target = (editable[1] if editable else line).split(";")[0].split(" --")[0].strip()
        if "${" in line:
            return "uses a variable"
        if index:
            return "" if re.match(r"['\"]?https?://", index[1]) else "points into the tarball"
        if line.startswith("-") and not editable and not NESTED.match(line):
            return (
                "points into the tarball"
                if re.search(r"\s(-f|--find-links)[ =]*(?!https?://)\S", line)
                else ""
            )
        if "://" in target and "file:" not in target:
            return (
                "is editable"
                if editable
                else ""
                if PINNED_URL.search(line)
                else "names an unpinned URL or branch"
            )
        path = re.sub(r"\[.*\]$", "", target).strip("'\"")
        if (
            editable
            or "/" in path
            or "file:" in path
            or path.startswith(".")
            or ARCHIVE.search(path)
        ):
            self.local_paths.append(path)
            return "is editable" if editable else "points into the tarball"
        return ""


def logical_lines(text: str) -> list[str]:
    uncommented = [re.sub(r"^\s*#.*", " #", line) for line in text.splitlines()]
    joined = "\n".join(uncommented).replace("\\\n", "").split("\n")
    return [
        line for line in (" ".join(re.sub(r"\s#.*", "", line).split()) for line in joined) if line
    ]


def project_name(name: str) -> str:
    return re.sub(r"[-_.]+", "-", name).lower()


def wheel_requirements(wheels: list[Path]) -> list[str]:
    """The wheels' Requires-Dist. What one asks of another is not for the index, but the extras that it names are."""
    declared = {}
    for wheel in wheels:
        try:
            metadata = HeaderParser().parsestr(wheel_file(wheel, "METADATA")[1])
        except Exception as error:
            raise InstallError(
                Cause.TARBALL, f"the wheel {wheel.name} cannot be read ({error}); make it again"
            ) from None
        name = project_name(unquote(wheel.name).split("-")[0])
        declared[name] = [
            " ".join(line.split()) for line in metadata.get_all("Requires-Dist") or []
        ]
    wanted, lines = [(name, "", "") for name in declared], []
    for name, extra, condition in wanted:  # grows as it is read
        for line in declared[name]:
            requirement, marker = split_marker(line, extra, condition)
            match = re.match(r"([\w.-]+) *(?:\[(.*?)\])?", requirement)
            if marker is None or not match:
                continue
            if project_name(match[1]) not in declared:
                lines.append(f"{requirement} ; {marker}" if marker else requirement)
                continue
            for asked in re.findall(r"[\w.-]+", match[2] or ""):
                if (project_name(match[1]), project_name(asked)) not in [
                    entry[:2] for entry in wanted
                ]:
                    wanted.append((project_name(match[1]), project_name(asked), marker))
    return list(dict.fromkeys(lines))


def split_marker(line: str, extra: str, condition: str) -> tuple[str, str | None]:
    """A requirement and its marker with `extra` decided, or None for a marker that belongs to other extras."""
    requirement, _, marker = line.partition(" ;" if "://" in line else ";")
    test = re.compile(r"""extra *== *['"]([^'"]*)['"]""")
    extras = [project_name(name) for name in test.findall(marker)]
    if (extra not in extras) if extra else (extras and " or " not in marker):
        return requirement, None
    marker = test.sub(
        lambda found: f'python_version {">" if project_name(found[1]) == extra else "<"} "0"',
        marker,
    )
    both = f"({marker.strip()}) and ({condition})"
    return requirement.strip(), both if condition else marker.strip()
