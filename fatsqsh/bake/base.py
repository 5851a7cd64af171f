"""The base image as a file on this node."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from fatsqsh.guest.errors import Cause
from fatsqsh.sources.source import Fetched
from fatsqsh.squashfs.image import Image
from fatsqsh.squashfs.reader import first_block, read_node
from fatsqsh.squashfs.superblock import ImageError
from fatsqsh.squashfs.tree import FILE
from fatsqsh.support.errors import Failure
from fatsqsh.support.records import Json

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
    content_id: Json  # differs whenever the content may

    def require_architecture(self, arch: str) -> None:
        """A base for another architecture is refused: under an emulator it would seem to work."""
        found = self._architecture()
        if found not in (None, arch):
            message = f"the base is for the architecture {found}, not {arch}; choose another"
            raise Failure(Cause.ARCHITECTURE, message)

    def _architecture(self) -> str | None:
        """That of its shell, as the ELF header has it."""
        shell = read_node(self.image, b"bin/sh")
        if shell is None or shell.kind != FILE:
            return None
        header = first_block(self.image, shell)
        if not header.startswith(b"\x7fELF") or len(header) < 20:
            return None
        is_little_endian = header[5] == 1
        machine = int.from_bytes(header[18:20], "little" if is_little_endian else "big")
        return _ELF_MACHINES.get(machine)


@contextmanager
def open_base(fetched: Fetched) -> Iterator[Base]:
    try:
        image = Image(fetched.path)
    except OSError as error:
        message = f"cannot read the base {fetched.path}: {error.strerror}; check --base"
        raise Failure(Cause.BASE, message) from None
    except ImageError as error:
        message = f"the base {fetched.path} is damaged: {error}; import or copy it again"
        raise Failure(Cause.BASE, message) from None
    with image:
        yield Base(image, fetched.content_id)
