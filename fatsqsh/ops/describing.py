"""Tells what went into an image, and how two images differ. A key may be given by a prefix."""

from __future__ import annotations

from pathlib import Path
from typing import NamedTuple

from fatsqsh.cache.catalog import full_key, latest_slot, manifest_of, stored_manifest
from fatsqsh.cache.layout import Cache
from fatsqsh.cache.logs import latest_log, text_of_log
from fatsqsh.guest.errors import Cause
from fatsqsh.model.manifest import Manifest
from fatsqsh.ops.compare import Difference, differences, input_differences
from fatsqsh.support.errors import Failure
from fatsqsh.support.records import JsonObject, from_json


class Description(NamedTuple):
    key: str
    image: Path
    size: int
    manifest: Manifest
    stored: JsonObject  # the manifest as it was written; empty if it is gone or cannot be read

    def as_json(self) -> JsonObject:
        return {**self.stored, "key": self.key, "image": str(self.image), "size": self.size}


class Log(NamedTuple):
    key: str
    path: Path
    text: str


class Comparison(NamedTuple):
    old: str
    new: str
    inputs: list[Difference]
    packages: list[Difference]


def describe(cache: Cache, prefix: str) -> Description:
    key = full_key(cache, prefix)
    name, image = latest_slot(cache, key)
    stored = stored_manifest(cache, name)
    return Description(key, image, image.stat().st_size, from_json(Manifest, stored), stored)


def read_log(cache: Cache, prefix: str) -> Log:
    """The log of the last build, also of one that failed."""
    key = full_key(cache, prefix, logs_too=True)
    path = latest_log(cache, key)
    if not path:
        raise Failure(
            Cause.MISSING,
            f"the log of {key} has been purged; `fatsqsh build --refresh` writes a new one",
        )
    return Log(key, path, text_of_log(path))


def compare_images(cache: Cache, old_prefix: str, new_prefix: str) -> Comparison:
    old_key = full_key(cache, old_prefix)
    new_key = full_key(cache, new_prefix)
    old = _whole_manifest(cache, old_key)
    new = _whole_manifest(cache, new_key)
    inputs = input_differences(old.inputs or {}, new.inputs or {})
    inputs += differences(_digests(old), _digests(new))
    packages = differences(old.packages or {}, new.packages or {})
    return Comparison(old_key, new_key, inputs, packages)


def _whole_manifest(cache: Cache, key: str) -> Manifest:
    name = latest_slot(cache, key).name
    manifest = manifest_of(cache, name)
    if manifest.inputs is None or manifest.packages is None:
        raise Failure(
            Cause.MISSING,
            f"{cache.manifest(name)} is gone or damaged; `fatsqsh build --refresh` writes it again",
        )
    return manifest


def _digests(manifest: Manifest) -> JsonObject:
    return {"base digest": manifest.validators.base, "tarball sha256": manifest.tarball_sha256}
