"""A checkout's snapshot: what it holds, and what damage does."""

from pathlib import Path

import pytest

from tests.support import artifacts
from tests.support.agreement import DESCRIBE
from tests.support.artifacts import read
from tests.support.checkouts import FILES, Checkout
from tests.support.driver import NO_CACHE
from tests.support.projects import BACKEND, static_project


@pytest.mark.stress
def test_a_project_and_packages_are_the_same_on_a_hit_and_on_a_fallback(fat, web):
    web.put(*BACKEND)
    fat.recipe(None)
    files = static_project(".", requires=["left"]) | FILES | {"requirements.txt": "right"}
    checkout = Checkout(fat, files).use()
    checkout.write({"secret.log": "", "run.sh": "", "é " + "long" * 40: ""})
    (checkout.path / "run.sh").chmod(0o700)
    (checkout.path / "link").symlink_to("App/note")
    words = ["--package=extra", "--", "python3", "-B", "-c", DESCRIBE, "."]
    hit = fat("run", "--strict", *words)
    assert hit.code == 0, hit
    assert fat("run", NO_CACHE, *words).json == hit.json
    assert {"app", "left", "right", "extra"} <= dict(hit.packages).keys()
    assert "App/note" in hit.files
    assert "secret.log" not in hit.files


def test_what_is_built_is_what_the_key_stands_for(fat, small_base, checkout):
    build = fat.paused("open.*claim", "build")
    checkout.write({"App/note": "two"})
    assert artifacts.read(build.resume().image, "note") == "one"


def test_a_change_before_the_snapshot_is_taken_builds_nothing(fat, small_base, checkout):
    build = fat.paused("open.*tmp/file", "build")
    checkout.write({"App/note": "two"})
    assert build.resume().cause == "changed"
    assert fat("list").snapshots == []


def test_a_log_that_grows_in_the_checkout_does_not_stop_the_build(fat, small_base, checkout):
    checkout.write({"job.txt": "begun"})
    build = fat.paused("open.*tmp/file", "build")
    checkout.write({"job.txt": "begun, and more"})
    assert artifacts.read(build.resume().image, "opt/src/job.txt") == "begun"


def test_a_snapshot_is_listed_leased_and_pruned_and_a_hit_makes_none(fat, small_base, checkout):
    key = fat.built().key
    (snapshot,) = fat("list").snapshots
    assert "checkout/" in fat.text("list").stdout
    fat("lease", key, "--job=7", "--cluster=elsewhere")
    fat.age(days=10)
    assert {item["kind"] for item in fat("prune").spared} == {"image", "source"}
    for lease in fat.cache.glob("used/*.lease.*"):
        lease.unlink()
    assert fat("lookup").status == "hit"
    assert [item["name"] for item in fat("prune").removed] == [f"source-{key}"]
    for command in ("build", "lookup", "install-script"):
        fat(command)
    assert not Path(snapshot["path"]).exists()


def test_the_install_script_finds_the_snapshot_or_else_the_directory(fat, checkout):
    fat.write("script/install.sh", fat("install-script").stdout)
    checkout.write({"App/note": "two", "a.log": ""})
    fat.recipe("[install]\nfinish = ['true']")
    job = ["--mount=script:/script", "--", "sh", "-c", ". /script/install.sh; cat /note"]
    for mount, note in ((fat.cache, "one"), (checkout.path, "two")):
        done = fat("run", "--source=", "--tarball=app.tar.gz", f"--mount={mount}", *job)
        assert done.stdout == note, done


def test_show_lists_the_layers_and_explain_names_the_step(fat, checkout):
    steps = '[[step]]\nrun = ["true"]\n[[step]]\nrun = ["echo {}"]'
    fat.recipe(steps.format("one"))
    key = fat.built().key
    assert fat.text("show", key).stdout.split("LAYER OF")[1].count("built") == 2
    fat.recipe(steps.format("two"))
    moved = checkout.path.rename(fat.tmp_dir / "moved")
    differences = fat("explain", f"--source={moved}").nearest["differences"]
    assert [difference["name"] for difference in differences] == ["recipe step 2 run"]


def damage_the_snapshot(fat):
    (snapshot,) = fat.cache.glob("sources/*")
    snapshot.write_bytes(snapshot.read_bytes().replace(b"one\0", b"two\0"))


def test_a_build_stores_a_damaged_snapshot_anew(fat, small_base, checkout):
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
