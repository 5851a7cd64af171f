"""Two accounts on one cache."""

import shutil
from pathlib import Path

import pytest

from tests.support.accounts import USERS, as_user, give_to_group
from tests.support.driver import QUICK
from tests.support.marks import first_is_quick

pytestmark = pytest.mark.usefixtures("users")
FIRST = {"prefix": as_user("first", umask="077")}
SECOND = {"prefix": as_user("second")}


@pytest.mark.parametrize("mode", first_is_quick([0o2770, 0o770]))
def test_a_group_shares_everything_whatever_the_umask(fat, mode):
    give_to_group(fat.cache, mode)
    fat.recipe(QUICK + 'setup = ["true"]')
    key = fat.built(**FIRST).key
    fat("pin", key, **FIRST)
    fat.age(8)
    assert fat("lookup", **SECOND).status == "hit"
    assert (fat.cache / "used" / key).stat().st_uid == USERS["second"]
    next_image = fat.built("--tarball-id", "next", "--deps-max-age", "9d", **SECOND)
    assert fat.manifest(next_image)["layer"]["reused"]
    fat.built("--refresh", **SECOND)
    assert fat("unpin", key, **SECOND).code == 0
    assert fat("verify", "--deep", **FIRST).code == 0
    assert fat("stats", **SECOND).builds == 3
    fat.age(8)
    assert fat("prune", **SECOND).code == 0
    assert fat.files() == []


def test_a_reader_who_cannot_write_gets_hits(fat):
    fat.cache.chmod(0o755)
    fat.built()
    assert fat("build", **SECOND).status == "hit"
    answer = fat.fallback("filesystem", "--tarball-id", "other", **SECOND)
    assert "Permission denied" in answer.reason


def test_a_flock_file_that_may_not_be_opened_fails_no_build(fat):
    give_to_group(fat.cache)
    key = fat("key").stdout.strip()
    flock = fat.write(f"cache/locks/{key}/flock", "")
    flock.chmod(0o600)
    give_to_group(flock.parent)
    fat.built(**SECOND)


def test_a_user_with_a_narrow_umask_who_is_killed_shuts_nobody_out(fat):
    give_to_group(fat.cache)
    kill = {"at": r"^rename directory\S+ locks$", "do": "kill"}
    fat("build", faults=kill, **FIRST)
    assert list(fat.cache.glob("directory.*"))
    fat.built(**SECOND)
    assert fat("prune", **SECOND).code == 0
    assert not list(fat.cache.glob("directory.*"))


@pytest.mark.stress
def test_in_a_world_writable_directory_nothing_of_another_user_is_served(fat):
    fat.cache.chmod(0o1777)
    theirs = Path(fat.built(**FIRST).image)
    shutil.copy(theirs, fat.cache)
    assert fat("lookup", **SECOND).status == "miss"

    mine = fat.cache / f"user-{USERS['second']}"
    shutil.rmtree(mine)
    for plant in (
        f"mkdir -m 777 {mine}; cp {theirs} {mine}",
        f"rm -r {mine}; ln -s {theirs.parent} {mine}",
    ):
        assert fat.shell(f"set -e; {plant}; chmod -R a+rX {mine}", **FIRST).code == 0
        assert fat("lookup", **SECOND).status == "fallback"
        assert "not a private directory" in fat.fallback("filesystem", **SECOND).reason
    mine.unlink()
    assert Path(fat.built(**SECOND).image).parent == mine
