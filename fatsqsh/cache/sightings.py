"""What has been learnt of a tarball since an image was built from it.

If the record is lost, the tarball is read once more, or a silent server counts as unchanged.
"""

from __future__ import annotations

from contextlib import suppress
from typing import NamedTuple

from fatsqsh.cache.files import read_record, write_record
from fatsqsh.cache.layout import Cache, time_limited
from fatsqsh.model.key import digest
from fatsqsh.model.manifest import TarballValidators
from fatsqsh.support.records import to_json


class Sighting(NamedTuple):
    has_changed: bool = False
    validators: TarballValidators | None = None  # which the tarball had when it was last read


@time_limited
def recall(cache: Cache, key: str, built: TarballValidators) -> Sighting:
    with suppress(OSError):
        return read_record(Sighting, cache.checksum(_name(key, built)))
    return Sighting()


@time_limited
def note(cache: Cache, key: str, built: TarballValidators, sighting: Sighting) -> None:
    with suppress(OSError):
        write_record(cache, cache.checksum(_name(key, built)), sighting)


def _name(key: str, built: TarballValidators) -> str:
    """It lies among the checksums and is named like one, so that every release prunes it."""
    return digest(["sighting", key, to_json(built)])
