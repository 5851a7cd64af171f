"""`list`, `show` and `diff`, also on a cache that is damaged or absent."""

import os
import shutil
from pathlib import Path

import pytest

from tests.support.artifacts import project


@pytest.mark.stress
def test_list_show_and_diff(fat, web, app, base):
    first = fat.built()
    second = fat.built("--tarball", web.put("next.tar.gz", project("2.0", "extra", ["right<2"])))
    fat("pin", first.key[:6])
    running = fat.paused("^fchmod", "build", "--tarball-id", "third", SLURM_JOB_ID=41)
    listed = fat("list")
    assert [(one["key"], one["base"], one["pinned"]) for one in listed.images] == [
        (second.key, str(base), False),
        (first.key, str(base), True),
    ]
    assert [(one["host"], one["job"]) for one in listed.builds] == [(os.uname().nodename, "41")]
    table = fat.text("list").stdout
    for word in (first.key, "next.tar.gz", "pinned", "BUILDING", "41"):
        assert word in table
    running.resume()

    assert fat("show", first.image).packages["left"] == "1.0"
    shown = fat.text("show", first.key[:7]).stdout
    for word in (f"{web.url}/app.tar.gz", "tarball sha256", "requirements", "left "):
        assert word in shown
    assert "Successfully installed" in fat.text("show", first.key, "--log").stdout

    diff = fat("diff", first.key, second.key)
    changes = {
        "app": ("1.0", "2.0"),
        "extra": (None, "1.0"),
        "left": ("1.0", None),
        "right": ("2.0", "1.0"),
    }
    assert {one["name"]: (one["old"], one["new"]) for one in diff.packages} == changes
    assert [one["name"] for one in diff.inputs] == ["tarball", "tarball sha256"]
    assert "packages are the same" in fat.text("diff", first.key, first.key).stdout


def test_keys_that_are_unknown_ambiguous_or_not_keys(fat, base):
    fat.cache.mkdir()
    for key in ("aa" + "0" * 14, "ab" + "0" * 14):
        shutil.copy(base, fat.cache / f"fat-{key}.sqsh")
    for key, code, named in (
        ("a", 2, "begins 2 keys"),
        ("../x", 2, "not a key"),
        ("f", 1, "no image"),
    ):
        answer = fat("show", key)
        assert answer.code == code
        assert named in answer.stderr
    assert fat("show", "aa").size == base.stat().st_size
    assert "gone or damaged" in fat("diff", "aa", "ab").stderr


@pytest.mark.parametrize(
    "text", ["", "[]", '{"inputs": 1, "packages": [], "steps": null, "layer": 2}', "\0\xff"]
)
def test_every_operation_survives_a_damaged_manifest(fat, copy_of_built, text):
    answer = copy_of_built()
    Path(answer.image).with_suffix(".json").write_text(text)
    for words in (
        ["list"],
        ["show", answer.key],
        ["stats"],
        ["verify", "--deep"],
        ["explain", "--arch=s390x"],
    ):
        assert fat.text(*words).code == 0


def test_operations_on_a_cache_that_does_not_exist(fat):
    for command in ("list", "stats", "verify", "prune", "explain"):
        done = fat(command)
        assert done.code == 0
        assert done.json
        assert "no cache" in done.stderr
    assert not fat.cache.exists()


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


def test_a_job_leads_to_its_key_and_a_key_has_one_row(fat, small_base):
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
