"""Checks a tar archive, a zip or a single wheel, and unpacks it into a directory.

A symbolic link may point anywhere, because none is followed: only directories that the unpacking
itself made are entered. tarfile's filters cannot replace that rule. "data" refuses FIFOs and
absolute links. "tar" allows a hard link to a file outside the tree, and resolves every path on
the disk, which makes an archive of small files take half as long again.
"""

from __future__ import annotations

import bz2
import calendar
import lzma
import os
import re
import shutil
import stat
import sys
import zipfile
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from io import BufferedIOBase
from pathlib import Path
from typing import IO, cast

from zlib_ng import gzip_ng

from fatsqsh.core import tasks
from fatsqsh.core.causes import Cause
from fatsqsh.core.errors import Failure
from fatsqsh.core.units import MIB
from fatsqsh.guest.wheels import is_wheel, wheel_file_name

if sys.version_info >= (3, 14):
    import tarfile

    from compression import zstd
else:
    from backports import zstd
    from backports.zstd import tarfile

# Much of Python's library recurses once or twice for each level, and gives up at 1,000 calls.
MAX_DEPTH = 256
# Linux allows a path 4,095 bytes, and the tree has to fit under the work directory and source-dir.
_MAX_PATH_BYTES = 3072
_MAX_NAME_BYTES = 255
_MAX_TARGET_BYTES = 4095
_MAX_HEADER_BYTES = 16 * MIB
_MAX_PADDING_BYTES = 16 * MIB
_LATEST_TIME = 0xFFFFFFFF  # the latest time that squashfs can store

_ZIP_MAGICS = (b"PK\x03\x04", b"PK\x05\x06")  # the second starts an empty archive
_ZSTD_MAGICS = (b"\x28\xb5\x2f\xfd", b"\x50\x2a\x4d\x18")  # pzstd starts with a skippable frame
_HTML = re.compile(rb"(\xef\xbb\xbf)?\s*<(!doctype|html|head|body|\?xml|!--)", re.IGNORECASE)
_FINDER_FILES = re.compile(r"(^|/)(\.DS_Store$|__MACOSX(/|$))")

_TAR_VOLUME_LABEL = b"V"
_TAR_MAGIC_FIELD = slice(257, 265)
_TAR_PREFIX_FIELD = slice(345, 500)
_ZIP_MADE_ON_UNIX = 3
_ZIP_UTF8_FLAG = 0x800
_ZIP_TYPES = {
    stat.S_IFDIR: tarfile.DIRTYPE,
    stat.S_IFLNK: tarfile.SYMTYPE,
    stat.S_IFCHR: tarfile.CHRTYPE,
    stat.S_IFBLK: tarfile.BLKTYPE,
}


def unpack(
    archive: Path, directory: Path, max_size: int, max_members: int, is_exact: bool = False
) -> None:
    """Make `directory` and fill it. The archive's first bytes tell its format, not its name.

    With `is_exact`, as in Docker, every file stays and has its whole mode.
    """
    directory.mkdir()
    tree = _Tree(str(directory), max_size, max_members, is_exact)
    with archive.open("rb") as file:
        head = file.peek()
        try:
            if not head.startswith(_ZIP_MAGICS):
                _unpack_tar(_decompressed(file, head), tree)
            elif is_wheel(archive):
                shutil.copyfile(archive, directory / wheel_file_name(archive))
            else:
                _unpack_zip(file, tree)
            tree.finish()
        except Failure:
            raise
        except Exception as error:  # each decompressor has errors of its own
            if isinstance(error, OSError) and error.errno:  # the disk is at fault, not the archive
                raise
            raise Failure(Cause.TARBALL, _why_unreadable(head, error)) from None


def is_tar(path: Path) -> bool:
    """Whether the file begins as a tar archive does, compressed or not."""
    with path.open("rb") as file, suppress(Exception):  # each decompressor has errors of its own
        block = _decompressed(file, file.peek()).read(tarfile.BLOCKSIZE)
        return bool(tarfile.TarInfo.frombuf(block, "utf-8", "surrogateescape"))
    return False


