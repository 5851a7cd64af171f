"""Unpacks a tarball, or takes a lone wheel, so that nothing lands outside its directory."""

from __future__ import annotations

import os
import re
import shutil
import tarfile
import zipfile
from pathlib import Path
from typing import Any, Callable

from fatsqsh.guest.compressed import decompressed
from fatsqsh.guest.errors import Cause, InstallError

PIECE = 1 << 20
MACOS_LITTER = re.compile(r"(^|/)(\._[^/]*|\.DS_Store|__MACOSX(/.*)?)$")


def unpack(
    archive: Path,
    tree: Path,
    max_size: int,
    max_members: int,
    tick: Callable[[], None] = lambda: None,
) -> None:
    """Fill the new directory `tree`. `tick` is called often, and may raise to stop the work."""
    tree.mkdir()
    with open(archive, "rb") as file:
        head = file.read(512)
        file.seek(0)
        if not head:
            raise InstallError(Cause.TARBALL, "the tarball is empty; check the job that uploads it")
        if re.match(
            rb"(\xef\xbb\xbf)?\s*<(!doctype|html|head|body|\?xml|!--)", head, re.IGNORECASE
        ):
            raise InstallError(
                Cause.TARBALL,
                "the tarball is an HTML page, probably a login page; check the credentials",
            )
        try:
            if head.startswith(b"PK\x03\x04"):
                shutil.copyfile(archive, tree / wheel_file_name(archive))
            else:
                TarUnpacker(str(tree), max_size, max_members, tick).unpack(decompressed(file))
        except InstallError:
            raise
        except Exception as error:  # each decompressor has errors of its own
            if isinstance(error, OSError) and error.errno:
                raise
            raise InstallError(
                Cause.TARBALL,
                f"the tarball is damaged, cut short, or not a tar archive or wheel ({error}); make it again",
            ) from None


def wheel_file(wheel: Path, name: str) -> tuple[str, str]:
    """A wheel's `<name>-<version>`, and the text of one file in its .dist-info."""
    with zipfile.ZipFile(wheel) as archive:
        for member in archive.namelist():
            match = re.fullmatch(r"([\w.+!-]+)\.dist-info/" + name, member)
            if match:
                with archive.open(member) as file:
                    return match[1], file.read(16 * PIECE).decode("utf-8", "replace")
    raise InstallError(
        Cause.TARBALL, f"{wheel.name} is a zip file but not a wheel; give a tar archive or a .whl"
    )


def wheel_file_name(wheel: Path) -> str:
    """pip reads a wheel's name, and a URL need not end in it."""
    release, text = wheel_file(wheel, "WHEEL")
    tags = re.findall(r"^Tag: *([\w.]+)-([\w.]+)-([\w.]+)", text, re.MULTILINE) or [
        ("py3", "none", "any")
    ]
    project, _, version = release.rpartition("-")
    columns = (".".join(sorted({tag[column] for tag in tags})) for column in range(3))
    return "-".join([project.replace("-", "_"), version, *columns]) + ".whl"


class ForwardReader:
    """Lets tarfile read a stream without its slow buffer, and bounds what a header can make it hold in memory."""

    def __init__(self, stream: Any) -> None:
        self.stream, self.position = stream, 0

    def read(self, size: int) -> bytes:
        if not 0 <= size <= 4 * PIECE:
            raise ValueError("a header is implausibly large")
        data: bytes = self.stream.read(size)
        self.position += len(data)
        return data

    def tell(self) -> int:
        return self.position

    def seek(self, position: int) -> None:
        while position != self.position:
            if not self.read(min(PIECE, position - self.position)):
                raise EOFError("it ends inside a member")


class StrictHeader(tarfile.TarInfo):
    """tarfile takes a missing or damaged header for the end of the archive, and says nothing."""

    @classmethod
    def fromtarfile(cls, archive: Any) -> Any:
        try:
            return super().fromtarfile(archive)
        except tarfile.HeaderError as error:
            if type(error).__name__ == "EOFHeaderError":
                raise
            raise ValueError(error) from None


