"""Checks a tarball, a single wheel or a snapshot, and unpacks it into a directory.

A symbolic link may point anywhere, because none is followed: the writer enters only directories
that it created. Modes are those that tar gives an ordinary user, plus read and write for the owner.
"""

from __future__ import annotations

import hashlib
import itertools
import os
import re
import shutil
import tarfile
import time
import zipfile
from pathlib import Path
from typing import IO, Callable, Iterable, Iterator

from fatsqsh.portable.archives import (
    ZIP_MAGICS,
    Member,
    MemberKind,
    Piece,
    is_tar_header,
    tar_members,
    zip_members,
)
from fatsqsh.portable.constants import OUTDATED_FILES
from fatsqsh.portable.errors import Cause, InstallError

_HTML = re.compile(rb"(\xef\xbb\xbf)?\s*<(!doctype|html|head|body|\?xml|!--)", re.IGNORECASE)
_DIST_INFO = r"([\w.+!-]+)\.dist-info/"
_LARGEST_METADATA = 16 << 20

# Much of Python's library recurses once or twice for each level, and gives up at 1,000 calls.
MAX_DEPTH = 256
# Linux allows a path 4,095 bytes, and the tree has to fit under the work directory and source-dir.
MAX_PATH_BYTES = 3072
_MAX_NAME_BYTES = 255
_MAX_TARGET_BYTES = 4095
_LATEST_TIME = 0xFFFFFFFF  # the latest time that squashfs can store

_FINDER_FILES = re.compile(r"(^|/)(\.DS_Store$|__MACOSX(/|$))")
_APPLE_DOUBLE_MAGIC = b"\x00\x05\x16\x07"

_CHECKSUM_LABEL = b"fatsqsh snapshot sha256 "
_ENDING_SIZE = 1536


def unpack(
    archive: Path,
    tree: Path,
    max_size: int,
    max_members: int,
    tick: Callable[[], None] = lambda: None,
    reader: Callable[[], IO[bytes]] | None = None,
) -> None:
    """Fill the new directory `tree`. `tick` is called often, and may raise to stop the work.

    `reader` opens a tar archive that is still being written.
    """
    reader = reader or (lambda: archive.open("rb"))
    tree.mkdir()
    with reader() as file:
        head = file.read(tarfile.BLOCKSIZE)
    is_zip = head.startswith(ZIP_MAGICS) and not is_tar_header(head)
    try:
        if is_zip and _is_wheel(archive):
            shutil.copyfile(archive, tree / _wheel_file_name(archive))
            return
        writer = TreeWriter(tree, tick)
        for member in _limited(_members(archive, is_zip, reader), max_size, max_members):
            tick()
            writer.add(member)
        writer.finish()
    except InstallError:
        raise
    except Exception as error:  # each decompressor has errors of its own
        if isinstance(error, OSError) and error.errno:
            raise
        raise InstallError(Cause.TARBALL, _why_unreadable(head, error)) from None


def _members(archive: Path, is_zip: bool, reader: Callable[[], IO[bytes]]) -> Iterator[Member]:
    if is_zip:
        with zipfile.ZipFile(archive) as opened:
            yield from zip_members(opened)
    else:
        with reader() as file:
            yield from tar_members(file)


def _limited(members: Iterator[Member], max_size: int, max_members: int) -> Iterator[Member]:
    size = 0
    for count, member in enumerate(members, 1):
        size += member.size
        if size > max_size:
            raise member.refusal(f"takes it past {max_size} bytes (see --max-unpacked-size)")
        if count > max_members:
            raise member.refusal(f"takes it past {max_members} members (see --max-members)")
        yield member


def _why_unreadable(head: bytes, error: Exception) -> str:
    if not head:
        return "the tarball is empty; check the job that uploads it"
    if _HTML.match(head):
        return "the tarball is an HTML page, probably a login page; check the credentials"
    return (
        f"the tarball is damaged, cut short, or not a tar archive, zip or wheel ({error}); "
        "make it again"
    )


def _is_wheel(path: Path) -> bool:
    """A wheel has one .dist-info at its top. A zip of installed packages has several."""
    with zipfile.ZipFile(path) as archive:
        found = [name for name in archive.namelist() if re.fullmatch(_DIST_INFO + "WHEEL", name)]
    return len(found) == 1


def wheel_file(wheel: Path, name: str) -> tuple[str, str]:
    """A wheel's `<name>-<version>`, and the text of one file in its .dist-info."""
    with zipfile.ZipFile(wheel) as archive:
        for member in archive.namelist():
            match = re.fullmatch(_DIST_INFO + name, member)
            if match:
                with archive.open(member) as file:
                    return match[1], file.read(_LARGEST_METADATA).decode("utf-8", "replace")
    message = f"{wheel.name} is a zip file but not a wheel: it has no .dist-info/{name}"
    raise InstallError(Cause.TARBALL, message)


