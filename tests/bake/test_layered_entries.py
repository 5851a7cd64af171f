"""Layered entries: what they store, when they are a hit, and what keeps them whole."""

import os
import shutil
from pathlib import Path

import pytest

from tests.support.artifacts import read
from tests.support.damage import flip_a_byte

RECIPE = """
    [[step]]
    run = ["cat /proc/sys/kernel/random/uuid > /dependency"]
    [[step]]
    run = ["cat /proc/sys/kernel/random/uuid > /commit"]
    inputs = ["**"]
"""


@pytest.fixture
def layered(fat):
    """The answer of a layered build with one shared layer for each step."""
    fat.recipe(RECIPE)
    fat.env["FATSQSH_LAYERED"] = "1"
    return fat.built()


@pytest.mark.on_disk  # as on a cluster
def test_it_stores_no_fat_image_and_a_plain_pyxis_line_gets_the_base(fat, base, layered):
    hit = fat("lookup", "--strict")
    assert hit.code == 0
    assert hit.status == "hit"
    assert hit.image == str(base)
    assert hit.skip_install is False
    assert hit.layers == layered.layers
    assert hit.layers[0] == str(base)
    assert not list(fat.cache.glob("fat-*"))
    assert sum(map(os.path.getsize, hit.layers[1:])) < 100_000
    assert not (fat.cache / "sums").exists()


@pytest.mark.on_disk  # as on a cluster
def test_run_stacks_the_layers(fat, layered, runtime):
    job = fat("run", "--", "sh", "-c", "echo $SKIP_INSTALL; cat /dependency /opt/src/App/note")
    assert job.stdout == f"1\n{read(layered.layers[1], 'dependency')}one"


@pytest.mark.on_disk  # as on a cluster
def test_a_fat_request_grafts_the_layers_and_installs_nothing(fat, layered):
    assert fat("lookup", "--no-layered").status == "miss"
    assert fat("explain", "--no-layered").state == "layered"
    for program in ("bwrap", "enroot"):
        fat.fake(program, "exit 1")
    image = fat.built("--no-layered")
    assert image.key == layered.key
    assert read(image.image, "dependency") == read(layered.layers[1], "dependency")
    assert read(image.image, "opt/src/App/note") == "one"
    assert fat.manifest(image)["format"] == 1
    assert fat("verify", "--deep").damaged == 0


def test_a_fat_image_is_a_hit_until_layers_are_built_after_it(fat, no_container):
    image = fat.built()
    assert fat("build", "--layered").image == image.image
    layers = fat.built("--layered", "--refresh").layers
    assert fat("lookup", "--layered").layers == layers
    assert fat("lookup").image == image.image


@pytest.mark.parametrize("harm", ["removed", "cut", "exchanged"])
def test_a_layer_that_is_not_the_one_built_on_makes_a_miss(fat, no_container, layered, harm):
    layer = Path(layered.layers[1])
    data = layer.read_bytes()
    layer.unlink()
    if harm == "cut":
        layer.write_bytes(data[:4000])
    if harm == "exchanged":
        shutil.copy(layered.layers[2], layer)
    assert fat("lookup").status == "miss"
    assert fat("explain").state == "damaged"
    assert str(layer) in str(fat("verify", layered.key).checked)
    assert str(layer) not in fat.built().layers


@pytest.mark.parametrize("keep", [["pin"], ["lease", "--job=7", "--cluster=far"]])
def test_prune_spares_what_a_kept_entry_lies_on(fat, no_container, layered, keep):
    fat(*keep, layered.key)
    fat.age(10)
    pruned = fat("prune", "--max-size=0")
    reasons = [row["reason"] for row in pruned.spared if row["kind"] == "deps"]
    assert reasons == ["under a layered entry"] * 2
    assert fat("lookup").status == "hit"


def test_prune_takes_an_old_entry_and_only_the_layers_that_no_other_needs(
    fat, no_container, layered
):
    fat.age(10)
    fat.tarball({"App/note": "two"})
    kept = fat.built("--deps-max-age=30d")
    fat.age(10, "deps-*")
    fat.age(10, "*-*.sqsh")
    assert len(fat("prune").removed) == 2
    left = {str(path) for path in fat.cache.rglob("*.sqsh")}
    assert left == set(kept.layers[1:])
    assert fat("stats").pruned == 1


def test_an_entry_that_is_pinned_during_a_prune_keeps_its_layers(fat, no_container, layered):
    fat.age(10)
    prune = fat.paused("mkdir.*stack-", "prune")
    fat("pin", layered.key)
    assert prune.resume().removed == []
    assert fat("lookup").status == "hit"


def test_the_describing_commands_know_it(fat, no_container, layered):
    (row,) = fat("list").images
    assert row["key"] == layered.key
    assert row["image"] == layered.layers[-1]
    assert fat("show", layered.key[:5]).format == 2
    assert "step 2" in fat("show", layered.key, "--log").log
    assert len(fat("verify", "--deep", layered.key).checked) == 3


def test_prune_does_not_take_an_ended_lease_for_a_fat_image(fat, no_container, layered):
    fat("lease", layered.key, "--job=7", "--cluster=far")
    fat.age(40)
    fat("lookup")
    assert fat("prune").removed == []
    assert not list(fat.cache.glob("used/*.lease.*"))


@pytest.mark.parametrize("number", [1, 3], ids=["shared", "own"])
def test_a_damaged_layer_is_retired_by_the_job_that_finds_it(fat, no_container, layered, number):
    flip_a_byte(layered.layers[number])
    job = fat("run", "--strict", "--", "echo", "ran")
    assert (job.code, job.stdout) == (1, ""), job
    assert "is damaged" in job.stderr
    fat.built()
    assert fat("run", "--strict", "--", "echo", "ran").stdout == "ran\n"


@pytest.mark.parametrize("request_", ["--no-layered", "--tarball-id=next"])
def test_no_build_stands_on_a_damaged_layer(fat, layered, request_):
    flip_a_byte(layered.layers[1])
    assert "is damaged" in fat.built(request_).stderr
    assert not os.path.exists(layered.layers[1])


def test_a_hit_soon_after_another_writes_no_mark(fat, no_container, layered):
    assert fat("lookup", SLURM_JOB_ID=7).status == "hit"
    calls = fat.calls_on_cache("lookup", "--strict", SLURM_JOB_ID=7)
    assert {line.split()[1].partition("/")[0] for line in calls} == {"stats"}


def test_a_job_that_comes_during_a_forced_prune_keeps_its_entry(fat, no_container, layered):
    prune = fat.paused("mkdir.*stack-", "prune", "--max-size=0", "--force")
    assert fat("lookup", SLURM_JOB_ID=7).status == "hit"
    prune.resume()
    assert all(map(os.path.exists, layered.layers))
