"""A checkout as a tar archive. Each file is checked against the key as it goes in."""

from __future__ import annotations

import os
import tarfile
from collections.abc import Iterator

from fatsqsh.guest.errors import Cause
from fatsqsh.model.checkout import EXECUTABLE, LINK, Checkout
from fatsqsh.sources.scan import blob_hash, kind_of, pieces_of
from fatsqsh.support.errors import Failure

_YEAR_2000 = 946_684_800
_BATCH = 8 << 20


def archive_of(checkout: Checkout) -> Iterator[bytes]:
    """In batches of a few megabytes. Raises a failure if the checkout has changed."""
    if checkout.files is None:
        advice = "the cache must be on a shared file system"
        raise Failure(Cause.MISSING, f"the snapshot of {checkout} is not here; {advice}")
    batch = bytearray()
    for name, entry in sorted(checkout.files.items()):
        try:
            for piece in _member(checkout, name, entry):
                batch += piece
                if len(batch) >= _BATCH:
                    yield bytes(batch)
                    batch.clear()
        except (FileNotFoundError, NotADirectoryError):
            raise _changed(checkout, name) from None
    yield bytes(batch) + bytes(2 * tarfile.BLOCKSIZE)


def time_of(checkout: Checkout) -> int:
    """The time of every file, which like all else in an image follows from the key.

    It differs between checkouts, or Python would trust an earlier one's bytecode in the base.
    """
    return _YEAR_2000 + int(checkout.content[:7], 16)


def _member(checkout: Checkout, name: str, entry: str) -> Iterator[bytes]:
    path = f"{checkout.path}/{name}"
    kind, _, expected = entry.partition(" ")
    status = os.lstat(path)
    if kind_of(status) != kind:
        raise _changed(checkout, name)
    size = checkout.sizes.get(name, status.st_size)
    blob = blob_hash(size)
    header = tarfile.TarInfo(name)
    header.mtime = time_of(checkout)
    if kind == EXECUTABLE:
        header.mode = 0o755
    if kind == LINK:
        header.type = tarfile.SYMTYPE
        header.linkname = os.readlink(path)
        blob.update(os.fsencode(header.linkname))
        yield header.tobuf(tarfile.GNU_FORMAT)
    else:
        header.size = size
        yield header.tobuf(tarfile.GNU_FORMAT)
        for piece in pieces_of(path, kind, size):
            blob.update(piece)
            yield piece
        yield bytes(-size % tarfile.BLOCKSIZE)
    if blob.hexdigest() != expected:
        raise _changed(checkout, name)


def _changed(checkout: Checkout, name: str) -> Failure:
    return Failure(
        Cause.CHANGED,
        f"{name} in {checkout} changed during the call; try again "
        "(if nothing wrote to it, git's index is wrong about it: `touch` it)",
    )
