"""How an image gets into the cache: its layout on Lustre, its length and its checksum."""

import hashlib
import os
import random
import shutil
from pathlib import Path

import pytest

from fatsqsh.cache.checksum import hash_in_parallel
from fatsqsh.core.files import remove_tree
from fatsqsh.squashfs.superblock import PAGE
from tests.support.driver import WITH_A_LAYER

ONE_STRIPE = "stripe_count:  1 stripe_size:   1048576 pattern:       raid0 stripe_offset: -1"


def test_parts_that_are_hashed_in_parallel_cover_the_range(tmp_dir):
    data = random.Random(1).randbytes(1000) * 34_000
    (tmp_dir / "file").write_bytes(data)
    with open(tmp_dir / "file", "rb") as file:
        parts = hash_in_parallel(file.fileno(), 7, len(data) - 9)
    pieces = [data[part.offset : part.offset + part.length] for part in parts]
    assert hashlib.sha256(b"".join(pieces)).digest() == hashlib.sha256(data[7:-2]).digest()
    assert [part.sha256 for part in parts] == [hashlib.sha256(one).hexdigest() for one in pieces]


def fake_lfs(fat, of_the_cache, of_tmp):
    """Returns the file that gets a line for each `lfs setstripe`."""
    asked = fat.write("asked", "")
    script = f"""for last; do :; done
    case $1:$last in
        getstripe:*/tmp) echo '{of_tmp}' ;;
        getstripe:*) echo '{of_the_cache}' ;;
        *) echo "$@" >>{asked}; set -C; : >"$last" ;;
    esac"""
    fat.fake("lfs", script)
    return asked


def test_an_image_is_striped_before_it_is_written(fat, small_base):
    asked = fake_lfs(fat, ONE_STRIPE, "stripe_count:  0 stripe_size:   0 stripe_offset: -1")
    fat.cache.mkdir(0o750)
    image = fat.built().image
    assert asked.read_text().startswith("setstripe -E ")
    assert f" {fat.cache}/tmp/" in asked.read_text()
    assert os.stat(image).st_mode & 0o777 == 0o440
    fat.fake("lfs", "echo not Lustre >&2; exit 25")
    assert "Lustre" not in fat.built("--refresh").stderr


@pytest.mark.parametrize(
    "layout", [ONE_STRIPE.replace("1", "8", 1), f"{ONE_STRIPE} pool: flash", "lcm_entry_count: 2"]
)
def test_a_layout_that_the_admin_set_on_the_cache_is_kept(fat, small_base, layout):
    asked = fake_lfs(fat, layout, of_tmp=layout)
    fat.built()
    assert asked.read_text() == ""
    fake_lfs(fat, layout, of_tmp=ONE_STRIPE)
    fat.built("--refresh")
    assert asked.read_text().startswith(f"setstripe --copy={fat.cache} ")


@pytest.mark.parametrize("kind", ["--method=auto", "--method=plain", "--layered"])
def test_what_is_cut_short_as_it_is_packed_is_never_published(fat, small_base, kind):
    """A network file system may lose writes, and tell the program that made them nothing."""
    lose_the_end = '[ "$1" = -version ] || truncate --size=200 "$2"'
    fat.fake("mksquashfs", f'{shutil.which("mksquashfs")} "$@" || exit; {lose_the_end}')
    assert "cut short" in fat.fallback("filesystem", kind).reason
    assert not list(fat.cache.rglob("*.sqsh"))


def test_a_graft_that_loses_its_end_is_not_published(fat, small_base):
    calls = [line.split()[0] for line in fat.calls_on_cache("build")]
    # The superblock is written last, and then the image is sealed.
    superblock = calls[: calls.index("ftruncate")].count("pwrite") - 1
    remove_tree(fat.cache)
    build = fat.paused("^pwrite ", "build", faults={"nth": superblock})
    (staged,) = fat.cache.glob("tmp/*")
    os.truncate(staged, staged.stat().st_size - PAGE)
    assert build.resume().cause == "filesystem"
    assert "cut short" in build.reason
    assert not list(fat.cache.rglob("*.sqsh"))


def test_without_hard_links_a_replaced_image_is_still_held_for_its_pin(fat, small_base):
    no_links = {"at": "^link ", "do": "EPERM", "always": True}
    first = fat.built(faults=no_links)
    content = Path(first.image).read_bytes()
    fat("pin", first.key, "--name=paper")
    fat.built("--refresh", faults=no_links)
    fat.age(8)
    fat("prune")
    assert Path(fat("lookup", "--key=paper").image).read_bytes() == content


def test_a_large_stamp_loses_nothing_of_what_a_job_needs(fat, small_base):
    fat.recipe(WITH_A_LAYER + f'[job-env]\nLONG = "{"x" * 70_000}"')
    key = fat.built().key
    script = fat("lookup", "--key", key, FATSQSH_RECIPE=None).env["FATSQSH_SCRIPT"]
    assert "x" * 70_000 in script
