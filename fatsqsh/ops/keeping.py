"""Keeps images from being pruned, by pins and leases. A key may be given by a prefix."""

from __future__ import annotations

import os
import re
import shutil
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from fatsqsh.bake.exact import live_entry_refusal
from fatsqsh.cache import marks
from fatsqsh.cache.bases import Imports, imports_named
from fatsqsh.cache.catalog import full_key, keep_manifest
from fatsqsh.cache.claim import Claim, one_at_a_time
from fatsqsh.cache.directory import Cache
from fatsqsh.cache.entry import Entry, copy_of_local_base, file_id
from fatsqsh.cache.layout import cluster_label
from fatsqsh.cache.pins import Pin, add_pin, all_pins, find_pin, is_pin_name, remove_pins
from fatsqsh.cache.publish import publish, staging
from fatsqsh.core import report
from fatsqsh.core.causes import Cause
from fatsqsh.core.errors import Failure, UsageError
from fatsqsh.core.files import user_name
from fatsqsh.core.manifest import LowerImage, Stamp
from fatsqsh.core.units import show_size
from fatsqsh.ops.names import import_named
from fatsqsh.slurm.control import cluster_name

_PARSABLE_JOB = r"(?P<id>[0-9]{1,18})(?:[_+][0-9]+)?(?:;(?P<cluster>.+))?"


class SlurmJob(NamedTuple):
    id: str
    cluster: str | None = None  # None for the local cluster


class GrantedLease(NamedTuple):
    key: str
    job: str
    cluster: str


class Unpinned(NamedTuple):
    key: str
    other_owners: set[str]  # the users, apart from the caller, whose pins were taken off
    remaining: list[Pin]  # of the key


def entry_to_pin(cache: Cache, prefix: str, takes_live: bool) -> Entry:
    """The build that a key has now, the build of a pin's name, or an image's latest import."""
    if image := import_named(cache, prefix):
        if current := Imports(cache, image, os.uname().machine).best():
            return current.entry
        if others := imports_named(cache, image):
            return others[0].entry
        raise Failure(Cause.MISSING, f"{image} has no whole import to pin; see `fatsqsh verify`")
    key = full_key(cache, prefix)
    earlier = find_pin(cache, prefix) if is_pin_name(prefix) else None
    if earlier:
        entry = marks.find_build(cache, earlier.slot, earlier.build)
    else:
        entry = marks.find(cache, key, layered=True)
    if entry is None:
        raise Failure(Cause.MISSING, f"{prefix} has no whole image to pin; see `fatsqsh verify`")
    if entry.stamp.start and entry.stamp.start.is_live and not takes_live:
        raise live_entry_refusal(key, "To keep the packages alone, add --live")
    return entry


def pin(cache: Cache, prefix: str, entry: Entry, name: str = "", note: str = "") -> Pin:
    """`entry` is what `entry_to_pin` gave. A name that is in use stays with its build."""
    owner = user_name(os.geteuid())
    if image := import_named(cache, prefix):
        if name:
            raise UsageError(f"--name is for a key; {image} has a name already")
        slot = cache.base(entry.path.stem).name
        record = Pin(slot, slot, entry.id, (), "", note, owner, int(time.time()), str(image))
        add_pin(cache, record)
        return record
    key = full_key(cache, prefix)
    _record_bare_pin(cache, key)
    return _pin_build(cache, key, entry, owner, name, note)


def _record_bare_pin(cache: Cache, key: str) -> None:
    """Give a record to a pin that has none, or the next `unpin` of the key would take it along."""
    owner = _owner_of_bare_pin(cache, key)
    if owner and (entry := marks.find(cache, key, layered=True)):
        _pin_build(cache, key, entry, owner)


def _owner_of_bare_pin(cache: Cache, key: str) -> str | None:
    with suppress(FileNotFoundError):
        if not find_pin(cache, key):
            return user_name(cache.pin(key).stat().st_uid)
    return None


def _pin_build(
    cache: Cache, key: str, entry: Entry, owner: str, name: str = "", note: str = ""
) -> Pin:
    slot = entry.stamp.name or key
    below = entry.stamp.below or ()
    if below and below[0].path:
        _copy_local_base(cache, below[0], entry.below[0])
    keep_manifest(cache, slot)
    lies_on = [lower.id for lower in below]
    record = Pin(key, slot, entry.id, lies_on, name, note, owner, int(time.time()))
    add_pin(cache, record)
    return record


def _copy_local_base(cache: Cache, lower: LowerImage, path: Path) -> None:
    """A hard link would not do: it changes the base's key, and a write to either changes both."""
    slot = copy_of_local_base(cache, lower)

    def copy(claim: Claim) -> Entry:
        size = show_size(path.stat().st_size)
        report.note(f"copying {path} ({size}) into the cache, so that the pin outlasts that file")
        with report.step("copy base"), staging(claim) as staged:
            shutil.copyfile(path, staged.path)
            if file_id(path.stat()) != lower.id:
                raise Failure(Cause.CHANGED, f"{path} changed while it was copied")
            staged.seal(slot, Stamp())
            return publish(staged, slot)

    cache = cache.made_from(path)
    one_at_a_time(cache, slot.name, lambda: marks.use(cache, slot), copy)


def unpin(cache: Cache, prefix: str) -> Unpinned:
    """Take off the caller's pins of a key or a name, or else the other users'.

    The image may be gone.
    """
    caller = user_name(os.geteuid())
    if image := import_named(cache, prefix):
        return _unpin_import(cache, str(image), caller)
    key = full_key(cache, prefix, must_exist=False, logs_too=True)
    of_key = [pin for pin in all_pins(cache) if pin.key == key]
    named = [pin for pin in of_key if pin.label == prefix or not is_pin_name(prefix)]
    removed = _own_or_else_all(named, caller)
    owners = {pin.owner for pin in removed} or {_owner_of_bare_pin(cache, key) or caller}
    remove_pins(cache, key, removed)
    return Unpinned(key, owners - {caller}, [pin for pin in of_key if pin not in removed])


def _unpin_import(cache: Cache, image: str, caller: str) -> Unpinned:
    pins = [pin for pin in all_pins(cache) if pin.image == image]
    removed = _own_or_else_all(pins, caller)
    for slot in {pin.key for pin in removed}:
        remove_pins(cache, slot, removed)
    owners = {pin.owner for pin in removed} - {caller}
    return Unpinned(image, owners, [pin for pin in pins if pin not in removed])


def _own_or_else_all(pins: list[Pin], caller: str) -> list[Pin]:
    return [pin for pin in pins if pin.owner == caller] or pins


def parse_job(text: str | None, cluster: str | None = None) -> SlurmJob:
    """Parse ID[;CLUSTER], as `sbatch --parsable` prints it. `cluster` overrides CLUSTER."""
    match = re.fullmatch(_PARSABLE_JOB, (text or "").strip())
    if not match:
        raise UsageError("--job needs a Slurm job's id, such as 1234")
    return SlurmJob(match["id"], cluster or match["cluster"])


def lease(cache: Cache, prefix: str, job: SlurmJob) -> GrantedLease:
    """Keep an image, which need not be built yet, while `job` is pending or running."""
    key = full_key(cache, prefix, must_exist=False)
    cluster = cluster_label(job.cluster or cluster_name())
    marks.lease(cache, key, cluster, job.id)
    # Mark the image as used too, since a running prune may already have read the leases.
    marks.mark(cache, key)
    marks.use(cache, cache.stack(key))
    return GrantedLease(key, job.id, cluster)
