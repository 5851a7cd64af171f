"""Show the images in the cache, the most recently used first, and the builds
in progress.

Example:
  fatsqsh list --cache-dir /scratch/fat
"""

import os
from argparse import Namespace

from fatsqsh.cli import tables
from fatsqsh.cli.asking import cache_from
from fatsqsh.ops.compare import show
from fatsqsh.ops.listing import ListedImage, list_cache
from fatsqsh.support.records import JsonObject
from fatsqsh.support.units import show_duration, show_size, show_time

OPTIONS = tables.OPTIONS


def run(arguments: Namespace) -> int:
    images, holders, now = list_cache(cache_from(arguments))
    if arguments.format == "json":
        builds = [
            {
                "key": name,
                "host": holder.host or None,
                "pid": holder.pid or None,
                "job": holder.job or None,
                "since": show_time(holder.since),
            }
            for name, holder in holders.items()
        ]
        tables.print_json({"images": [_as_json(image) for image in images], "builds": builds})
        return 0
    rows = [_row(image, now) for image in images]
    tables.print_table(
        ("KEY", "BASE", "TARBALL", "SIZE", "AGE", "USED", "KEPT"),
        rows,
        right=("SIZE", "AGE", "USED"),
    )
    print(
        f"{tables.counted(len(images), 'image')}, {show_size(sum(image.size for image in images))}."
    )
    if holders:
        print()
        running = [
            (
                name,
                show(holder.host),
                show(holder.job),
                show_duration(now - (holder.since or now)),
            )
            for name, holder in holders.items()
        ]
        tables.print_table(("BUILDING", "HOST", "JOB", "FOR"), running, right=("FOR",))
    return 0


def _as_json(image: ListedImage) -> JsonObject:
    return {
        "key": image.key,
        "image": str(image.image),
        "base": image.base,
        "tarball": image.tarball,
        "size": image.size,
        "built": show_time(image.built),
        "last_use": show_time(image.last_use),
        "pinned": image.pinned,
        "leases": [{"cluster": lease.cluster, "job": lease.job} for lease in image.leases],
    }


def _row(image: ListedImage, now: float) -> tuple[str, ...]:
    base = os.path.basename(show(image.base).partition("?")[0])
    tarball = os.path.basename(show(image.tarball).partition("?")[0])
    age = show_duration(now - (image.built or now))
    used = show_duration(now - image.last_use)
    kept = ""
    if image.pinned:
        kept = "pinned"
    elif image.leases:
        kept = "leased"
    return image.key, base, tarball, show_size(image.size), age, used, kept
