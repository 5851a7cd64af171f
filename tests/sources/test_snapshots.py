"""A checkout's snapshot: what it holds, and what damage does."""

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


def test_a_snapshot_is_listed_leased_and_pruned(fat, small_base, checkout):
    key = fat("lookup").key
    assert [snapshot["key"] for snapshot in fat("list").snapshots] == [key]
    assert "snapshot only" in fat.text("list").stdout
    fat("lookup", SLURM_JOB_ID=7, SLURM_CLUSTER_NAME="elsewhere")
    fat.age(days=10)
    assert [item["kind"] for item in fat("prune").spared] == ["source"]
    for lease in fat.cache.glob("used/*.lease.*"):
        lease.unlink()
    assert [item["name"] for item in fat("prune").removed] == [f"source-{key}"]


@pytest.mark.parametrize("kind", ["--layered", "--no-layered"])
def test_a_build_removes_its_snapshot_and_a_hit_makes_none(fat, small_base, checkout, kind):
    fat.built(kind)
    for command in ("build", "lookup", "install-script"):
        assert fat(command, kind).code == 0
    assert not [name for name in fat.files() if "source" in name]


def test_without_a_snapshot_a_fallback_runs_the_checkout_of_its_call_or_nothing(fat, checkout):
    answer = fat("lookup", NO_CACHE)
    checkout.write({"job.out": "a file that the job itself makes"})
    job = [*answer.command, "cat", "/note"]
    assert fat.spawn(*job, **answer.env).wait().stdout == "one"
    checkout.write({"App/note": "two"})
    refused = fat.spawn(*job, **answer.env).wait()
    assert (refused.code, refused.stdout) == (1, "")
    assert "App/note in the checkout" in refused.stderr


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


def test_a_build_reads_the_checkout_in_place_of_a_damaged_snapshot(fat, small_base, checkout):
    fat("lookup")
    damage_the_snapshot(fat)
    assert read(fat.built().image, "note") == "one"


def test_a_fallback_does_so_too(fat, checkout):
    fat("lookup")
    damage_the_snapshot(fat)
    job = fat.text("enter", "--", "cat", "/note")
    assert job.stdout == "one", job
    assert "is damaged" in job.stderr