def _why_unreadable(head: bytes, error: Exception) -> str:
    if not head:
        return "the tarball is empty; check the job that uploads it"
    if _HTML.match(head):
        return "the tarball is an HTML page, probably a login page; check the credentials"
    if head.startswith(b"version https://git-lfs"):
        return "the tarball is a Git LFS pointer; fetch the file itself, as `git lfs pull` does"
    return (
        f"the tarball is damaged, cut short, or not a tar archive, zip or wheel ({error}); "
        "make it again"
    )


def _decompressed(file: IO[bytes], head: bytes) -> _Reader:
    """tarfile's own choice is a slower gzip, and an xz that takes zero padding for damage.

    gzip and zstd always report a stream that ends early. bz2 and lzma do not: where streams follow
    one another, they take a damaged one for the end of the file.
    """
    if head.startswith(b"\x1f\x8b"):
        return _Reader(gzip_ng.open(file), reveals_a_cut=True)  # type: ignore[no-untyped-call]
    if head.startswith(_ZSTD_MAGICS):
        return _Reader(zstd.open(file), reveals_a_cut=True)
    if re.match(rb"BZh\d1AY&SY", head):
        return _Reader(bz2.open(file))
    if head.startswith(b"\xfd7zXZ\0"):
        return _Reader(lzma.open(file, format=lzma.FORMAT_XZ))
    return _Reader(file)


class _Reader:
    """What tarfile reads from. It bounds the reading, and keeps the block that tarfile saw last."""

    def __init__(self, stream: IO[bytes] | BufferedIOBase, reveals_a_cut: bool = False) -> None:
        self.stream = stream
        self.reveals_a_cut = reveals_a_cut
        self.position = 0
        self.latest = b""
        self.allowance = _MAX_HEADER_BYTES  # tarfile holds a header in memory, whatever its size

    def read(self, size: int) -> bytes:
        tasks.checkpoint()
        self.allowance -= size
        if self.allowance < 0:
            raise ValueError("a header or a sparse file is implausibly large")
        self.latest = self.stream.read(size)
        self.position += len(self.latest)
        return self.latest

    def tell(self) -> int:
        return self.position

    def seek(self, position: int) -> None:
        if position < self.position:
            raise ValueError("two members overlap")
        if position > self.position:
            self.position = self.stream.seek(position)


def _unpack_tar(reader: _Reader, tree: _Tree) -> None:
    file = cast("IO[bytes]", reader)
    with tarfile.TarFile(fileobj=file, stream=True, copybufsize=MIB) as archive:
        # `tree` checks each member before it calls `extract`, so no filter is needed.
        extract = partial(archive.extract, path=tree.root, set_attrs=False, filter="fully_trusted")
        for member in archive:
            _require_plausible_sizes(member)
            member.name = _without_access_time(member.name, reader.latest)
            reader.allowance = member.size
            if member.type != _TAR_VOLUME_LABEL:
                tree.add(member, extract)
            reader.allowance = _MAX_HEADER_BYTES
    # tarfile takes a damaged or missing header for the end of the archive, and says nothing.
    if any(reader.latest):
        raise ValueError("a header is damaged")
    if not reader.latest and not reader.reveals_a_cut:
        raise EOFError("its closing block is missing")
    # A decompressor checks its checksum only at the end, which lies behind the archive's padding.
    reader.stream.read(_MAX_PADDING_BYTES)


def _require_plausible_sizes(member: tarfile.TarInfo) -> None:
    extents = cast("list[tuple[int, int]] | None", member.sparse) or [(0, member.size)]
    for start, size in extents:
        if not 0 <= start <= start + size <= member.size:
            raise ValueError("a size is negative, or a sparse file has data beyond its end")


def _without_access_time(name: str, header: bytes) -> str:
    """`tar --incremental` stores a time in the field that tarfile reads as a name's directory."""
    time = header[_TAR_PREFIX_FIELD].partition(b"\0")[0]
    if time.isdigit() and header[_TAR_MAGIC_FIELD] == tarfile.GNU_MAGIC:
        return name.removeprefix(f"{time.decode()}/")
    return name


