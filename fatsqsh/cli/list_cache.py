"""`fatsqsh list`, with URLs and paths shortened to the parts that tell them apart."""

import re
from collections import defaultdict
from collections.abc import Sequence
from typing import Annotated, NamedTuple, Unpack

import typer
from msgspec.structs import asdict

from fatsqsh.cache.claim import Holder
from fatsqsh.cache.inventory import Lease
from fatsqsh.cache.pins import Pin
from fatsqsh.cli.parameters import Format, TableFormat, open_cache
from fatsqsh.cli.tables import Row, counted, print_json, print_table, printable
from fatsqsh.core.options import CacheOptions
from fatsqsh.core.records import JsonObject
from fatsqsh.core.units import show_duration, show_size, show_time
from fatsqsh.ops.describing import revision_fields, show
from fatsqsh.ops.jobs import JobUse, uses_by_job
from fatsqsh.ops.listing import (
    FailedBuild,
    ListedImage,
    ListedImport,
    ListedSnapshot,
    Listing,
    ReplacedImage,
    as_one,
    list_parts,
)

_COLUMNS = ("KEY", "BASE", "SOURCE", "PROFILES", "OWNER", "FREES", "LAYERS", "USED", "STATE")
_LONG_HASH = r"([0-9a-f]{8})[0-9a-f]{12,}"
_LONGEST_COMMON_NAME = 8  # a longer file name that every row shares is shown as "..."


def list_command(
    job: Annotated[str, typer.Option(metavar="ID", help="Only what this Slurm job got.")] = "",
    output: TableFormat = Format.TABLE,
    **options: Unpack[CacheOptions],
) -> int:
    """Show the images, the imports, the failed builds and those in progress.

    Each key has one row, and the most recently used comes first. FREES is the
    space that `fatsqsh rm KEY` would free.

    Example:
      fatsqsh list --cache-dir /scratch/fat
      fatsqsh list --job 4711
    """
    cache = open_cache(options)
    listings = list_parts(cache)
    listing = as_one(listings)
    uses: list[JobUse] = []
    if job:
        _, uses = uses_by_job(cache, job)
        listing = listing.of_keys({use.key for use in uses})
    if output is Format.JSON:
        _print_listing_json(listing, uses)
    elif job:
        _print_uses(uses, listing)
    else:
        _print_keys(listing, [row for one in listings for row in _cells_by_key(one).values()])
    return 0


def _print_listing_json(listing: Listing, uses: list[JobUse]) -> None:
    def with_time(record: FailedBuild | Pin) -> JsonObject:
        fields = asdict(record) if isinstance(record, Pin) else record._asdict()
        return {**fields, "time": show_time(record.time)}

    print_json(
        {
            "images": [_image_fields(image) for image in listing.images],
            "builds": [_build_fields(name, holder) for name, holder in listing.builds.items()],
            "replaced": [_replaced_fields(image) for image in listing.replaced],
            "snapshots": [_snapshot_fields(snapshot) for snapshot in listing.snapshots],
            "failed": [with_time(build) for build in listing.failed],
            "pins": [with_time(pin) for pin in listing.pins],
            **listing.usage._asdict(),
            "jobs": [_use_fields(use) for use in uses],
            "imports": [_import_fields(one) for one in listing.imports],
        }
    )


def _use_fields(use: JobUse) -> JsonObject:
    fields: JsonObject = {"job": use.job, "key": use.key, "build": use.build}
    return {**fields, "time": show_time(use.time), **revision_fields(use.revision)}


def _import_fields(one: ListedImport) -> JsonObject:
    leases = [_lease_fields(lease) for lease in one.leases]
    shown = {"path": str(one.path), "last_use": show_time(one.last_use), "leases": leases}
    return {**one._asdict(), **shown}


def _print_uses(uses: list[JobUse], listing: Listing) -> None:
    headings: Row = ("JOB", "KEY", "AGO", "ITS IMAGE")
    rows = [_use_row(use, listing) for use in uses]
    commits = [use.revision.summary(digits=12) if use.revision else "" for use in uses]
    if any(commits):
        headings = (*headings, "COMMIT")
        rows = [(*row, commit or "-") for row, commit in zip(rows, commits, strict=True)]
    print_table(headings, rows, right=("AGO",))