class TarUnpacker:
    def __init__(
        self, root: str, max_size: int, max_members: int, tick: Callable[[], None]
    ) -> None:
        self.root, self.max_size, self.max_members, self.tick = root, max_size, max_members, tick
        self.directories: dict[str, tarfile.TarInfo | None] = {"": None}
        self.links: dict[str, str] = {}

    def unpack(self, stream: Any) -> None:
        reader: Any = ForwardReader(stream)
        with tarfile.open(fileobj=reader, mode="r:", tarinfo=StrictHeader) as archive:
            size = 0
            for count, member in enumerate(iter(archive.next, None), 1):
                self.tick()
                archive.members.clear()  # type: ignore[attr-defined]
                size += max(member.size, 0)
                if size > self.max_size:
                    raise self.refuse(
                        member.name,
                        f"takes it past {self.max_size} bytes (see --max-unpacked-size)",
                    )
                if count > self.max_members:
                    raise self.refuse(
                        member.name, f"takes it past {self.max_members} members (see --max-members)"
                    )
                self.extract(archive, member)
        # The compressor's checksum comes last. Real padding is a few blocks, so endless zeros are not followed.
        for _ in range(16):
            reader.read(PIECE)
        for name in self.links:
            self.check_link(name)
        for name, directory in self.directories.items():
            if directory and name:
                self.set_attributes(name, directory, 0o700)

    def extract(self, archive: tarfile.TarFile, member: tarfile.TarInfo) -> None:
        name = self.inside(member.name, member.name)
        if MACOS_LITTER.search(name):
            return
        path = os.path.join(self.root, name)
        if member.isdir():
            self.make_directory(name, member.name)
            self.directories[name] = member
            return
        if name in self.directories:
            raise self.refuse(member.name, "would replace a directory")
        self.make_directory(os.path.dirname(name), member.name)
        target = self.inside(member.linkname, member.name) if member.islnk() else None
        if target != name and os.path.lexists(path):
            os.unlink(path)
            self.links.pop(name, None)
        if member.issym():
            os.symlink(member.linkname, path)
            self.links[name] = member.linkname
        elif target is not None:
            source = os.path.join(self.root, target)
            if (
                os.path.dirname(target) not in self.directories
                or target in self.links
                or not os.path.isfile(source)
            ):
                raise self.refuse(
                    member.name, "is a hard link to something other than an earlier file"
                )
            if target != name:
                os.link(source, path)
        elif member.isreg():
            content: Any = archive.extractfile(member)
            with open(path, "xb") as file:
                while data := content.read(PIECE):
                    self.tick()
                    file.write(data)
            self.set_attributes(name, member, 0o600)
        else:
            raise self.refuse(member.name, "is a device or another special file")

    def inside(self, path: str, member: str) -> str:
        parts = [part for part in path.split("/") if part not in ("", ".")]
        if path.startswith("/") or ".." in parts:
            raise self.refuse(member, "leads outside its directory")
        return "/".join(parts)

    def make_directory(self, name: str, member: str) -> None:
        """Only directories made here are ever entered, so nothing is written through a link."""
        if name not in self.directories:
            self.make_directory(os.path.dirname(name), member)
            path = os.path.join(self.root, name)
            if os.path.lexists(path):
                raise self.refuse(member, f"lies behind {name!r}, which is a link or a file")
            os.mkdir(path)
            os.chmod(path, 0o755)
            self.directories[name] = None

    def check_link(self, name: str) -> None:
        """Follow a link through the others. realpath would pass one that leaves the tree and comes back."""
        here: list[str] = []
        ahead, hops = name.split("/"), 0
        while ahead and hops < 64:  # the kernel gives up on a loop sooner
            part = ahead.pop(0)
            target = self.links.get("/".join([*here, part]))
            if (part == ".." and not here) or (target or "").startswith("/"):
                raise self.refuse(name, f"is a link to {self.links[name]!r}, outside its directory")
            if target:
                ahead, hops = target.split("/") + ahead, hops + 1
            elif part == "..":
                here.pop()
            elif part not in ("", "."):
                here.append(part)

    def set_attributes(self, name: str, member: tarfile.TarInfo, owner: int) -> None:
        path = os.path.join(self.root, name)
        os.chmod(path, member.mode & 0o755 | owner)
        time = min(max(int(member.mtime), 0), 0xFFFFFFFF)  # what squashfs can hold
        os.utime(path, (time, time))

    def refuse(self, member: str, why: str) -> InstallError:
        return InstallError(
            Cause.TARBALL,
            f"the tarball is refused: its member {member!r} {why}; pack it without that",
        )
