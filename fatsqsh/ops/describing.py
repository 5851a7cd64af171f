"""Tells what went into an image, and how two images differ. A key may be given by a prefix."""

from __future__ import annotations

import json
import time
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from fatsqsh.cache.catalog import (
    full_key,
    kept_manifests,
    latest_log,
    latest_slot,
    manifest_of,
    stored_manifest,
    text_of_log,
    why_failed,
)
from fatsqsh.cache.directory import Cache, read_json
from fatsqsh.cache.marks import find_build
from fatsqsh.cache.pins import find_pin, is_pin_name
from fatsqsh.core.build_records import Revision
from fatsqsh.core.causes import Cause
from fatsqsh.core.errors import Failure
from fatsqsh.core.manifest import Manifest
from fatsqsh.core.recipe import DEFAULTS
from fatsqsh.core.records import Json, JsonObject, from_json

INSTRUCTIONS = "dockerfile instructions"  # among the inputs that `flatten` gives
# The fields that name a base or tarball. The other fields describe its state.
_NAMING_FIELDS = ("path", "image", "url", "id")


class Description(NamedTuple):
    key: str
    image: Path
    size: int
    manifest: Manifest
    stored: JsonObject  # the manifest as it was written; empty if it is gone or cannot be read
    is_gone: bool = False  # only its manifest is left
    revision: Revision | None = None  # of the code that it holds, or that a job had

    def as_json(self) -> JsonObject:
        code = revision_fields(self.revision)
        stored = {name: value for name, value in self.stored.items() if name != "revision"}
        return {**stored, "key": self.key, "image": str(self.image), "size": self.size, **code}


def revision_fields(revision: Revision | None) -> JsonObject:
    """What `show` and `list` say of a checkout's code, in JSON."""
    revision = revision or Revision()
    return {"commit": revision.commit or None, "dirty": revision.dirty}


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
    """Raises a failure for a key of which only a failed build is known, with that build's log."""
    key = full_key(cache, prefix, logs_too=True)
    name, image = latest_slot(cache, key)
    stored = stored_manifest(cache, name)
    if pin := is_pin_name(prefix) and find_pin(cache, prefix):
        stored = read_json(cache.kept_manifest(key, pin.build))
        entry = find_build(cache, pin.slot, pin.build)
        image = entry.path if entry else cache.kept_manifest(key, pin.build).with_suffix(".sqsh")
    elif not image.exists() and (kept := kept_manifests(cache, key)):
        stored = read_json(kept[0])
    manifest = from_json(Manifest, stored) or Manifest()
    if stored or image.exists():
        size = image.stat().st_size if image.exists() else manifest.size or 0
        revision = manifest.revision_of_its_code
        return Description(key, image, size, manifest, stored, not image.exists(), revision)
    log = latest_log(cache, key)
    failure = Failure(Cause.MISSING, f"{key} has no image; see `fatsqsh list`")
    if log and (reason := why_failed(log)):
        advice = f"`fatsqsh show {key} --log` prints its log"
        failure = Failure(Cause.MISSING, f"the build of {key} failed: {reason}; {advice}")
        failure.log = str(log)
    raise failure


def exact_requirements(description: Description) -> list[str]:
    """A requirements file with which the same base and source give the same packages again."""
    manifest = description.manifest
    if manifest.packages is None:
        raise Failure(Cause.MISSING, f"the manifest of {description.key} is gone or damaged")
    inputs = flatten(manifest.inputs or {})
    facts = {name: inputs.get(name) for name in ("base", "tarball", "source")}
    facts |= _digests(manifest)
    comments = [f"# {name}: {json.dumps(value)}" for name, value in facts.items() if value]
    lines = manifest.requirements
    if lines is None:  # earlier releases did not record which packages were the base's
        lines = [f"{name}=={version}" for name, version in manifest.packages.items()]
    return [f"# fatsqsh key {description.key}", *comments, *lines]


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
    old = _complete_manifest(cache, old_key)
    new = _complete_manifest(cache, new_key)
    inputs = input_differences(old.inputs or {}, new.inputs or {})
    inputs += differences(_digests(old), _digests(new))
    packages = differences(old.packages or {}, new.packages or {})
    return Comparison(old_key, new_key, inputs, packages)


