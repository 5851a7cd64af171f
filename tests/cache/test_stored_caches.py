"""Caches that a release has written stay valid. tests/data only ever grows.

Each cache there was published by its format's own code, with tiny images in place of real ones.
Commit 01d555c wrote format-2-checkout.tar.gz: two commits of a checkout, the second of which is a
difference that has a stub and the pin `paper`, and was then built again with --refresh.
"""

import shutil
from pathlib import Path

import pytest

from fatsqsh.cache import events
from fatsqsh.cache.directory import Cache
from fatsqsh.ops.statistics import add_up
from tests.support.artifacts import read
from tests.support.driver import DATA

STORED_REQUEST = {
    "FATSQSH_BASE": "ubuntu",
    "FATSQSH_TARBALL": "https://files.example/app.tar.gz",
    "FATSQSH_ARCH": "x86_64",
    "FATSQSH_OFFLINE": "1",  # no test may turn to those two servers
    "PIP_NO_INDEX": None,
}


def test_a_cache_of_format_1_opens_whole(fat):
    shutil.copytree(DATA / "format-1", fat.cache)
    assert add_up(events.read(Cache(fat.cache))).gpu_hours_saved == 1
    fat.recipe(None)
    fat.env |= STORED_REQUEST
    hit = fat("lookup")
    assert hit.status == "hit"
    assert read(hit.image, "note") == "format 1"
    assert fat("lookup", "--tarball-id", "other").image.startswith(f"{fat.cache}/base/")
    assert fat("show", hit.key).packages == {"app": "1.0"}
    assert "requirements" in fat("show", hit.key, "--log").log
    assert [one["detail"] for one in fat("verify", "--deep").checked] == ["checksum"] * 3
    fat.age(8)
    (listed,) = fat("list").images
    assert listed["pinned"]
    assert listed["leases"] == [{"cluster": "elsewhere", "job": "8"}]
    fat("unpin", hit.key)
    fat.age(31)
    assert fat("prune").code == 0
    assert fat.files() == []


@pytest.fixture
def format_2(fat):
    shutil.copytree(DATA / "format-2", fat.cache)
    fat.recipe(None)
    fat.env |= STORED_REQUEST


def test_a_cache_of_format_2_opens_whole(fat, format_2):
    assert fat("lookup").status == "miss"
    hit = fat("lookup", "--layered")
    assert hit.status == "hit"
    assert [read(layer, "note") for layer in hit.layers[1:]] == ["layer", "format 2"]
    assert fat("show", hit.key).packages == {"app": "1.0"}
    assert "requirements" in fat("show", hit.key, "--log").log
    assert [one["detail"] for one in fat("verify", "--deep").checked] == ["checksum"] * 3
    fat.age(8)
    assert fat("list").images[0]["pinned"]
    fat("prune")
    assert fat("lookup", "--layered").layers == hit.layers
    fat("unpin", hit.key)
    fat.age(31)
    assert fat("prune").code == 0
    assert fat.files() == []


FIRST_COMMIT = "1cb5939ec79078de"
SECOND_COMMIT = "c8a21e52a03e1687"


@pytest.fixture
def stored_checkout(fat, base):
    """The tiny base gives way to a real one with the same stamp, so that jobs can start."""
    shutil.unpack_archive(DATA / "format-2-checkout.tar.gz", fat.cache)
    (imported,) = fat.cache.glob("base/*.sqsh")
    stamp = b"".join(imported.read_bytes().rpartition(b"fatsqsh\n")[1:])
    imported.unlink()
    imported.write_bytes(base.read_bytes() + stamp)
    fat.recipe(None)


def test_the_entries_and_the_pin_of_a_stored_checkout_start(fat, stored_checkout):
    show = ["--", "sh", "-c", "echo $STORED $(cat /layer /note m7.py) $(ls *.txt)"]
    first = fat("run", "--key", FIRST_COMMIT, *show)
    assert first.stdout == "yes layer one N = 7 data.txt old.txt\n", first
    for name in ("paper", SECOND_COMMIT):
        assert fat("run", "--key", name, *show).stdout == "yes layer two N = 7 data.txt\n"
    assert fat("lookup", "--key=paper").layers != fat("lookup", "--key", SECOND_COMMIT).layers


def test_prune_keeps_the_pin_of_a_stored_checkout_and_knows_all_its_files(fat, stored_checkout):
    (stub,) = fat.cache.glob("stubs/*")
    pinned = fat("lookup", "--key=paper").layers
    fat.age(31)
    fat("prune", "--max-size=0")
    assert fat("lookup", "--key", FIRST_COMMIT).code == 1
    assert fat("lookup", "--key=paper").layers == pinned
    assert fat("lookup", "--key=paper", "--launcher=hook").image == str(stub)
    fat("unpin", "paper")
    fat.age(31)
    assert fat("prune").code == 0
    assert fat.files() == []


def test_rm_takes_a_stored_snapshot_out_from_under_its_differences(fat, stored_checkout):
    fat("rm", "--with-layers", FIRST_COMMIT)
    assert not [path for path in fat.cache.glob("sources/*") if b"gone\n" in path.read_bytes()]


def test_an_entry_of_a_newer_format_is_a_miss_and_is_left_alone(fat, small_base):
    image = Path(fat.built().image)
    image.chmod(0o644)
    start, _, end = image.read_bytes().rpartition(b'"format": 1')
    image.write_bytes(start + b'"format": 2' + end)
    before = image.read_bytes()
    assert fat("lookup").status == "miss"
    assert "upgrade" in fat.fallback("format").reason
    fat.age(99)
    assert fat("prune", "--max-size", "0").code == 0
    assert fat("verify", "--deep", "--repair").code == 0
    assert image.read_bytes() == before
    assert image.with_suffix(".json").exists()
