"""Keeps images from being pruned, by pins and leases. A key may be given by a prefix."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import NamedTuple

from fatsqsh.cache import marks
from fatsqsh.cache.catalog import full_key
from fatsqsh.cache.layout import Cache, cluster_label
from fatsqsh.slurm.control import cluster_name
from fatsqsh.support.errors import UsageError

_PARSABLE_JOB = r"(?P<id>[0-9]{1,18})(?:[_+][0-9]+)?(?:;(?P<cluster>.+))?"


class SlurmJob(NamedTuple):
    id: str
    cluster: str | None = None  # None for this one


class GrantedLease(NamedTuple):
    key: str
    job: str
    cluster: str


def set_pins(cache: Cache, prefixes: Sequence[str], pinned: bool) -> list[str]:
    """Returns the whole keys. A pin can be taken off an image that is gone."""
    keys = [full_key(cache, prefix, must_exist=pinned) for prefix in prefixes]
    for key in keys:
        marks.set_pin(cache, key, pinned)
    return keys


def parse_job(text: str | None, cluster: str | None = None) -> SlurmJob:
    """A job as `sbatch --parsable` prints it. `cluster` overrides the one that it names."""
    match = re.fullmatch(_PARSABLE_JOB, (text or "").strip())
    if not match:
        raise UsageError("--job needs a Slurm job's id, such as 1234")
    return SlurmJob(match["id"], cluster or match["cluster"])


def lease(cache: Cache, prefix: str, job: SlurmJob) -> GrantedLease:
    """Keep an image, which need not be built yet, while `job` is pending or running."""
    key = full_key(cache, prefix, must_exist=False)
    cluster = cluster_label(job.cluster or cluster_name())
    marks.lease(cache, key, cluster, job.id)
    # These stop a prune that has already read the leases.
    marks.mark(cache, key)
    marks.use(cache, cache.stack(key))
    return GrantedLease(key, job.id, cluster)