def _use_row(use: JobUse, listing: Listing) -> Row:
    builds = [image.build for image in listing.images if image.key == use.key]
    names = [pin.label for pin in listing.pins if pin.build == use.build]
    if use.build is None:
        state = "none; the job fell back"
    elif names:
        state = f"pinned as {names[0]}"
    elif use.build in builds:
        state = "cached"
    else:
        state = "replaced since" if builds else "gone"
    return use.job, use.key, show_duration(listing.now - use.time), state


def _image_fields(image: ListedImage) -> JsonObject:
    return {
        "key": image.key,
        "image": str(image.image),
        "base": image.base,
        "tarball": image.tarball,
        "source": image.source,
        "profiles": image.profiles,
        "layered": image.is_layered,
        "live": image.is_live,
        "size": image.size,
        "frees": image.frees,
        "own_layers_size": image.own_layers_size,
        "built": show_time(image.built),
        "last_use": show_time(image.last_use),
        "pinned": image.pinned,
        "owner": image.owner,
        "leases": [_lease_fields(lease) for lease in image.leases],
    }


def _replaced_fields(image: ReplacedImage) -> JsonObject:
    return {
        "key": image.key,
        "name": image.name,
        "size": image.size,
        "replaced": show_time(image.replaced),
        "leases": [_lease_fields(lease) for lease in image.leases],
    }


def _snapshot_fields(snapshot: ListedSnapshot) -> JsonObject:
    return {
        "key": snapshot.key,
        "path": str(snapshot.path),
        "size": snapshot.size,
        "last_use": show_time(snapshot.last_use),
        "leases": [_lease_fields(lease) for lease in snapshot.leases],
    }


def _lease_fields(lease: Lease) -> JsonObject:
    return {"cluster": lease.cluster, "job": lease.job}


def _build_fields(name: str, holder: Holder) -> JsonObject:
    return {
        "key": name,
        "host": holder.host or None,
        "pid": holder.pid or None,
        "job": holder.job or None,
        "since": show_time(holder.since),
    }


def _print_keys(listing: Listing, rows: list[dict[str, str]]) -> None:
    """A column that would tell no two rows apart is left out, so that 80 columns are enough."""
    columns = {name: [row.get(name, "-") for row in rows] for name in _COLUMNS}
    for name in ("BASE", "SOURCE"):
        columns[name] = short_addresses(columns[name])
    images = listing.images
    summary = f"{counted(len(images), 'image')}, {show_size(sum(image.size for image in images))}"
    for name, preposition in (("BASE", "on"), ("OWNER", "by")):
        values = set(columns[name]) - {"-"}
        if len(values) == 1:
            del columns[name]
            summary += f", {preposition} {printable(values.pop())}"
    columns = {name: cells for name, cells in columns.items() if set(cells) - {"-", ""}}
    table = list(zip(*columns.values(), strict=True))
    print_table(list(columns), table, right=("FREES", "LAYERS", "USED"))
    print(f"{summary}.")
    _print_imports(listing)
    total, _, saved = listing.usage
    print(f"The cache takes {show_size(total)} in all, and sharing saves {show_size(saved)}.")
    if "LAYERS" in columns:
        print("LAYERS marks a layered entry, with the size of the layers that only it lies on.")
    for pin in listing.pins:
        note = pin.note and f": {pin.note}"
        pinned = pin.image or f"{pin.key} as {pin.label}"
        print(printable(f"{pin.owner} pinned {pinned}{note}"))
    if listing.failed:
        print("`fatsqsh show KEY --log` prints the log of a build that failed.")


def _print_imports(listing: Listing) -> None:
    rows = []
    for one in listing.imports:
        used = show_duration(listing.now - one.last_use)
        rows.append((one.image, show(one.owner), show_size(one.size), used, _kept_cell(one)))
    print_table(("IMPORT", "OWNER", "SIZE", "USED", "STATE"), rows, right=("SIZE", "USED"))


