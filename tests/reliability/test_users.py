"""Two accounts on one cache."""

import shutil
from pathlib import Path

import pytest

from tests.support.accounts import USERS, as_user, give_to_group
from tests.support.driver import QUICK

pytestmark = pytest.mark.usefixtures("users")
FIRST, SECOND = {"prefix": as_user("first", umask="077")}, {"prefix": as_user("second")}


@pytest.mark.parametrize("mode", [0o2770, 0o770])
def test_a_group_shares_everything_whatever_the_umask(fat, mode):
    give_to_group(fat.cache, mode)
    fat.recipe(QUICK + 'setup = ["true"]')
    key = fat.built(**FIRST).key
    fat("pin", key, **FIRST)
    fat.age(8)
    assert (
        fat("lookup", **SECOND).status == "hit"
        and (fat.cache / "used" / key).stat().st_uid == USERS["second"]
    )
    assert fat.manifest(fat.built("--tarball-id", "next", "--deps-max-age", "9d", **SECOND))[
        "layer"
    ]["reused"]
    fat.built("--refresh", **SECOND)
    assert fat("unpin", key, **SECOND).code == fat("verify", "--deep", **FIRST).code == 0
    assert fat("stats", **SECOND).builds == 3
    fat.age(8)
    assert fat("prune", **SECOND).code == 0 and fat.files() == []


def test_a_reader_who_cannot_write_gets_hits(fat):
    fat.cache.chmod(0o755)
    fat.built()
    assert fat("build", **SECOND).status == "hit"
    assert (
        "Permission denied" in fat.fallback("filesystem", "--tarball-id", "other", **SECOND).reason
    )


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