def _wheel_file_name(wheel: Path) -> str:
    """Rebuild the wheel's file name from its metadata. pip needs it, and a URL may not have it."""
    release, text = wheel_file(wheel, "WHEEL")
    tags = re.findall(r"^Tag: *([\w.]+)-([\w.]+)-([\w.]+)", text, re.MULTILINE)
    if not tags:
        tags = [("py3", "none", "any")]
    project, _, version = release.rpartition("-")
    fields = [project.replace("-", "_"), version]
    for column in range(3):  # Python, ABI and platform
        fields.append(".".join(sorted({tag[column] for tag in tags})))
    return "-".join(fields) + ".whl"


class TreeWriter:
    def __init__(self, root: Path, tick: Callable[[], None]) -> None:
        self.root = str(root)
        self.tick = tick
        # The directories created so far. The value is None if the archive has no member for one.
        self.directories: dict[str, Member | None] = {"": None}
        self.left_out: set[str] = set()

    def add(self, member: Member) -> None:
        """A later member replaces an earlier one of the same name."""
        name = _relative(member.name, member)
        # An ordinary user cannot make a device, and a container could not open it.
        if member.kind is MemberKind.DEVICE or _FINDER_FILES.search(name):
            self.left_out.add(name)
            return
        self._make_parents(name, member)
        if member.kind is MemberKind.DIRECTORY:
            self._add_directory(name, member)
        elif member.kind is MemberKind.HARD_LINK:
            self._add_hard_link(name, member)
        elif member.kind is MemberKind.SYMLINK:
            self._add_symlink(name, member)
        elif member.kind is MemberKind.FIFO:
            os.mkfifo(self._clear_path(name, member))
            self._set_attributes(name, member)
        else:
            self._add_file(name, member)

    def finish(self) -> None:
        """Directories get their times last, since each new entry changes them."""
        for name, member in self.directories.items():
            if name and member:
                self._set_attributes(name, member)

    def _path(self, name: str) -> str:
        return os.path.join(self.root, name)

    def _make_parents(self, name: str, member: Member) -> None:
        missing = []
        parent = os.path.dirname(name)
        while parent not in self.directories:
            missing.append(parent)
            parent = os.path.dirname(parent)
        for parent in reversed(missing):
            path = self._path(parent)
            if os.path.lexists(path):
                raise member.refusal(f"lies behind {parent!r}, which is a link or a file")
            os.mkdir(path)
            os.chmod(path, 0o755)
            self.directories[parent] = None

    def _clear_path(self, name: str, member: Member) -> str:
        """Remove any existing entry called `name`, and return the path."""
        path = self._path(name)
        if name in self.directories:
            if not name or os.listdir(path):
                raise member.refusal("would replace a directory that is not empty")
            os.rmdir(path)
            del self.directories[name]
        elif os.path.lexists(path):
            os.unlink(path)
        return path

    def _add_directory(self, name: str, member: Member) -> None:
        if name not in self.directories:
            os.mkdir(self._clear_path(name, member))
        self.directories[name] = member

    def _add_symlink(self, name: str, member: Member) -> None:
        if not 0 < len(os.fsencode(member.target)) <= _MAX_TARGET_BYTES:
            raise member.refusal("is a link whose target is empty or too long")
        os.symlink(member.target, self._clear_path(name, member))
        self._set_attributes(name, member)

    def _add_hard_link(self, name: str, member: Member) -> None:
        target = _relative(member.target, member)
        source = self._path(target)
        exists = os.path.dirname(target) in self.directories and os.path.lexists(source)
        if not exists and target in self.left_out:
            return
        if target == name and exists:  # how tar stores a file that it was given twice
            return
        if not exists or target in self.directories:
            raise member.refusal("is a hard link to something other than an earlier file")
        os.link(source, self._clear_path(name, member), follow_symlinks=False)

    def _add_file(self, name: str, member: Member) -> None:
        pieces = iter(member.pieces)
        first = next(pieces, Piece(0, b""))
        # macOS keeps the extended attributes of `app.whl` in `._app.whl`, which is no wheel.
        if os.path.basename(name).startswith("._") and first.data.startswith(_APPLE_DOUBLE_MAGIC):
            self.left_out.add(name)
            return
        self._write(self._clear_path(name, member), itertools.chain([first], pieces), member.size)
        self._set_attributes(name, member)

    def _write(self, path: str, pieces: Iterable[Piece], size: int) -> None:
        with open(path, "xb") as file:
            for piece in pieces:
                self.tick()
                file.seek(piece.offset)
                file.write(piece.data)
            if file.tell() != size:  # the file ends in a hole
                file.truncate(size)

    def _set_attributes(self, name: str, member: Member) -> None:
        path = self._path(name)
        if member.kind is MemberKind.DIRECTORY:
            os.chmod(path, member.mode & 0o755 | 0o700)
        elif member.kind is not MemberKind.SYMLINK:
            os.chmod(path, member.mode & 0o755 | 0o600)
        mtime = int(min(max(member.mtime, 0), _LATEST_TIME))
        os.utime(path, (mtime, mtime), follow_symlinks=False)