def _cells_by_key(listing: Listing) -> dict[str, dict[str, str]]:
    """For each key, its cells by their headings."""
    rows: dict[str, dict[str, str]] = {}

    def add(key: str, state: str, **cells: str) -> None:
        row = rows.setdefault(key, {"KEY": key, "STATE": ""})
        for heading, text in cells.items():
            if row.get(heading, "-") == "-":
                row[heading] = text
        if state not in row["STATE"]:
            row["STATE"] = ", ".join(filter(None, [row["STATE"], state]))

    now = listing.now
    for name, holder in listing.builds.items():
        add(name, f"BUILDING on {holder}", USED=show_duration(now - (holder.since or now)))
    for image in listing.images:
        add(
            image.key,
            _kept_cell(image),
            BASE=show(image.base),
            SOURCE=_source_cell(image),
            PROFILES=show(image.profiles),
            OWNER=show(image.owner),
            FREES=show_size(image.frees),
            LAYERS=_layers_cell(image),
            USED=show_duration(now - image.last_use),
        )
        if image.is_live:
            add(image.key, "live")
    for build in listing.failed:
        add(build.key, "failed", OWNER=show(build.owner), USED=show_duration(now - build.time))
    keys_with_images = {image.key for image in listing.images}
    for replaced in listing.replaced:
        state = "rebuilt" if replaced.key in keys_with_images else "earlier build only"
        add(replaced.key, state, FREES=show_size(replaced.size))
    for snapshot in listing.snapshots:
        if snapshot.key not in rows:
            used = show_duration(now - snapshot.last_use)
            add(snapshot.key, "snapshot only", FREES=show_size(snapshot.size), USED=used)
    return rows


def _source_cell(image: ListedImage) -> str:
    if image.source:
        return show(image.source) + "/"
    if image.query_hash:
        return f"{show(image.tarball).partition('?')[0]}?{show(image.query_hash)}"
    return show(image.tarball)


def _layers_cell(image: ListedImage) -> str:
    if not image.is_layered:
        return "-"
    if not image.own_layers_size and image.lies_on:
        return "shared"
    return show_size(image.own_layers_size)


def _kept_cell(image: ListedImage | ListedImport) -> str:
    if image.pinned:
        return "pinned"
    if image.leases:
        return "leased"
    return ""


class _AddressParts(NamedTuple):
    directories: list[str]
    name: str  # the last part of the path; a directory keeps its trailing slash
    query: list[str]


def short_addresses(addresses: Sequence[str]) -> list[str]:
    """Shorten each address to its last part, plus what tells it from others that end alike."""
    by_name: defaultdict[str, dict[str, _AddressParts]] = defaultdict(dict)
    for address in addresses:
        parts = _split(address)
        by_name[parts.name][address] = parts
    short = {}
    for group in by_name.values():
        directories = _without_common_words([parts.directories for parts in group.values()])
        queries = _without_common_words([parts.query for parts in group.values()])
        for number, (address, parts) in enumerate(group.items()):
            name = parts.name
            if len(by_name) == 1 and directories[number] and len(name) > _LONGEST_COMMON_NAME:
                name = "..."
            short[address] = _join(_AddressParts(directories[number], name, queries[number]))
    abbreviated = {address: re.sub(_LONG_HASH, r"\1", text) for address, text in short.items()}
    if len(set(abbreviated.values())) == len(set(short.values())):
        short = abbreviated
    return [short[address] for address in addresses]


def _split(address: str) -> _AddressParts:
    path, _, query = address.partition("?")
    *directories, name = re.split(r"/(?=.)", path)
    return _AddressParts(directories, name, query.split("&"))


def _join(parts: _AddressParts) -> str:
    path = "/".join([*parts.directories, parts.name])
    if any(parts.query):
        return f"{path}?{'&'.join(parts.query)}"
    return path


def _without_common_words(rows: list[list[str]]) -> list[list[str]]:
    """Each row, without the words that every row has in the same place."""
    columns = zip(*rows, strict=False)
    common = {place for place, words in enumerate(columns) if len(set(words)) == 1}
    differing = []
    for row in rows:
        differing.append([word for place, word in enumerate(row) if place not in common])
    return differing
