"""A checkout's key and snapshot: what git would miss, damage, and who may read them."""

import stat

import pytest

from tests.support.accounts import USERS, as_user, give_to_group
from tests.support.artifacts import read
from tests.support.checkouts import Checkout
from tests.support.driver import QUICK
from tests.test_sources import key_of, key_without_git

FILES = {"App/note": "one", "pkg/b.py": "lower"}


@pytest.fixture
def checkout(fat):
    return Checkout(fat, FILES).use()


@pytest.mark.parametrize("change", ["a new file", "a renamed directory"])
def test_a_name_that_differs_only_in_case_counts(checkout, change):
    checkout.git("config", "core.ignoreCase", "true")
    before = key_of(checkout.path)
    if change == "a new file":
        checkout.write({"pkg/B.py": "upper"})
    else:
        (checkout.path / "pkg").rename(checkout.path / "Pkg")
    assert key_of(checkout.path) == key_without_git(checkout.path) != before


@pytest.mark.parametrize("directory, mode", [("pkg", 0o644), ("pkg", 0o311), ("new", 0o644)])
@pytest.mark.sampled
def test_a_directory_that_cannot_be_searched_is_named(fat, users, checkout, directory, mode):
    checkout.write({f"{directory}/b.py": "edited"})
    fat.spawn("chown", "-R", USERS["first"], checkout.path).wait()
    (checkout.path / directory).chmod(mode)
    answer = fat("key", prefix=as_user("first"))
    assert answer.code == 2, answer
    assert f"cannot read {checkout.path}/{directory}" in answer.stderr


def damage_the_snapshot(fat):
    (snapshot,) = fat.cache.glob("sources/*")
    snapshot.write_bytes(snapshot.read_bytes().replace(b"one\0", b"two\0"))


def test_a_build_stores_a_damaged_snapshot_anew(fat, checkout):
    fat("lookup")
    damage_the_snapshot(fat)
    assert read(fat.built().image, "note") == "one"


def test_a_fallback_refuses_a_damaged_snapshot(fat, checkout):
    fat("lookup")
    damage_the_snapshot(fat)
    job = fat.text("enter", "--", "cat", "/note")
    assert job.code != 0
    assert "snapshot" in job.stderr
    assert "is damaged" in job.stderr


def readable_by_others(fat):
    files = [name for name in fat.files() if not name.startswith(("used/", "locks/"))]
    return [name for name in files if (fat.cache / name).stat().st_mode & stat.S_IROTH]


@pytest.mark.parametrize("private, mode", [("creds.txt", 0o600), (".", 0o700), ("pkg", 0o750)])
@pytest.mark.sampled
def test_what_others_cannot_read_in_a_checkout_they_cannot_read_in_the_cache(
    fat, users, checkout, private, mode
):
    give_to_group(fat.cache, 0o2775)
    fat.recipe(QUICK + '[[step]]\nrun = ["cp creds.txt /copy"]\ninputs = ["creds.txt"]')
    checkout.write({"creds.txt": "a password"})
    (checkout.path / private).chmod(mode)
    answer = fat.built("--layered")
    fat.built()
    assert ("storing creds.txt in the cache" in answer.stderr) == (private == "creds.txt")
    assert readable_by_others(fat) == []
    assert fat("verify", "--deep", prefix=as_user("second")).damaged == 0

    (checkout.path / private).chmod(0o755)
    checkout.write({"App/note": "two"})
    for layer in fat.built("--layered").layers[1:]:
        assert layer.removeprefix(f"{fat.cache}/") in readable_by_others(fat)
