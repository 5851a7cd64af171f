"""`--key`, pins and kept manifests: an image that can be started or built again later."""

import shutil

import pytest
from msgspec.structs import replace

from fatsqsh.cache.directory import Cache
from fatsqsh.cache.pins import add_pin, all_pins, remove_pins
from tests.support.artifacts import changed_base, project, wheel
from tests.support.driver import QUICK, WITH_A_LAYER

NO_REQUEST = dict.fromkeys(["FATSQSH_BASE", "FATSQSH_TARBALL", "FATSQSH_RECIPE"])
SHOW = ["--", "sh", "-c", "echo $SKIP_INSTALL $(cat /note) $COLOUR"]
KINDS = pytest.mark.parametrize("kind", ["--layered", "--no-layered"])


@KINDS
def test_a_key_starts_its_entry_with_no_other_option_and_no_server(fat, web, kind):
    fat.env["FATSQSH_TARBALL"] = web.put("app.tar.gz", {"App/note": "one"})
    fat.recipe(QUICK + 'source-dir = "/tmp/App"\n[job-env]\nCOLOUR = "red"')
    built = fat.built(kind)
    web.requests.clear()
    assert fat("run", "--key", built.key[:6], *SHOW, **NO_REQUEST).stdout == "1 one red\n"
    assert fat("lookup", "--key", built.key, **NO_REQUEST).image == built.image
    assert web.requests == []


@pytest.mark.parametrize("absent", ["0123456789abcdef", "01", "release"])
def test_a_key_that_misses_exits_with_1(fat, absent):
    for call in (fat("lookup", "--key", absent), fat("run", "--key", absent, *SHOW)):
        assert call.code == 1, call
        assert absent in call.stderr
    assert fat("lookup", FATSQSH_KEY=absent).status == "miss"


@KINDS
def test_a_pin_holds_its_build_when_the_url_and_the_base_change(fat, no_container, web, base, kind):
    own_base = fat.env["FATSQSH_BASE"] = shutil.copy(base, fat.tmp_dir / "base.sqsh")
    fat.env["FATSQSH_TARBALL"] = web.put("app.tar.gz", {"App/note": "one"})
    fat.recipe(WITH_A_LAYER)
    key = fat.built(kind).key
    pinned = fat("pin", key, "--name=v1.0", "--note=the paper")
    assert pinned.code == 0
    assert (f"copying {own_base}" in pinned.stderr) == (kind == "--layered")
    web.put("app.tar.gz", {"App/note": "two"})
    assert fat("run", kind, *SHOW).stdout == "1 two\n"
    assert "names another build" in fat("pin", key, "--name=v1.0").stderr

    changed_base(base, own_base, "rm usr/bin/cat")
    fat.age(200)
    fat("prune", "--max-size=0")
    assert fat("run", "--key=v1.0", *SHOW, **NO_REQUEST).stdout == "1 one\n"
    (pin,) = fat("list").pins
    assert (pin["name"], pin["note"], pin["build"]) == ("v1.0", "the paper", fat("show", "v1.0").id)

    fat("unpin", "v1.0")
    fat.age(200)
    fat("prune")
    assert fat.files() == []


@pytest.mark.stress
def test_a_manifest_outlives_its_image_by_90_days_and_builds_it_again(fat, app, web):
    direct = web.put(*wheel("direct"))
    fat.env["FATSQSH_TARBALL"] = web.put("app.tar.gz", project(requirements=f"left\n{direct}"))
    first = fat.built()
    packages = fat.manifest(first)["packages"]
    fat.age(8)
    fat("prune")
    fat.age(89)
    fat("prune")
    assert (fat("show", first.key).code, fat("show", first.key).packages) == (1, packages)
    lines = fat("show", first.key, "--format", "requirements").stdout
    wanted = [line for line in lines.splitlines() if not line.startswith("#")]
    assert wanted == [f"direct @ {direct}", "left==1.0", "right==2.0"]

    web.put(*wheel("right", "3.0"))
    again = fat.built("--requirements", fat.write("pinned.txt", lines))
    assert fat.manifest(again)["packages"] == packages
    fat.age(91, "manifests/*")
    fat("prune")
    assert fat("show", first.key, "--format", "requirements").code == 1


def as_another_users(fat):
    """Give all the pins so far to a user named alice."""
    cache = Cache(fat.cache)
    for pin in all_pins(cache):
        remove_pins(cache, pin.key, [pin])
        add_pin(cache, replace(pin, owner="alice"))


def pins(fat):
    return sorted((pin["owner"] == "alice", pin["name"]) for pin in fat("list").pins)


@KINDS
def test_two_users_pins_of_one_key_each_hold_their_build(fat, small_base, kind):
    fat.recipe(QUICK + 'setup = ["cat /proc/sys/kernel/random/uuid > /layer"]')
    key = fat.built(kind).key
    fat("pin", key)
    as_another_users(fat)
    hers = f"{key}.{fat('show', key).id}"
    fat.built(kind, "--refresh")
    fat("pin", key)
    mine = f"{key}.{fat('show', key).id}"
    fat.built(kind, "--refresh")

    def builds_left():
        fat.age(8)
        fat("prune", "--max-size=0")
        return [label for label in (hers, mine) if fat("lookup", "--key", label).code == 0]

    assert builds_left() == [hers, mine]
    assert f"alice pinned {key} as {hers}" in fat.text("list").stdout
    unpinned = fat("unpin", key)
    assert unpinned.pinned
    assert "stays pinned by alice" in unpinned.stderr
    assert builds_left() == [hers]
    assert "was pinned by alice" in fat("unpin", key).stderr
    assert builds_left() == []
    assert fat.files() == []


def test_a_name_that_two_users_gave_to_one_build_lasts_until_both_unpin(fat, small_base):
    key = fat.built().key
    fat("pin", key, "--name=paper")
    as_another_users(fat)
    fat("pin", key, "--name=paper")
    fat("pin", key, "--name=other")
    fat("unpin", "paper")
    assert pins(fat) == [(False, "other"), (True, "paper")]


def test_of_two_builds_that_take_one_name_at_once_the_first_keeps_it(fat, small_base):
    first, second = (fat.built("--tarball-id", name).key for name in "ab")
    slow = fat.paused("^rename tmp/file.* pins/", "pin", second, "--name=paper")
    assert fat("pin", first, "--name=paper").code == 0
    assert "names another build" in slow.resume().stderr
    assert fat("lookup", "--key=paper").key == first


def test_a_pin_that_is_made_while_the_last_one_is_taken_off_holds(fat, small_base):
    key = fat.built().key
    fat("pin", key)
    unpinning = fat.paused(r"^unlink used/.*\.pin", "unpin", key)
    fat("pin", key, "--name=paper")
    unpinning.resume()
    fat.age(8)
    fat("prune")
    assert fat("lookup", "--key=paper").status == "hit"


def test_a_pin_without_a_record_outlasts_a_named_pin_of_its_key(fat, small_base):
    key = fat.built().key
    fat.write(f"cache/used/{key}.pin", "")
    fat("pin", key, "--name=paper")
    fat("unpin", "paper")
    fat.age(8)
    fat("prune")
    assert fat("lookup").status == "hit"
