"""A job starts one exact build, which prune must keep for it after the key is built again."""

import json
import shutil

import pytest

from fatsqsh.cache.directory import Cache
from fatsqsh.cache.marks import find_build
from fatsqsh.export.stubs import STUB_RECORD
from fatsqsh.slurm.keepalive import keep_in_use_with
from tests.support.artifacts import read
from tests.support.driver import WITH_A_LAYER, wait_until

pytestmark = pytest.mark.usefixtures("small_base")
KINDS = pytest.mark.parametrize("kind", ["--layered", "--no-layered"])
TWO_HOURS = 2 / 24  # in days


def replaced_stub(fat, kind):
    """The key, and a function that looks for the first build's entry as the hook does."""
    fat.recipe(WITH_A_LAYER)
    key = fat.built(kind).key
    record = json.loads(read(fat("lookup", "--launcher=hook").image, STUB_RECORD))
    fat.built(kind, "--refresh")
    return key, lambda: find_build(Cache(fat.cache), record["slot"], record["build"])


@KINDS
def test_a_lease_keeps_the_entry_of_a_stub_from_before_a_rebuild(fat, kind):
    key, start = replaced_stub(fat, kind)
    fat.age(1)
    fat("lease", key, "--job=7", "--cluster=far")
    fat.age(TWO_HOURS, "*.lease.*")
    fat("prune", "--max-size=1")
    assert start()

    fat.age(31)
    fat("prune")
    assert fat.files() == []


@KINDS
def test_a_replaced_build_lasts_while_jobs_start_it_and_no_longer(fat, kind):
    key, start = replaced_stub(fat, kind)
    fat.age(8)
    assert start()
    fat("prune", "--max-size=1")
    assert start()

    fat.age(8)
    fat("lease", key, "--job=7", "--cluster=far")
    fat("prune")
    assert not start()
    assert fat("lookup", kind).status == "hit"


def test_a_job_that_starts_a_replaced_build_stops_a_prune_that_has_chosen_it(fat):
    _, start = replaced_stub(fat, "--layered")
    fat.age(8)
    prune = fat.paused("^(rename|unlink) held/", "prune")
    assert start()
    prune.resume()
    assert start()


def test_a_waiting_srun_keeps_its_own_build_and_not_the_next(fat):
    class Result:
        pass

    key = fat.built().key
    (first,) = fat.cache.glob("held/*")
    result = Result()
    fat.age(8)
    keep_in_use_with(result, str(fat.cache), key, 0.05)
    fat.built("--refresh")
    fat.age(8)
    wait_until(lambda: first.name not in str(fat("prune", "--dry-run").removed))


def test_a_leased_entry_keeps_the_replaced_fat_image_that_it_lies_on(fat):
    base = fat.built().image
    above = fat.built("--layered", f"--base={base}")
    fat.built("--refresh")
    fat.age(8)
    fat("lease", above.key, "--job=7", "--cluster=far")
    fat("prune")
    assert fat("lookup", "--key", above.key).status == "hit"


def test_the_mark_of_a_replaced_image_that_was_purged_is_pruned(fat):
    _, start = replaced_stub(fat, "--layered")
    assert start()
    shutil.rmtree(fat.cache / "held")
    fat.age(8)
    fat("prune")
    assert fat.files() == []