def _unpack_zip(file: IO[bytes], tree: _Tree) -> None:
    """zipfile's own `extract` makes no links, and drops run bits and times."""

    def extract(entry: zipfile.ZipInfo, member: tarfile.TarInfo) -> None:
        with archive.open(entry) as source, open(tree.path(member.name), "xb") as target:
            while data := source.read(MIB):
                tasks.checkpoint()
                target.write(data)
            if target.tell() != member.size:
                raise EOFError("it ends inside a member")

    with zipfile.ZipFile(file) as archive:
        for entry in archive.infolist():
            tree.add(_as_tar_member(archive, entry), partial(extract, entry))


def _as_tar_member(archive: zipfile.ZipFile, entry: zipfile.ZipInfo) -> tarfile.TarInfo:
    member = tarfile.TarInfo(_zip_name(entry))
    member.size = entry.file_size
    mode = entry.external_attr >> 16  # 0 if the zip was made on a system without Unix modes
    member.mode = mode or (0o755 if member.name.endswith("/") else 0o644)
    member.type = _ZIP_TYPES.get(stat.S_IFMT(mode), tarfile.REGTYPE)
    with suppress(ValueError):  # some tools leave the date at zero
        member.mtime = calendar.timegm(entry.date_time)  # as UTC, since a zip names no time zone
    if member.issym():
        with archive.open(entry) as file:
            member.linkname = os.fsdecode(file.read(_MAX_TARGET_BYTES + 1))
    return member


def _zip_name(entry: zipfile.ZipInfo) -> str:
    if entry.create_system != _ZIP_MADE_ON_UNIX:
        return entry.filename.replace("\\", "/")
    if not entry.flag_bits & _ZIP_UTF8_FLAG:
        # Unix zip stores a name's raw bytes, which zipfile has wrongly decoded as a DOS code page.
        with suppress(UnicodeEncodeError):  # a newer zipfile has found the name in an extra field
            return os.fsdecode(entry.filename.encode("cp437"))
    return entry.filename


