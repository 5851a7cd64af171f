"""The Slurm job that last set out to build a key, so that other callers can join it."""

from __future__ import annotations

import os
from pathlib import Path
from typing import NamedTuple

from fatsqsh.cache.files import read_record, write_record
from fatsqsh.cache.layout import Cache, time_limited


class BuilderJob(NamedTuple):
    id: str
    log: Path


class _JobFile(NamedTuple):
    job: str = ""
    log: str = ""  # only its name: nodes may mount the cache in different places


@time_limited
def remember(cache: Cache, key: str, cluster: str, job: BuilderJob) -> None:
    write_record(cache, cache.job(key, cluster), _JobFile(job.id, job.log.name))


@time_limited
def recall(cache: Cache, key: str, cluster: str) -> BuilderJob | None:
    """The last builder of `key` on `cluster`. It may have ended."""
    record = read_record(_JobFile, cache.job(key, cluster))
    if not record.job.isdecimal():
        return None
    return BuilderJob(record.job, cache.job_log(record.log))


@time_limited
def create_log(cache: Cache, key: str) -> Path:
    """An empty file for a job's output. One that Slurm made would not have the cache's modes."""
    log = cache.new_job_log(key)
    os.close(cache.open(log))
    return log


@time_limited
def read_log(cache: Cache, log: Path, position: int) -> list[bytes]:
    """The whole lines from the byte `position` on, with their ends."""
    try:
        with open(log, "rb") as file:  # NFS shows what is new only to a new open
            file.seek(position)
            return [line for line in file if line.endswith(b"\n")]
    except OSError:
        return []
