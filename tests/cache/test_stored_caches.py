"""Caches that a release has written stay valid. tests/data only ever grows.

Each cache there was published by its format's own code, with tiny images in place of real ones.
"""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from fatsqsh.cache import events
from fatsqsh.cache.directory import Cache
from fatsqsh.ops.statistics import add_up
from tests.support import real
from tests.support.artifacts import read
from tests.support.checkouts import Checkout
from tests.support.driver import DATA, REPOSITORY
from tests.support.projects import BACKEND, static_project

STORED_REQUEST = {
    "FATSQSH_BASE": "ubuntu",
    "FATSQSH_TARBALL": "https://files.example/app.tar.gz",
    "FATSQSH_ARCH": "x86_64",
    "FATSQSH_OFFLINE": "1",  # no test may turn to those two servers
    "PIP_NO_INDEX": None,
}
RELEASE_OF_FORMAT_2 = "f46a59c"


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


def release(commit, tmp_dir):
    """A directory for PYTHONPATH, with the package as it was at that commit."""
    export = ["git", "-C", REPOSITORY, "archive", commit, "fatsqsh"]
    archive = subprocess.run(export, capture_output=True)
    if archive.returncode:
        pytest.skip("this checkout lacks the history of the project")
    released = tmp_dir / "released"
    released.mkdir()
    subprocess.run(["tar", "-x", "-C", released], input=archive.stdout, check=True)
    return released


APP = static_project(".", name="not_in_the_base")
RUFF = {"pyproject.toml": "[tool.ruff]", "requirements.txt": "left"}


@pytest.mark.parametrize(
    "files, recipe, is_stale",
    [
        pytest.param(APP, None, False, id="a project"),
        pytest.param(
            APP | {"requirements.txt": "left"},
            '[job-env]\nA = "1"',
            True,
            id="a recipe that names nothing",
        ),
        pytest.param(RUFF, None, True, id="only the settings of tools"),
        pytest.param({"requirements.txt": "URL"}, None, True, id="a URL in a file"),
        pytest.param({"requirements.txt": "left"}, None, False, id="requirements"),
    ],
)
@pytest.mark.stress
def test_an_image_of_format_2_is_stale_only_if_it_was_built_wrongly(
    fat, web, files, recipe, is_stale
):
    # The earlier release takes the settings of tools for a project of setuptools.
    web.put(*BACKEND)
    fat.env |= {"FATSQSH_BASE": real.base("dpkg"), "PIP_FIND_LINKS": real.WHEELS}
    fat.env["FATSQSH_LAYERED"] = "1"
    # The indexes are the site's, since the earlier release had no variable in its keys.
    lines = [f"{name}={fat.env.pop(name)}\n" for name in ("PIP_INDEX_URL", "PIP_FIND_LINKS")]
    fat.env["ENROOT_SYSCONF_PATH"] = fat.write("site/environ.d/a.env", "".join(lines)).parents[1]
    url = f"{web.url}/left-1.0-py3-none-any.whl"
    Checkout(fat, {name: text.replace("URL", url) for name, text in files.items()}).use()
    fat.recipe(recipe)
    released = release(RELEASE_OF_FORMAT_2, fat.tmp_dir)

    earlier_build = [sys.executable, "-m", "fatsqsh", "build", "--format=json"]
    first = fat.spawn(*earlier_build, PYTHONPATH=released).wait()
    assert first.status == "built", first
    assert fat("lookup").status == ("miss" if is_stale else "hit"), fat("explain")
    answer = fat("build")
    assert (answer.key, answer.status) == (first.key, "built" if is_stale else "hit")
    assert fat("build").status == "hit"


@pytest.mark.parametrize("suffix", [".json", ".sqsh"], ids=["manifest", "stamp"])
def test_an_entry_of_a_newer_format_is_a_miss_and_is_left_alone(fat, small_base, suffix):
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
