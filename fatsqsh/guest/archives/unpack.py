"""Unpacks a tar or zip archive, or takes a lone wheel, whatever the file is called."""

from __future__ import annotations

import re
import shutil
import tarfile
import zipfile
from pathlib import Path
from typing import IO, Callable, Iterator

from fatsqsh.guest.archives import tars, zips
from fatsqsh.guest.archives.member import Member
from fatsqsh.guest.archives.writer import TreeWriter
from fatsqsh.guest.errors import Cause, InstallError

_HTML = re.compile(rb"(\xef\xbb\xbf)?\s*<(!doctype|html|head|body|\?xml|!--)", re.IGNORECASE)
_DIST_INFO = r"([\w.+!-]+)\.dist-info/"
_LARGEST_METADATA = 16 << 20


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
    is_zip = head.startswith(zips.MAGICS) and not tars.is_header(head)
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
            yield from zips.members(opened)
    else:
        with reader() as file:
            yield from tars.members(file)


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
    """pip reads a wheel's name, and a URL need not end in it."""
    release, text = wheel_file(wheel, "WHEEL")
    tags = re.findall(r"^Tag: *([\w.]+)-([\w.]+)-([\w.]+)", text, re.MULTILINE)
    if not tags:
        tags = [("py3", "none", "any")]
    project, _, version = release.rpartition("-")
    fields = [project.replace("-", "_"), version]
    for column in range(3):  # Python, ABI and platform
        fields.append(".".join(sorted({tag[column] for tag in tags})))
    return "-".join(fields) + ".whl"
