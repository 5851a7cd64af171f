"""`--key`, pins, kept manifests and owners: from a job to its image, and back."""

import shutil

import pytest

from tests.support.accounts import as_user
from tests.support.artifacts import changed_base, project, wheel
from tests.support.driver import QUICK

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
def test_a_pin_holds_its_build_when_the_url_and_the_base_change(fat, web, base, kind):
    own_base = fat.env["FATSQSH_BASE"] = shutil.copy(base, fat.tmp_dir / "base.sqsh")
    fat.env["FATSQSH_TARBALL"] = web.put("app.tar.gz", {"App/note": "one"})
    fat.recipe(QUICK + 'setup = ["touch /layer"]')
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


def test_a_failed_build_is_listed_and_leads_to_its_log(fat):
    fat.recipe('[install]\nfinish = ["test -e App/mended"]')
    failed = fat.fallback("recipe", "--tarball-id=x")
    (row,) = fat("list").failed
    assert (row["key"], row["log"], row["reason"]) == (failed.key, failed.log, failed.reason)
    assert f"{failed.key}  " in fat.text("list").stdout
    assert failed.log in fat.text("show", failed.key).stderr
    fat.tarball({"App/mended": ""})
    fat.built("--tarball-id=x")
    assert fat("list").failed == []


def test_a_job_leads_to_its_key_and_a_key_has_one_row(fat):
    array = {"SLURM_JOB_ID": 12, "SLURM_ARRAY_JOB_ID": 9, "SLURM_ARRAY_TASK_ID": 3}
    key = fat.built("--layered", **array).key
    fat.built()
    fat.built("--refresh")
    fat.built("--tarball-id=other", SLURM_JOB_ID=13)
    for job in ("12", "9", "9_3"):
        assert [use["key"] for use in fat("list", "--job", job).jobs] == [key]
    assert {image["key"] for image in fat("list", "--job=12").images} == {key}
    assert fat("list", "--job=14").code == 1
    assert fat.text("list").stdout.count(key) == 1


def test_space_is_counted_once_for_its_user_and_its_project(fat, users):
    fat.recipe(QUICK + 'setup = ["echo shared >/layer"]')
    keys = {}
    for user in ("first", "second"):
        fat.tarball({"App/note": user}, f"{user}s-1.2.tar.gz")
        keys[user] = fat.built("--layered", prefix=as_user(user)).key
    assert {image["owner"]: image["key"] for image in fat("list").images} == keys
    stats = fat("stats")
    assert set(stats.by_user) == {"first", "second"}
    assert set(stats.by_project) == {"firsts", "seconds", "(shared)"}
    assert stats.by_project["(shared)"] == stats.disk["deps"]
    assert sum(stats.by_user.values()) == sum(stats.by_project.values()) == sum(stats.disk.values())
    assert "second " in fat.text("stats", "--by", "user").stdout
    assert 'fatsqsh_user_bytes{user="first"}' in fat("stats", "--format", "prometheus").stdout

    fat("pin", keys["first"], prefix=as_user("first"))
    assert "pinned by first" in fat("unpin", keys["first"], prefix=as_user("second")).stderr
    assert "built by first" in fat("rm", keys["first"], prefix=as_user("second")).stderr
    assert "built by" not in fat("rm", keys["second"], prefix=as_user("second")).stderr


def test_prune_does_not_empty_the_cache_for_space_that_it_cannot_free(fat):
    old = fat.built("--tarball-id=old").key
    fat.age(8)
    young = fat.built().key
    fat.age(1, f"*{young}*")
    pruned = fat("prune", "--min-free=100%", "--strict")
    assert (pruned.code, pruned.out_of_reach) == (1, True)
    assert "out of reach" in pruned.stderr
    assert [row["name"] for row in pruned.removed if row["kind"] == "image"] == [old]
    assert fat("prune", "--min-free=100%", FATSQSH_STRICT=1).code == 0
    assert fat("prune", "--strict").code == 0
    assert fat("prune", "--strict", "--cache-dir=absent").code == 1
