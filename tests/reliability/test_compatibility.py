"""Caches and keys that a release has written stay valid. tests/data only ever grows.

Each cache there was published by its format's own code, with tiny images in place of real ones.
"""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from fatsqsh.cache import events
from fatsqsh.cache.layout import Cache
from fatsqsh.model.recipe import parse_recipe
from fatsqsh.model.references import LocalFile
from fatsqsh.model.request import Request, Settings
from fatsqsh.ops.statistics import add_up
from tests.support.artifacts import read
from tests.support.driver import REPOSITORY
from tests.test_key import URL, key

DATA = REPOSITORY / "tests/data"
RELEASE_OF_FORMAT_1 = "068a8dd"


@pytest.mark.parametrize(
    "row", json.loads((DATA / "keys.json").read_text("utf-8")), ids=lambda row: row["key"]
)
def test_a_request_keeps_its_key(row):
    assert key(**row["request"]) == row["key"]


def test_a_local_file_keeps_its_key():
    base = LocalFile("/base.sqsh", (1, 2, 3))
    tarball = LocalFile("/app.tar.gz", (4, 5, 6))
    request = Request(base, tarball, None, None, "x86_64", parse_recipe(""), Settings(""))
    assert request.key == "3cbf65cd5fda37ce"


def test_a_cache_of_format_1_opens_whole(fat):
    shutil.copytree(DATA / "format-1", fat.cache)
    assert add_up(events.read(Cache(fat.cache))).gpu_hours_saved == 1
    fat.recipe(None)
    fat.env |= {"FATSQSH_BASE": "ubuntu", "FATSQSH_TARBALL": URL, "FATSQSH_ARCH": "x86_64"}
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
    fat.env |= {"FATSQSH_BASE": "ubuntu", "FATSQSH_TARBALL": URL, "FATSQSH_ARCH": "x86_64"}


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


def test_the_prune_of_format_1_leaves_layered_entries_alone(fat, format_2, tmp_dir):
    export = ["git", "-C", REPOSITORY, "archive", RELEASE_OF_FORMAT_1, "fatsqsh"]
    archive = subprocess.run(export, capture_output=True)
    if archive.returncode:
        pytest.skip("this checkout lacks the history of the project")
    released = tmp_dir / "released"
    released.mkdir()
    subprocess.run(["tar", "-x", "-C", released], input=archive.stdout, check=True)
    fat("unpin", fat("key").stdout.strip())
    entry = [name for name in fat.files() if "stack" in name]
    assert len(entry) == 5
    fat.age(99)
    prune = [sys.executable, "-m", "fatsqsh", "prune", "--max-size=0"]
    assert fat.spawn(*prune, PYTHONPATH=released).wait().code == 0
    assert fat.files() == entry
    # It knows the base and the layer, and not what lies on them.
    assert fat("lookup", "--layered").status == "miss"


@pytest.mark.parametrize("suffix", [".json", ".sqsh"], ids=["manifest", "stamp"])
@pytest.mark.sampled
def test_an_entry_of_a_newer_format_is_a_miss_and_is_left_alone(fat, suffix):
    image = Path(fat.built().image)
    changed = image.with_suffix(suffix)
    changed.chmod(0o644)
    start, _, end = changed.read_bytes().rpartition(b'"format": 1')
    changed.write_bytes(start + b'"format": 2' + end)
    before = image.read_bytes()
    assert fat("lookup").status == "miss"
    assert "upgrade" in fat.fallback("format").reason
    fat.age(99)
    assert fat("prune", "--max-size", "0").code == 0
    assert fat("verify", "--deep", "--repair").code == 0
    assert image.read_bytes() == before
    assert image.with_suffix(".json").exists()
