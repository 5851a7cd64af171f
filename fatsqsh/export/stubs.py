"""Stubs: images of a few kilobytes that name an entry of the cache, for our Enroot hook.

pyxis unpacks a stub in no time, and the hook then mounts the entry over it: see launch/hook.py.
"""

from __future__ import annotations

import os
import re
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from fatsqsh.cache.directory import Cache, json_bytes, replace_file
from fatsqsh.cache.entry import SLOT_NAME
from fatsqsh.cache.marks import find_build
from fatsqsh.container import mksquashfs
from fatsqsh.core import report
from fatsqsh.core.causes import Cause
from fatsqsh.core.errors import Failure
from fatsqsh.core.records import Record, from_json, parse_json, to_json
from fatsqsh.core.references import LocalFile
from fatsqsh.core.request import Answer, Request, Settings
from fatsqsh.squashfs.image import Image
from fatsqsh.squashfs.reader import read_file, read_node
from fatsqsh.squashfs.superblock import ImageError
from fatsqsh.squashfs.tree import FILE

STUB_DIRECTORY = ".fatsqsh-stub"
STUB_RECORD = f"{STUB_DIRECTORY}/entry.json"
# The hook removes this line of the stub's fstab. Without the hook it fails the start, and Enroot
# prints the path, which is the only message that an image without programs can give.
NEEDS_HOOK = b"/this-image-is-a-fatsqsh-stub/and-this-node-lacks-the-hook/see-fatsqsh-hook"


class StubRecord(Record):
    cache: str
    slot: str
    build: str


def with_stub(request: Request, answer: Answer) -> Answer:
    """The same answer with a stub for its image. Unchanged if it is not baked, or none is made."""
    if not answer.is_baked:
        return answer
    stub = stub_for(request.settings, answer.slot, answer.build, answer.stack_paths)
    if stub is None:
        return answer
    return answer._replace(stand_in=str(stub))


def stub_for(settings: Settings, slot: str, build: str, images: Sequence[Path]) -> Path | None:
    """It is made once for a build, and pruned with its entry."""
    cache = Cache.of(settings)

    def find_or_make() -> Path:
        path = cache.stub(slot, build)
        with suppress(OSError, ImageError), Image(path):
            return path
        stub = _pack(StubRecord(settings.cache_dir, slot, build), images)
        replace_file(cache.made_from(*images), path, stub)
        return path

    try:
        return cache.with_timeout(find_or_make)
    except (Failure, OSError, ImageError) as error:
        report.note(f"cannot make a stub, so pyxis gets an ordinary image: {error}")
        return None


def images_of(cache: Cache, record: StubRecord) -> list[Path]:
    """The images of a stub's entry, the lowest first. They are marked as used."""
    entry = None
    if re.fullmatch(SLOT_NAME, record.slot) and cache.exists():
        entry = find_build(cache, record.slot, record.build)
    if entry is None:
        problem = f"the image of this stub is gone from {record.cache}, or has lost a layer"
        raise Failure(Cause.MISSING, f"{problem}; ask fatsqsh for it again")
    return [*entry.below, entry.path]


def base_behind(base: LocalFile) -> LocalFile:
    """The image that `base` stands for, if it is a stub. A build cannot start a stub itself."""
    try:
        document = parse_json(_topmost([Path(base.path)], STUB_RECORD.encode()))
        record = from_json(StubRecord, document)
        if record is None:
            return base
        images = images_of(Cache(record.cache), record)
    except (OSError, ImageError):
        return base
    if len(images) > 1:
        problem = f"the base {base} is the stub of a layered entry, and a base must be one file"
        raise Failure(Cause.BASE, f"{problem}; build that one with --launcher pyxis --no-layered")
    return LocalFile.at(str(images[0]))


def _pack(record: StubRecord, images: Sequence[Path]) -> bytes:
    # Enroot reads an image's variables and mounts before it runs any hook.
    fstab = _topmost(images, b"etc/fstab")
    files = {
        STUB_RECORD: json_bytes(to_json(record)),
        "etc/environment": _topmost(images, b"etc/environment"),
        "etc/fstab": fstab + b"\n" + NEEDS_HOOK + b" /etc none bind 0 0\n",
    }
    with tempfile.TemporaryDirectory(prefix="fatsqsh-stub-") as directory:
        root = Path(directory, "root")
        for name, data in files.items():
            (root / name).parent.mkdir(parents=True, exist_ok=True)
            (root / name).write_bytes(data)
        for path in (root, *root.rglob("*")):
            os.chmod(path, 0o755 if path.is_dir() else 0o644)
        # Uncompressed, so that any build of unsquashfs or squashfuse reads it.
        mksquashfs.pack(root, root.with_suffix(".sqsh"), ["-noI", "-noD", "-noF", "-no-xattrs"])
        return root.with_suffix(".sqsh").read_bytes()


def _topmost(images: Sequence[Path], path: bytes) -> bytes:
    for image_path in reversed(images):
        with Image(image_path) as image:
            if node := read_node(image, path):
                return read_file(image, node) if node.kind == FILE else b""
    return b""
