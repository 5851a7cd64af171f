"""`fatsqsh list`"""

from typing import Unpack

from fatsqsh.cache.claim import Holder
from fatsqsh.cli.addresses import short_addresses
from fatsqsh.cli.opening import open_cache
from fatsqsh.cli.parameters import Format, TableFormat
from fatsqsh.cli.tables import Row, counted, print_json, print_table, printable
from fatsqsh.model.options import CacheOptions
from fatsqsh.ops.compare import show
from fatsqsh.ops.listing import ListedImage, ListedSnapshot, ReplacedImage, list_cache
from fatsqsh.support.records import JsonObject
from fatsqsh.support.units import show_duration, show_size, show_time


def command(output: TableFormat = Format.TABLE, **options: Unpack[CacheOptions]) -> int:
    """Show the images, and the builds in progress.

    The most recently used image comes first. FREES is the space that
    `fatsqsh rm KEY` would free.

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

    _print_images(images, now)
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
        "profiles": image.profiles,
        "layered": image.is_layered,
        "size": image.size,
        "frees": image.frees,
        "own_layers_size": image.own_layers_size,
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


def _print_images(images: list[ListedImage], now: float) -> None:
    """A column that would tell no two rows apart is left out, so that 80 columns are enough."""
    bases = short_addresses([show(image.base) for image in images])
    columns = {
        "KEY": [image.key for image in images],
        "BASE": bases,
        "SOURCE": short_addresses([_source(image) for image in images]),
        "PROFILES": [show(image.profiles) for image in images],
        "FREES": [show_size(image.frees) for image in images],
        "LAYERS": [_own_layers(image) for image in images],
        "USED": [show_duration(now - image.last_use) for image in images],
        "KEPT": [_kept(image) for image in images],
    }
    columns = {name: cells for name, cells in columns.items() if set(cells) - {"-", ""}}
    summary = f"{counted(len(images), 'image')}, {show_size(sum(image.size for image in images))}"
    if len(set(bases)) == 1 and "BASE" in columns:
        del columns["BASE"]
        summary += f", on {printable(bases[0])}"
    rows = list(zip(*columns.values(), strict=True))
    print_table(list(columns), rows, right=("FREES", "LAYERS", "USED"))
    print(f"{summary}.")
    if "LAYERS" in columns:
        print("LAYERS marks a layered entry, with the size of the layers that only it lies on.")


def _source(image: ListedImage) -> str:
    if image.source:
        return show(image.source) + "/"
    if image.query_hash:
        return f"{show(image.tarball).partition('?')[0]}?{show(image.query_hash)}"
    return show(image.tarball)


def _own_layers(image: ListedImage) -> str:
    if not image.is_layered:
        return "-"
    if not image.own_layers_size and image.lies_on:
        return "shared"
    return show_size(image.own_layers_size)


def _kept(image: ListedImage) -> str:
    if image.pinned:
        return "pinned"
    if image.leases:
        return "leased"
    return ""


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
