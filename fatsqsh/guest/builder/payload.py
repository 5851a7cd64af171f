"""Divides a wheel into its payload, which is only unzipped, and a skeleton for pip.

The skeleton has .dist-info and .data, and so all that needs an installer's judgement. Its RECORD is
the whole wheel's, and pip keeps the rows of files that it did not see.
"""

from __future__ import annotations

import base64
import csv
import hashlib
import re
import shutil
from collections import Counter
from pathlib import Path
from zipfile import ZipFile, ZipInfo

_PIECE_SIZE = 1 << 18
_IN_SKELETON = re.compile(r"[^/]*\.(dist-info|data)(/|$)")
# `data` starts at the prefix, from where a wheel can spell its way into site-packages.
_MOVED_TO_THE_TOP = re.compile(r"^[^/]*\.data/(purelib|platlib|data/.*?/(site|dist)-packages)/")


class Unusual(Exception):
    """The wheels are left to pip, whole."""


class DividedWheel:
    def __init__(self, path: Path) -> None:
        self.path = path
        with ZipFile(path) as archive:
            self._files = [member for member in archive.infolist() if not member.is_dir()]
            self.dist_info = self._find_dist_info()
            record = archive.read(f"{self.dist_info}/RECORD").decode()
        self.payload = [one for one in self._files if not _IN_SKELETON.match(one.filename)]
        self._require_recorded_payload(record)

    def installed_names(self) -> list[str]:
        return [_MOVED_TO_THE_TOP.sub("", member.filename) for member in self._files]

    def write_skeleton(self, path: Path) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        with ZipFile(self.path) as whole, ZipFile(path, "w") as skeleton:
            for member in self._files:
                if not _IN_SKELETON.match(member.filename):
                    continue
                stored = ZipInfo(member.filename)
                stored.external_attr = member.external_attr
                stored.file_size = member.file_size
                with whole.open(member) as source, skeleton.open(stored, "w") as target:
                    shutil.copyfileobj(source, target, _PIECE_SIZE)

    def _find_dist_info(self) -> str:
        tops = {member.filename.partition("/")[0] for member in self._files}
        found = [top for top in tops if top.endswith(".dist-info")]
        if len(found) != 1:
            raise Unusual(f"{self.path.name} has {len(found)} .dist-info directories")
        return found[0]

    def _require_recorded_payload(self, record: str) -> None:
        recorded = {row[0] for row in csv.reader(record.splitlines()) if row}
        for member in self.payload:
            name = member.filename
            if {"", ".", ".."} & set(name.split("/")):
                raise Unusual(f"{name!r} is not a plain path")
            if name not in recorded:
                raise Unusual(f"{name!r} is not in its wheel's RECORD")


def require_distinct_files(wheels: list[DividedWheel]) -> None:
    """Of two files with one name, pip's order decides which stays."""
    counts = Counter(name for wheel in wheels for name in wheel.installed_names())
    for name, count in counts.items():
        if count > 1:
            raise Unusual(f"{name!r} is there {count} times")


def sha256_of(path: Path) -> str:
    digest = hashlib.sha256()
    with open(path, "rb") as file:
        while data := file.read(_PIECE_SIZE):
            digest.update(data)
    return digest.hexdigest()


def correct_origin(dist_info: Path, of_skeleton: str, of_wheel: str) -> None:
    """pip has recorded the checksum of what it was given, in a file that RECORD has a hash of."""
    origin = dist_info / "direct_url.json"
    if not origin.exists():  # pip writes it from 20.1 on
        return
    before = origin.read_bytes()
    after = before.replace(of_skeleton.encode(), of_wheel.encode())
    origin.write_bytes(after)
    record = dist_info / "RECORD"
    record.write_bytes(record.read_bytes().replace(_as_recorded(before), _as_recorded(after)))


def _as_recorded(data: bytes) -> bytes:
    return base64.urlsafe_b64encode(hashlib.sha256(data).digest()).rstrip(b"=")
