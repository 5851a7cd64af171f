"""Making room now: `rm` and `prune --force`, and what `list` says that they would free."""

from pathlib import Path

import pytest
from msgspec.structs import replace

from fatsqsh.cache.directory import Cache
from fatsqsh.cache.entry import layer_as_lower, peek, stamp_bytes
from tests.support.driver import QUICK

BOTH_KINDS = pytest.mark.parametrize("kind", ["--no-layered", "--layered"])


def layers(fat):
    return sorted(fat.cache.glob("deps/*"))


def another_commit(fat, *words):
    fat.tarball({"App/note": "two"}, "next.tar.gz")
    return fat.built(*words)


def test_it_takes_both_kinds_with_their_replaced_copies_and_frees_what_list_said(
    fat, copy_of_built
):
    key = copy_of_built("--layered").key
    fat.built("--layered", "--refresh")
    fat.built()
    rows = fat("list").images
    assert sorted(row["layered"] for row in rows) == [False, True]
    assert fat("rm", "--dry-run", key).freed == rows[0]["frees"]
    removal = fat("rm", key[:5])
    assert removal.code == 0
    assert removal.freed == rows[0]["frees"]
    assert [name for name in fat.files() if key in name] == []
    assert len(layers(fat)) == 2
    assert "fatsqsh rm" in fat.text("explain").stdout


@BOTH_KINDS
def test_with_layers_leaves_nothing_that_a_build_could_reuse(fat, copy_of_built, kind):
    copy_of_built(kind)
    key = fat.built(kind, "--refresh").key
    assert fat("rm", "--with-layers", key).code == 0
    assert [name for name in fat.files() if not name.startswith("sums/")] == []


def test_it_names_a_fat_image_that_has_a_copy_of_the_layer(fat, copy_of_built):
    first = copy_of_built()
    second = another_commit(fat)
    said = fat.text("rm", "--with-layers", first.key)
    assert f"still hold the same content: {second.key}" in said.stdout
    assert layers(fat) == []
    Path(second.image).with_suffix(".json").unlink()
    assert fat("rm", "--with-layers", second.key).unknown == [second.key]


def test_it_spares_a_layer_under_another_entry_and_names_that(fat, copy_of_built):
    first = copy_of_built("--layered")
    assert fat("list").images[0]["own_layers_size"] == layers(fat)[0].stat().st_size
    second = another_commit(fat, "--layered")
    assert fat.text("list").stdout.count("shared") == 2
    removal = fat("rm", "--with-layers", first.key)
    assert removal.code == 1
    assert [row["reason"] for row in removal.spared] == ["under a layered entry"]
    assert removal.holders == [second.key]
    assert fat("lookup", "--layered").status == "hit"
    assert fat("rm", "--with-layers", second.key).code == 0
    assert layers(fat) == []


def test_a_layer_holds_the_earlier_layers_that_it_lies_on(fat, copy_of_built):
    fat("rm", copy_of_built().key)
    (earlier,) = layers(fat)
    fat.recipe(QUICK + 'setup = ["echo other > /layer"]')
    key = fat.built().key
    (later,) = set(layers(fat)) - {earlier}
    cache = Cache(fat.cache)
    stamp = peek(cache.layer(later.stem)).stamp
    lying = replace(stamp, below=[layer_as_lower(peek(cache.layer(earlier.stem)))])
    later.chmod(0o644)
    later.write_bytes(later.read_bytes().removesuffix(stamp_bytes(stamp)) + stamp_bytes(lying))
    fat.age(10, f"*{earlier.stem}*")
    assert fat("prune").removed == []
    assert fat("rm", "--with-layers", key).code == 0
    assert layers(fat) == []


@BOTH_KINDS
def test_a_pin_and_a_lease_beat_both(fat, copy_of_built, kind):
    key = copy_of_built(kind).key
    fat("lease", key, "--job=7", "--cluster=far")
    assert "leased to job 7 on far" in fat.text("rm", key).stdout
    fat("pin", key)
    fat("prune")  # takes the lock under which the pin copied the base
    before = fat.files()
    removal = fat.text("rm", "--with-layers", key)
    assert removal.code == 1
    assert f"{key}: pinned" in removal.stdout
    assert fat.files() == before
    assert ": pinned." in fat.text("prune", "--force", "--max-size=0").stdout
    assert fat("lookup", kind).status == "hit"


def test_both_spare_a_build_and_the_layer_that_it_has_mounted(fat, copy_of_built):
    key = copy_of_built("--layered").key
    fat.builder = None  # a real build, which does mount it
    fat.tarball({"App/note": "two"}, "next.tar.gz")
    building = fat.paused("^fchmod", "build", "--layered")
    assert fat("rm", fat("key").stdout.strip()).spared[0]["reason"] == "being built"
    assert fat("rm", "--with-layers", key).spared[0]["reason"] == "a build may be using it"
    fat("prune", "--force", "--max-size=0")
    assert building.resume().status == "built"


@BOTH_KINDS
def test_force_frees_a_full_disk_within_the_hour(fat, copy_of_built, kind):
    copy_of_built(kind)
    gentle = fat.text("prune", "--max-size=0")
    assert "--force" in gentle.stderr
    assert fat("prune", "--force").removed == []
    assert fat("prune", "--force", "--max-size=0").size == 0
    assert fat.files() == []