def _complete_manifest(cache: Cache, key: str) -> Manifest:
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


class Difference(NamedTuple):
    name: str
    old: Json
    new: Json

    @property
    def size(self) -> int:
        """For two lists, the number of items that only one of them has."""
        _, old, new = self
        if not isinstance(old, list) or not isinstance(new, list):
            return 1
        return max(1, sum(item not in old or item not in new for item in (*old, *new)))

    def shown(self) -> tuple[str, str, str]:
        """The table row. Lists show only their differing items, unless just the order differs."""
        name, old, new = self
        if not isinstance(old, list) or not isinstance(new, list):
            return name, show(old), show(new)
        if sorted(map(str, old)) == sorted(map(str, new)):
            return name, show(old), show(new)
        removed = [line for line in old if line not in new]
        added = [line for line in new if line not in old]
        return name, show(removed), show(added)


def flatten(inputs: Mapping[str, Json]) -> JsonObject:
    """A manifest's inputs, one value for each name."""
    flat: JsonObject = {}
    for name, value in inputs.items():
        if not isinstance(value, dict):
            flat[name] = value
        elif name == "install":
            flat |= _recipe_fields(value)
        else:
            flat |= _source_fields(name, value)
    if not flat.get("profiles"):
        flat.pop("profiles", None)
    return flat


def input_differences(old: Mapping[str, Json], new: Mapping[str, Json]) -> list[Difference]:
    defaults: JsonObject = {"profiles": [], **_recipe_fields(DEFAULTS)}
    found = differences(defaults | flatten(old), defaults | flatten(new))
    # The size and times of a file matter only where it is the same file.
    replaced = tuple(f"{name} " for name, _, _ in found if name in ("base", "tarball"))
    found = [difference for difference in found if not difference.name.startswith(replaced)]
    paths = {"source", "dockerfile"}.intersection(old, new)  # these do not count
    return [difference for difference in found if difference.name not in paths]


def differences(old: Mapping[str, Json], new: Mapping[str, Json]) -> list[Difference]:
    return [
        Difference(name, old.get(name), new.get(name))
        for name in sorted({*old, *new})
        if old.get(name) != new.get(name)
    ]


def show(value: Json) -> str:
    """A value as a table's cell."""
    if isinstance(value, list):
        return ", ".join(map(show, value)) or "-"
    if value is None or value == "":
        return "-"
    if isinstance(value, str):
        return value
    return json.dumps(value)


def _recipe_fields(install: Mapping[str, Json]) -> JsonObject:
    fields = {f"recipe {field}": value for field, value in install.items() if field != "steps"}
    steps = install.get("steps")
    if isinstance(steps, list):
        for number, step in enumerate(steps, 1):
            fields |= _step_fields(step, number)
    return fields


def _step_fields(step: Json, number: int) -> JsonObject:
    if not isinstance(step, dict):
        return {}
    fields = dict(step)
    name = fields.pop("name", f"step {number}")
    if name == "packages":  # the step that --package and --requirements add
        return fields
    return {f"recipe {name} {field}": value for field, value in fields.items()}


def _source_fields(name: str, identity: Mapping[str, Json]) -> JsonObject:
    fields: JsonObject = {}
    for field, value in identity.items():
        if field in _NAMING_FIELDS:
            fields[name] = value
        elif field.endswith("time") and isinstance(value, int):
            fields[f"{name} {field}"] = _show_nanoseconds(value)
        else:
            fields[f"{name} {field}"] = value
    return fields


def _show_nanoseconds(nanoseconds: int) -> str:
    nanoseconds %= 10**19  # a damaged manifest may hold a number that `gmtime` would refuse
    seconds, fraction = divmod(nanoseconds, 10**9)
    return f"{time.strftime('%Y-%m-%dT%H:%M:%S', time.gmtime(seconds))}.{fraction:09}Z"