class _Tree:
    """The rules for the members of a tar archive and of a zip alike."""

    def __init__(self, root: str, max_size: int, max_members: int, is_exact: bool) -> None:
        self.root = root
        self.is_exact = is_exact
        self.max_size = max_size
        self.max_members = max_members
        self.size = 0
        self.count = 0
        # The directories made so far. The value is None if the archive has no member for one.
        self.directories: dict[str, tarfile.TarInfo | None] = {"": None}
        self.left_out: set[str] = set()

    def path(self, name: str) -> str:
        return f"{self.root}/{name}"

    def add(self, member: tarfile.TarInfo, extract: Callable[[tarfile.TarInfo], None]) -> None:
        """`extract` writes a regular file. A later member replaces an earlier one of its name."""
        tasks.checkpoint()
        self._count(member)
        if member.name.endswith("/") and not member.linkname:  # as zip and `tar --incremental` do
            member.type = tarfile.DIRTYPE
        member.name = _relative(member.name, member)
        # An ordinary user cannot make a device, and a container could not open it.
        is_of_finder = not self.is_exact and _FINDER_FILES.search(member.name)
        if member.ischr() or member.isblk() or is_of_finder:
            self.left_out.add(member.name)
            return
        self._make_parent(os.path.dirname(member.name), member)
        if member.isdir():
            if member.name not in self.directories:
                os.mkdir(self._clear_path(member))
            self.directories[member.name] = member
        elif member.islnk():
            self._add_hard_link(member)
        else:
            self._add_file(member, extract)

    def finish(self) -> None:
        """Directories get their times last, since each new entry changes them."""
        for name, member in reversed(self.directories.items()):
            if name and member:
                self._set_attributes(member)

    def _count(self, member: tarfile.TarInfo) -> None:
        self.size += member.size
        self.count += 1
        if self.size > self.max_size:
            raise _refusal(member, f"takes it past {self.max_size} bytes (see --max-unpacked-size)")
        if self.count > self.max_members:
            raise _refusal(member, f"takes it past {self.max_members} members (see --max-members)")

    def _make_parent(self, parent: str, member: tarfile.TarInfo) -> None:
        if parent in self.directories:
            return
        self._make_parent(os.path.dirname(parent), member)
        path = self.path(parent)
        if os.path.lexists(path):
            raise _refusal(member, f"lies behind {parent!r}, which is a link or a file")
        os.mkdir(path)
        os.chmod(path, 0o755)
        self.directories[parent] = None

    def _clear_path(self, member: tarfile.TarInfo) -> str:
        """Remove what has the member's name, so that nothing is written through a link."""
        path = self.path(member.name)
        if member.name in self.directories:
            if not member.name or os.listdir(path):
                raise _refusal(member, "would replace a directory that is not empty")
            os.rmdir(path)
            del self.directories[member.name]
        elif os.path.lexists(path):
            os.unlink(path)
        return path

    def _add_hard_link(self, member: tarfile.TarInfo) -> None:
        target = _relative(member.linkname, member)
        exists = os.path.dirname(target) in self.directories and os.path.lexists(self.path(target))
        if not exists and target in self.left_out:
            return
        if exists and target == member.name:  # how tar stores a file that it was given twice
            return
        if not exists or target in self.directories:
            raise _refusal(member, "is a hard link to something other than an earlier file")
        os.link(self.path(target), self._clear_path(member), follow_symlinks=False)

    def _add_file(
        self, member: tarfile.TarInfo, extract: Callable[[tarfile.TarInfo], None]
    ) -> None:
        path = self._clear_path(member)
        if member.issym():
            if not 0 < len(os.fsencode(member.linkname)) <= _MAX_TARGET_BYTES:
                raise _refusal(member, "is a link whose target is empty or too long")
            os.symlink(member.linkname, path)
        elif member.isfifo():
            os.mkfifo(path)
        else:
            extract(member)
            if not self.is_exact and _is_apple_double(path):
                os.unlink(path)
                self.left_out.add(member.name)
                return
        self._set_attributes(member)

    def _set_attributes(self, member: tarfile.TarInfo) -> None:
        """The mode is what tar gives an ordinary user, plus read and write for the owner."""
        path = self.path(member.name)
        if self.is_exact and not member.issym():
            os.chmod(path, member.mode & 0o7777)
        elif member.isdir():
            os.chmod(path, member.mode & 0o755 | 0o700)
        elif not member.issym():
            os.chmod(path, member.mode & 0o755 | 0o600)
        mtime = int(min(max(member.mtime, 0), _LATEST_TIME))
        os.utime(path, (mtime, mtime), follow_symlinks=False)


def _is_apple_double(path: str) -> bool:
    """macOS keeps the extended attributes of `app.whl` in `._app.whl`, which is no wheel."""
    if not os.path.basename(path).startswith("._"):
        return False
    with open(path, "rb") as file:
        return file.read(4) == b"\x00\x05\x16\x07"


def _relative(path: str, member: tarfile.TarInfo) -> str:
    """As in GNU tar, an absolute name starts at the top of the tree, and `..` is an error."""
    parts = [part for part in os.fsencode(path).split(b"/") if part not in (b"", b".")]
    name = b"/".join(parts)
    if b".." in parts:
        raise _refusal(member, "has `..` in its path, which could lead outside its directory")
    if len(parts) > MAX_DEPTH:
        raise _refusal(member, f"is nested more than {MAX_DEPTH} levels deep")
    if any(len(part) > _MAX_NAME_BYTES for part in parts):
        raise _refusal(member, f"has a name of more than {_MAX_NAME_BYTES} bytes")
    if len(name) > _MAX_PATH_BYTES:
        raise _refusal(member, f"has a path of more than {_MAX_PATH_BYTES} bytes")
    return os.fsdecode(name)


def _refusal(member: tarfile.TarInfo, why: str) -> Failure:
    name = member.name or "."
    if len(name) > 200:
        name = name[:200] + "..."
    message = f"the tarball is refused: its member {name!r} {why}; pack it without that"
    return Failure(Cause.TARBALL, message)
