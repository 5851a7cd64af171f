"""Show the images in the cache, the most recently used first, and the builds
in progress.

Example:
  fatsqsh list --cache-dir /scratch/fat
"""

import os
from argparse import Namespace
from typing import Any

from fatsqsh.cache.catalog import manifest_of
from fatsqsh.cache.inventory import Inventory, Item
from fatsqsh.cache.layout import Cache
from fatsqsh.cache.policy import lease_holds
from fatsqsh.cli import tables
from fatsqsh.cli.asking import cache_from
from fatsqsh.ops.compare import flatten, show
from fatsqsh.slurm.control import active_jobs
from fatsqsh.support.units import show_duration, show_size, show_time

OPTIONS = tables.OPTIONS


def run(arguments: Namespace) -> int:
    cache = cache_from(arguments)
    inventory = Inventory(cache)
    items, now = sorted(inventory.images("image"), key=lambda item: -item.last_use), inventory.now
    images = [_image(cache, item, now) for item in items]
    if arguments.format == "json":
        builds = [
            {"key": name, **{field: holder.get(field) or None for field in ("host", "pid", "job")}}
            | {"since": show_time(holder.get("since", 0))}
            for name, holder in inventory.builds.items()
        ]
        tables.print_json({"images": images, "builds": builds})
        return 0
    rows = [_row(item, image, now) for item, image in zip(items, images, strict=True)]
    tables.print_table(
        ("KEY", "BASE", "TARBALL", "SIZE", "AGE", "USED", "KEPT"),
        rows,
        right=("SIZE", "AGE", "USED"),
    )
    print(f"{tables.counted(len(items), 'image')}, {show_size(sum(item.size for item in items))}.")
    if inventory.builds:
        print()
        running = [
            (
                name,
                show(holder.get("host")),
                show(holder.get("job")),
                show_duration(now - holder.get("since", now)),
            )
            for name, holder in inventory.builds.items()
        ]
        tables.print_table(("BUILDING", "HOST", "JOB", "FOR"), running, right=("FOR",))
    return 0


def _image(cache: Cache, item: Item, now: float) -> dict[str, Any]:
    inputs = flatten(manifest_of(cache, item.name).get("inputs", {}))
    leases = [lease for lease in item.leases if lease_holds(lease, now, active_jobs)]
    return {
        "key": item.name,
        "image": str(item.slot(cache).path),
        "base": inputs.get("base"),
        "tarball": inputs.get("tarball"),
        "size": item.size,
        "built": show_time(item.image_time or 0),
        "last_use": show_time(item.last_use),
        "pinned": item.pinned,
        "leases": [{"cluster": lease.cluster, "job": lease.job} for lease in leases],
    }


def _row(item: Item, image: dict[str, Any], now: float) -> tuple[str, ...]:
    base, tarball = (
        os.path.basename(show(image[name]).partition("?")[0]) for name in ("base", "tarball")
    )
    age, used = show_duration(now - (item.image_time or now)), show_duration(now - item.last_use)
    kept = "pinned" if item.pinned else "leased" if image["leases"] else ""
    return item.name, base, tarball, show_size(item.size), age, used, kept
