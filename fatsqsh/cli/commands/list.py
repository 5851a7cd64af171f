"""`fatsqsh list`"""

import os
from typing import Unpack

from fatsqsh.cache.claim import Holder
from fatsqsh.cli.opening import open_cache
from fatsqsh.cli.parameters import Format, TableFormat
from fatsqsh.cli.tables import Row, counted, print_json, print_table
from fatsqsh.model.options import CacheOptions
from fatsqsh.ops.compare import show
from fatsqsh.ops.listing import ListedImage, ListedSnapshot, ReplacedImage, list_cache
from fatsqsh.support.records import JsonObject
from fatsqsh.support.units import show_duration, show_size, show_time


def command(output: TableFormat = Format.TABLE, **options: Unpack[CacheOptions]) -> int:
    """Show the images, and the builds in progress.

    The most recently used image comes first.

    Example:
      fatsqsh list --cache-dir /scratch/fat
    """
    images, holders, now, replaced, snapshots = list_cache(open_cache(options))
    if output is Format.JSON:
        builds = [_build_fields(name, holder) for name, holder in holders.items()]
        print_json(
            {
                "images": [_image_fields(image) for image in images],
                "builds": builds,
                "replaced": [_replaced_fields(image) for image in replaced],
                "snapshots": [_snapshot_fields(snapshot) for snapshot in snapshots],
            }
        )
        return 0

    source = "TARBALL"
    if any(image.base and not image.tarball for image in images):
        source = "SOURCE"
    headings = ("KEY", "BASE", source, "SIZE", "AGE", "USED", "KEPT")
    rows = [_image_row(image, now) for image in images]
    print_table(headings, rows, right=("SIZE", "AGE", "USED"))
    total = sum(image.size for image in images)
    print(f"{counted(len(images), 'image')}, {show_size(total)}.")
    if replaced:
        print()
        rows = [_replaced_row(image, now) for image in replaced]
        print_table(("REPLACED", "SIZE", "SINCE", "KEPT"), rows, right=("SIZE", "SINCE"))
    if snapshots:
        print()
        rows = [_snapshot_row(snapshot, now) for snapshot in snapshots]
        print_table(("SNAPSHOT FOR", "SIZE", "USED", "KEPT"), rows, right=("SIZE", "USED"))
    if holders:
        print()
        rows = [_build_row(name, holder, now) for name, holder in holders.items()]
        print_table(("BUILDING", "HOST", "JOB", "FOR"), rows, right=("FOR",))
    return 0


def _image_fields(image: ListedImage) -> JsonObject:
    return {
        "key": image.key,
        "image": str(image.image),
        "base": image.base,
        "tarball": image.tarball,
        "source": image.source,
        "size": image.size,
        "built": show_time(image.built),
        "last_use": show_time(image.last_use),
        "pinned": image.pinned,
        "leases": [{"cluster": lease.cluster, "job": lease.job} for lease in image.leases],
    }


def _replaced_fields(image: ReplacedImage) -> JsonObject:
    return {
        "key": image.key,
        "name": image.name,
        "size": image.size,
        "replaced": show_time(image.replaced),
        "leases": [{"cluster": lease.cluster, "job": lease.job} for lease in image.leases],
    }


def _snapshot_fields(snapshot: ListedSnapshot) -> JsonObject:
    return {
        "key": snapshot.key,
        "path": str(snapshot.path),
        "size": snapshot.size,
        "last_use": show_time(snapshot.last_use),
        "leases": [{"cluster": lease.cluster, "job": lease.job} for lease in snapshot.leases],
    }


def _build_fields(name: str, holder: Holder) -> JsonObject:
    return {
        "key": name,
        "host": holder.host or None,
        "pid": holder.pid or None,
        "job": holder.job or None,
        "since": show_time(holder.since),
    }


def _image_row(image: ListedImage, now: float) -> Row:
    base = _last_part(show(image.base))
    source = _last_part(show(image.tarball))
    if image.source:
        source = os.path.basename(show(image.source)) + "/"
    age = show_duration(now - (image.built or now))
    used = show_duration(now - image.last_use)
    kept = ""
    if image.pinned:
        kept = "pinned"
    elif image.leases:
        kept = "leased"
    return image.key, base, source, show_size(image.size), age, used, kept


def _replaced_row(image: ReplacedImage, now: float) -> Row:
    kept = ""
    if image.leases:
        kept = "leased"
    return image.name, show_size(image.size), show_duration(now - image.replaced), kept


def _snapshot_row(snapshot: ListedSnapshot, now: float) -> Row:
    kept = ""
    if snapshot.leases:
        kept = "leased"
    return snapshot.key, show_size(snapshot.size), show_duration(now - snapshot.last_use), kept


def _build_row(name: str, holder: Holder, now: float) -> Row:
    running = show_duration(now - (holder.since or now))
    return name, show(holder.host), show(holder.job), running


def _last_part(address: str) -> str:
    return os.path.basename(address.partition("?")[0])
