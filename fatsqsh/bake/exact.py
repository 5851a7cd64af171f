"""`--key`: exactly one entry of the cache, started without its inputs and without any server."""

from __future__ import annotations

import os

from msgspec.structs import replace

from fatsqsh.bake.lookup import baked_answer
from fatsqsh.bake.read_request import settings_from
from fatsqsh.cache.catalog import NoSuchName, full_key, manifest_of
from fatsqsh.cache.directory import Cache, time_limited
from fatsqsh.cache.entry import Entry
from fatsqsh.cache.marks import find, find_build
from fatsqsh.cache.pins import find_pin, is_pin_name
from fatsqsh.core.causes import Cause
from fatsqsh.core.errors import Failure, UsageError
from fatsqsh.core.install import Install
from fatsqsh.core.manifest import JobStart
from fatsqsh.core.options import BESIDE_A_RECIPE
from fatsqsh.core.recipe import Recipe, load_recipe
from fatsqsh.core.references import LocalFile
from fatsqsh.core.request import Answer, Checkout, ExactEntry, Request, Status
from fatsqsh.core.values import Values


def exact_entry(values: Values) -> tuple[Request, Answer]:
    """Raises a failure on a miss, since there is nothing to fall back to."""
    settings = settings_from(values)
    cache = Cache.of(settings)
    key, entry, start = _find(cache, values.key)
    recipe = Recipe(Install(source_dir=start.source_dir), start.job_env)
    recipe = recipe._replace(job_cache=start.job_cache or {})
    if values.recipe:  # these two tables are no part of the key, so they may have changed
        given = load_recipe(values.recipe, (), BESIDE_A_RECIPE)
        recipe = recipe._replace(job_env=given.job_env, job_cache=given.job_cache)
    if start.is_live and not values.source:
        raise live_entry_refusal(key, "To run a checkout as it is now, add --source DIR")
    checkout = None
    if start.checkout:
        path = os.path.realpath(values.source) if values.source else start.checkout
        checkout = Checkout(path, content="", sizes={}, is_live=start.is_live)
    request = Request(
        base=LocalFile.at(str([*entry.below, entry.path][0])),
        tarball=None,
        tarball_id=None,
        sha256=None,
        arch=os.uname().machine,
        recipe=recipe,
        settings=settings,
        checkout=checkout,
        exact=ExactEntry(key, start.had_tarball, start.has_workdir),
    )
    return request, baked_answer(request, cache, Status.HIT, entry)


def live_entry_refusal(key: str, other_way: str) -> UsageError:
    return UsageError(
        f"{key} is a live entry: it holds the packages, and none of the code. "
        "To freeze the code, run `fatsqsh submit` in its checkout, and use that key; "
        f"`fatsqsh show --job ID` says which code a job had. {other_way}"
    )


@time_limited
def _find(cache: Cache, key_or_name: str) -> tuple[str, Entry, JobStart]:
    try:
        key = full_key(cache, key_or_name, must_exist=False)
    except NoSuchName as error:
        raise Failure(Cause.MISSING, str(error)) from None
    entry = None
    if not is_pin_name(key_or_name):
        entry = find(cache, key, layered=True)
        key_or_name = key
    if entry is None and (pin := find_pin(cache, key_or_name)):
        entry = find_build(cache, pin.slot, pin.build)
    if entry is None:
        advice = f"`fatsqsh show {key} --format requirements` helps to build it again"
        raise Failure(
            Cause.MISSING, f"{cache.directory} has no whole image {key_or_name}; {advice}"
        )
    return key, entry, entry.stamp.start or _start_from_manifest(cache, entry)


def _start_from_manifest(cache: Cache, entry: Entry) -> JobStart:
    """For the entries of releases whose stamps say nothing of the job."""
    inputs = manifest_of(cache, entry.stamp.name or "").inputs or {}
    start = JobStart(had_tarball=not inputs or "tarball" in inputs)
    if isinstance(install := inputs.get("install"), dict) and "source-dir" in install:
        start = replace(start, source_dir=str(install["source-dir"]))
    if isinstance(source := inputs.get("source"), dict):
        start = replace(start, checkout=str(source.get("path")))
    return start
