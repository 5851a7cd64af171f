"""Keeps images from being pruned, by pins and leases. A key may be given by a prefix."""

from __future__ import annotations

import os
import re
import shutil
import stat
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from fatsqsh.cache import marks
from fatsqsh.cache.catalog import full_key, keep_manifest
from fatsqsh.cache.claim import Claim, one_at_a_time
from fatsqsh.cache.directory import Cache
from fatsqsh.cache.entry import Entry, copy_of_local_base, file_id
from fatsqsh.cache.layout import cluster_label
from fatsqsh.cache.pins import Pin, add_pin, find_pin, is_pin_name, remove_pins
from fatsqsh.cache.publish import publish, staging
from fatsqsh.core import report
from fatsqsh.core.errors import Failure, UsageError
from fatsqsh.core.files import user_name
from fatsqsh.core.manifest import LowerImage, Stamp
from fatsqsh.core.units import show_size
from fatsqsh.portable.errors import Cause
from fatsqsh.slurm.control import cluster_name

_PARSABLE_JOB = r"(?P<id>[0-9]{1,18})(?:[_+][0-9]+)?(?:;(?P<cluster>.+))?"


class SlurmJob(NamedTuple):
    id: str
    cluster: str | None = None  # None for the local cluster


class GrantedLease(NamedTuple):
    key: str
    job: str
    cluster: str


def pin(cache: Cache, prefix: str, name: str = "", note: str = "") -> Pin:
    """Pin the build that the key has now. A name that is in use stays with its build."""
    key = full_key(cache, prefix)
    earlier = find_pin(cache, prefix) if is_pin_name(prefix) else None
    if earlier:
        entry = marks.find_build(cache, earlier.slot, earlier.build)
    else:
        entry = marks.find(cache, key, layered=True)
    if entry is None:
        raise Failure(Cause.MISSING, f"{prefix} has no whole image to pin; see `fatsqsh verify`")
    taken = name and find_pin(cache, name)
    if taken and taken.build != entry.id:
        problem = f"{name} names another build, of {taken.key}, for {taken.owner}"
        raise UsageError(f"{problem}; `fatsqsh unpin {name}` frees the name")
    slot = entry.stamp.name or key
    below = entry.stamp.below or ()
    if below and below[0].path:
        _copy_local_base(cache, below[0], entry.below[0])
    keep_manifest(cache, slot)
    lies_on = [lower.id for lower in below]
    record = Pin(
        key, slot, entry.id, lies_on, name, note, user_name(os.geteuid()), int(time.time())
    )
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

    cache.hides_from_others = not path.stat().st_mode & stat.S_IROTH
    one_at_a_time(cache, slot.name, lambda: marks.use(cache, slot), copy)
    cache.hides_from_others = False


def unpin(cache: Cache, prefix: str) -> tuple[str, set[str]]:
    """Returns the key, and the other users whose pins those were. The image may be gone."""
    key = full_key(cache, prefix, must_exist=False, logs_too=True)
    owners = set()
    with suppress(OSError):
        owners.add(user_name(cache.pin(key).stat().st_uid))  # earlier releases wrote no record
    removed = remove_pins(cache, key, prefix if is_pin_name(prefix) else "")
    owners = {record.owner for record in removed} or owners
    return key, owners - {user_name(os.geteuid())}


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