def _relative(path: str, member: Member) -> str:
    """As in GNU tar, an absolute name starts at the top of the tree, and `..` is an error."""
    parts = [part for part in path.split("/") if part not in ("", ".")]
    if ".." in parts:
        raise member.refusal("has `..` in its path, which could lead outside its directory")
    if len(parts) > MAX_DEPTH:
        raise member.refusal(f"is nested more than {MAX_DEPTH} levels deep")
    if any(len(os.fsencode(part)) > _MAX_NAME_BYTES for part in parts):
        raise member.refusal(f"has a name of more than {_MAX_NAME_BYTES} bytes")
    name = "/".join(parts)
    if len(os.fsencode(name)) > MAX_PATH_BYTES:
        raise member.refusal(f"has a path of more than {MAX_PATH_BYTES} bytes")
    return name


def require_sha256(found: str, expected: str | None) -> None:
    if expected and found != expected:
        raise InstallError(
            Cause.CHECKSUM,
            f"the tarball's sha256 is {found}, not {expected}; check the URL and --sha256",
        )


def snapshot_ending(sha256: str) -> bytes:
    """The bytes after a snapshot's archive: its checksum, then zeros that look like a tar's end."""
    return (_CHECKSUM_LABEL + sha256.encode()).ljust(_ENDING_SIZE, b"\0")


def require_whole_snapshot(path: Path) -> None:
    """Check the checksum, since plain tar has none. Snapshots of earlier releases lack it too."""
    digest = hashlib.sha256()
    with open(path, "rb") as file:
        left = max(0, path.stat().st_size - _ENDING_SIZE)
        while data := file.read(min(left, 1 << 20)):
            digest.update(data)
            left -= len(data)
        ending = file.read()
    if ending.startswith(_CHECKSUM_LABEL) and ending != snapshot_ending(digest.hexdigest()):
        raise InstallError(Cause.CHECKSUM, f"the checkout's snapshot {path} is damaged")


def unpack_snapshot(
    snapshot: Path, whole: Path, tree: Path, unpack_into: Callable[[Path, Path], None]
) -> None:
    """Fill the new directory `tree`. `whole` is read only if the snapshot is a difference."""
    unpack_into(snapshot, tree)
    if (tree / OUTDATED_FILES).is_file():
        _add_unchanged_files(whole, tree, unpack_into)
    date_checkout(tree)


def date_checkout(tree: Path) -> None:
    """Give every file the present time, as a fresh clone has.

    make and ninja may keep their products on a mount, and rebuild only for a source that is newer.
    All files get one time, so that no file of the checkout looks out of date beside another.
    """
    now = int(time.time())  # an image keeps only whole seconds
    for directory, subdirectories, files in os.walk(tree):
        for name in (*subdirectories, *files):
            os.utime(f"{directory}/{name}", (now, now), follow_symlinks=False)


def _add_unchanged_files(
    whole: Path, tree: Path, unpack_into: Callable[[Path, Path], None]
) -> None:
    outdated = set(os.fsdecode((tree / OUTDATED_FILES).read_bytes()).split("\0"))
    (tree / OUTDATED_FILES).unlink()
    if not whole.is_file():
        advice = "in a job, add it to --container-mounts"
        raise InstallError(Cause.DOWNLOAD, f"the snapshot needs {whole} too; {advice}")
    earlier = tree.with_name("earlier-snapshot")
    unpack_into(whole, earlier)
    shutil.rmtree(earlier / ".git", ignore_errors=True)  # each snapshot has a history of its own
    directories = [""]  # it grows as the loop goes
    for directory in directories:
        for entry in list(os.scandir(earlier / directory)):
            name = directory + entry.name
            if entry.is_dir(follow_symlinks=False):
                directories.append(f"{name}/")
            elif name not in outdated:
                _make_directories(tree, directory)
                os.rename(entry.path, tree / name)
    shutil.rmtree(earlier)


def _make_directories(tree: Path, directory: str) -> None:
    """With mode 755, whatever the umask."""
    path = tree / directory
    if not path.is_dir():
        _make_directories(tree, os.path.dirname(directory.rstrip("/")))
        path.mkdir()
        path.chmod(0o755)
