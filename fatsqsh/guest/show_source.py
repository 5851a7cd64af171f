"""A program: puts a source-dir under /tmp in place, where the image's fstab has not done so.

The job's script runs it with the baked source and source-dir as arguments. It travels as text, and
so imports nothing of ours. The job's own mounts take precedence over the source, and get no file.
"""

from __future__ import annotations

import fcntl
import os
import re
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

_TMP = Path("/tmp")
_RECORD = _TMP / ".fatsqsh-copied"  # not empty once a task of this container has made the copy
_BIND = 0x1000
_MOST_ARGUMENTS = 1000


class _Tmp(NamedTuple):
    is_of_the_host: bool
    mount_points: set[Path]  # the visible ones below /tmp


def main(baked: Path, source_dir: Path) -> None:
    tmp = _read_tmp()
    if tmp.mount_points & {source_dir, *source_dir.parents}:
        return
    if tmp.is_of_the_host:
        _bind(baked, source_dir, tmp.mount_points)
        return
    with open(_RECORD, "a") as record:
        fcntl.flock(record, fcntl.LOCK_EX)
        if not _RECORD.stat().st_size:
            _copy(baked, source_dir, tmp.mount_points)
            record.write("done")


def _read_tmp() -> _Tmp:
    tmp = _Tmp(False, set())
    for line in os.fsdecode(Path("/proc/self/mountinfo").read_bytes()).split("\n")[:-1]:
        fields = line.split(" ")
        origin, kind = fields[3], fields[-3]
        point = Path(re.sub(r"\\([0-7]{3})", lambda octal: chr(int(octal[1], 8)), fields[4]))
        if point == _TMP:  # it covers the earlier mounts
            tmp = _Tmp((kind, origin) != ("tmpfs", "/"), set())
        elif _TMP in point.parents:
            tmp.mount_points.add(point)
    return tmp


def _copy(baked: Path, target: Path, mount_points: set[Path]) -> None:
    target.mkdir(parents=True, exist_ok=True)
    without_mounts = []
    for entry in baked.iterdir():
        place = target / entry.name
        if not any(place == point or place in point.parents for point in mount_points):
            without_mounts.append(str(entry))
        elif place not in mount_points and entry.is_dir() and not entry.is_symlink():
            _copy(entry, place, mount_points)
    for start in range(0, len(without_mounts), _MOST_ARGUMENTS):
        some = without_mounts[start : start + _MOST_ARGUMENTS]
        subprocess.run(["cp", "-a", *some, str(target)], check=True)


def _bind(baked: Path, source_dir: Path, mount_points: set[Path]) -> None:
    """A directory of the host gets only mount points. If it has files there, those stay."""
    places = {source_dir: baked}
    if source_dir == _TMP:
        places = {_TMP / entry.name: entry for entry in baked.iterdir() if not entry.is_symlink()}
    places = {place: places[place] for place in places if place not in mount_points}
    if any(map(_has_content, places)):
        return
    import ctypes  # a Python that was built without libffi has none, and can still copy

    for place, source in places.items():
        place.parent.mkdir(parents=True, exist_ok=True)
        if source.is_dir():
            place.mkdir(exist_ok=True)
        else:
            place.touch()
        if ctypes.CDLL(None).mount(bytes(source), bytes(place), None, ctypes.c_ulong(_BIND), None):
            problem = f"the mount on /tmp hides {source_dir}, which is also in {baked}"
            print(f"fatsqsh: {problem}; --container-remap-root gets it there", file=sys.stderr)
            return


def _has_content(path: Path) -> bool:
    """False for an empty file or directory, such as a mount point left by an earlier job."""
    if path.is_dir():
        return any(path.iterdir())
    return path.exists() and path.stat().st_size > 0


if __name__ == "__main__":
    try:
        main(*map(Path, sys.argv[1:]))
    except (OSError, subprocess.CalledProcessError) as error:
        sys.exit(f"fatsqsh: cannot put the source in {sys.argv[2]}: {error}")
