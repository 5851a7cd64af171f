"""The base image as a file on this node."""

from __future__ import annotations

import struct
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from fatsqsh.cache.layout import Cache
from fatsqsh.guest.errors import Cause
from fatsqsh.model.references import LocalFile
from fatsqsh.model.request import Request
from fatsqsh.runtime.protocol import Runtime
from fatsqsh.squashfs.image import Image
from fatsqsh.squashfs.reader import find, first_block, read_tree
from fatsqsh.squashfs.superblock import ImageError
from fatsqsh.squashfs.tree import FILE, Node
from fatsqsh.support.errors import Failure

_ELF_MACHINES = {
    3: "i386",
    21: "ppc64le",
    22: "s390x",
    40: "arm",
    62: "x86_64",
    183: "aarch64",
    243: "riscv64",
}


class Base(NamedTuple):
    image: Image
    digest: str | None  # in the registry
    identity: Any  # differs whenever the content may

    def read_tree(self, arch: str) -> Node:
        """Its files. A base for another architecture is refused: under an emulator it would seem to work."""
        root = read_tree(self.image)
        shell = find(root, b"bin/sh")
        head = first_block(self.image, shell) if shell and shell.kind == FILE else b""
        if head.startswith(b"\x7fELF") and len(head) >= 20:
            (machine,) = struct.unpack_from("<H" if head[5] == 1 else ">H", head, 18)
            if (found := _ELF_MACHINES.get(machine, arch)) != arch:
                raise Failure(
                    Cause.ARCHITECTURE,
                    f"the base is for the architecture {found}, not {arch}; choose another",
                )
        return root


@contextmanager
def open_base(request: Request, cache: Cache, runtime: Runtime, work: Path) -> Iterator[Base]:
    identity: Any
    if isinstance(request.base, LocalFile):
        path, digest, identity = Path(request.base.path), None, request.base.identity()
    else:
        from fatsqsh.sources.importer import Importer

        entry = Importer(request, request.base, runtime).imported(cache, work)
        path, digest, identity = (
            entry.path,
            entry.stamp.digest,
            entry.stamp.digest or entry.id,
        )
    try:
        image = Image(path)
    except OSError as error:
        raise Failure(
            Cause.BASE, f"cannot read the base {path}: {error.strerror}; check --base"
        ) from None
    except ImageError as error:
        raise Failure(
            Cause.BASE, f"the base {path} is damaged: {error}; import or copy it again"
        ) from None
    with image:
        yield Base(image, digest, identity)
