"""Whatever is wrong, the job gets the base and a reason, and nothing is published."""

import os
import socket
from pathlib import Path

import pytest

from tests.support import artifacts
from tests.support.artifacts import project


def assert_nothing_published(fat):
    files = fat.files()
    assert not [name for name in files if name.startswith(("fat-", "tmp/", "held/"))]
    assert not [name for name in files if "claim" in name]
    assert not list(fat.work.glob("*"))


@pytest.mark.parametrize(
    "damage, named",
    [
        (None, "No such file"),
        (lambda data: data[:-9000], "cut short"),
        (lambda data: b"text", "not a squashfs"),
    ],
)
def test_a_missing_or_damaged_base(fat, base, damage, named):
    path = fat.tmp_dir / "bad.sqsh"
    if damage:
        path.write_bytes(damage(base.read_bytes()))
    answer = fat.fallback("base", "--base", path)
    assert named in answer.reason
    assert answer.image == str(path)
    assert_nothing_published(fat)


def test_a_base_with_damaged_tables(fat, base):
    data = base.read_bytes()
    damaged = data[:-40_000] + b"\xaa" * 30_000 + data[-10_000:]
    fat.fallback("base", "--base", fat.write("bad.sqsh", damaged))
    assert_nothing_published(fat)


def test_a_base_without_python(fat, base, tmp_dir):
    changed = artifacts.changed_base(base, tmp_dir / "b.sqsh", "rm usr/bin/python3")
    answer = fat.fallback("base", "--base", changed)
    assert "no python3" in answer.reason


def test_a_base_for_another_architecture(fat, base, tmp_dir):
    # Byte 18 of an ELF file names its machine.
    as_s390x = r"printf '\026\0' | dd of=usr/bin/dash bs=1 seek=18 conv=notrunc 2>/dev/null"
    changed = artifacts.changed_base(base, tmp_dir / "b.sqsh", as_s390x)
    assert "s390x" in fat.fallback("architecture", "--base", changed).reason


@pytest.mark.parametrize(
    "content, cause, named",
    [
        (None, "download", "404"),
        (b"<!DOCTYPE html><title>Sign in</title>", "tarball", "login page"),
        (b"", "tarball", "empty"),
        (artifacts.tarball({"a": os.urandom(90_000)})[:50_000], "tarball", "cut short"),
        ({"README": "x"}, "recipe", "no requirements.txt"),
        (
            {"a/requirements.txt": "", "b/requirements.txt": ""},
            "recipe",
            "a/requirements.txt and b/requirements.txt",
        ),
        ({"app-1-py3-none-any.whl": "text"}, "tarball", "cannot be read"),
    ],
    ids=["404", "login page", "empty", "cut short", "nothing to install", "two files", "bad wheel"],
)
def test_a_bad_tarball(fat, web, content, cause, named):
    fat.recipe(None)
    url = f"{web.url}/none"
    if content is not None:
        url = web.put("app.tar.gz", content)
    assert named in fat.fallback(cause, "--tarball", url).reason
    assert_nothing_published(fat)


def test_a_glob_that_matches_nothing(fat):
    fat.recipe('[install]\nwheels = ["dist/*.whl"]')
    assert "'dist/*.whl' matches no file" in fat.fallback("recipe").reason


def test_a_failing_pip_shows_the_step_its_last_lines_and_the_log(fat, web, app):
    url = web.put("bad.tar.gz", project(requirements="absent"))
    answer = fat.fallback("recipe", "--tarball", url)
    assert "step requirements" in answer.reason
    assert "No matching distribution found for absent" in answer.stderr
    assert f"full log: {answer.log}" in answer.stderr
    assert "absent" in Path(answer.log).read_text()
    assert_nothing_published(fat)


@pytest.mark.stress
def test_a_failing_check_is_remembered_for_a_while(fat, base):
    fat.recipe('[install]\nfinish = ["true"]\ncheck = ["echo not yet; false"]')
    assert "step check" in fat.fallback("recipe").reason
    assert_nothing_published(fat)
    again = fat.fallback("remembered")
    assert "not yet" in again.stderr
    assert "building" not in again.stderr
    assert again.image == str(base)
    assert fat("build", "--strict").code == 1
    fat.fallback("recipe", "--refresh")
    fat.age(1)
    fat.fallback("recipe")


def test_a_failed_download_is_not_remembered(fat, small_base, web):
    fat.fallback("download", "--tarball", f"{web.url}/late.tar.gz")
    fat.built("--tarball", web.put("late.tar.gz", {"App/note": "one"}))


def test_a_step_that_is_killed_is_not_remembered(fat):
    fat.recipe('[install]\nfinish = ["kill -9 $$"]')
    fat.fallback("signal")
    fat.fallback("signal")


def test_a_cache_that_cannot_be_made(fat):
    assert "/proc/none" in fat.fallback("filesystem", "--cache-dir", "/proc/none").reason
    fat.fallback("filesystem", "--cache-dir", fat.write("a-file", ""))


def test_a_read_only_cache_serves_hits(fat, small_base, sandbox):
    fat.built()
    sandbox.run("mount", "--bind", "-o", "ro", fat.cache, fat.cache)
    assert fat("lookup").status == "hit"
    assert fat("build").status == "hit"
    assert "Read-only" in fat.fallback("filesystem", "--tarball-id", "other").reason


def test_a_build_that_would_not_fit_falls_back_before_it_starts(fat, sandbox):
    sandbox.mount("tmpfs", fat.cache, "size=4m,mode=755")
    answer = fat.fallback("space")
    assert "would not fit" in answer.reason
    assert str(fat.cache) in answer.reason
    assert "copy base" not in answer.stderr


@pytest.mark.parametrize("method", ["graft", "plain"])
def test_scratch_fills_up_during_a_build(fat, sandbox, base, method):
    sandbox.mount("tmpfs", fat.cache, f"size={base.stat().st_size + (4 << 20)},mode=755")
    fat.tarball({"App/note": "one", "App/large": os.urandom(9 << 20)})
    assert str(fat.cache) in fat.fallback("space", "--method", method).reason
    fat.cache = sandbox.view(fat.cache)
    assert_nothing_published(fat)
    assert not list(fat.cache.rglob("*.failed"))


def test_a_damaged_image_is_a_miss_and_is_built_again(fat, small_base):
    image = Path(fat.built().image)
    for keep in (image.stat().st_size - 100, image.stat().st_size // 2, 0):
        image.chmod(0o644)
        os.truncate(image, keep)
        assert fat("lookup").status == "miss"
        assert artifacts.read(fat.built().image, "note") == "one"


def test_a_fallback_runs_the_checks_and_keeps_nothing_of_them(fat):
    fat.recipe(
        """[install]
        finish = ["true"]
        check = ["touch /made /etc/made made", "test $OK"]
        pass-env = ["OK"]"""
    )
    show = [
        "--cache-dir=/proc/none",
        "--",
        "ls",
        "/made",
        "/etc/made",
        "/opt/src/made",
        "/opt/src/App",
    ]
    assert fat("run", *show, OK=1).stdout == "/opt/src/App:\nnote\n"
    job = fat("run", *show)
    assert job.code != 0
    assert job.stdout == ""
    assert "step check: `test $OK` failed" in job.stderr


@pytest.mark.parametrize("installer", ["pip", "uv"])
@pytest.mark.stress
def test_an_index_that_refuses_the_connection_is_not_the_recipes_fault(fat, installer):
    fat.recipe(f'[install]\ninstaller = "{installer}"\npackages = ["left"]')
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        index = f"http://127.0.0.1:{closed.getsockname()[1]}/simple"
        fat.env |= {"PIP_RETRIES": 0, "UV_HTTP_RETRIES": 0}
        fat.fallback("download", PIP_NO_INDEX=None, PIP_INDEX_URL=index)
    assert not list(fat.cache.glob("logs/*.failed"))


@pytest.mark.parametrize("then", ["cat /etc/shells", "cat /etc/shells || true"])
def test_a_squashfuse_that_is_killed_is_not_the_recipes_fault(fat, sandbox, then):
    gate = fat.write("gate/closed", "")
    wait = "echo waiting; while [ -e $PIP_FIND_LINKS/closed ]; do :; done"
    fat.recipe(f'[[step]]\nrun = ["{wait}; {then}"]')
    call = fat.start("build", "--verbose", PIP_FIND_LINKS=gate.parent).wait_for("| waiting")
    (driver,) = sandbox.run("pgrep", "squashfuse").split()
    sandbox.run("kill", "-KILL", driver)
    gate.unlink()
    assert call.wait().cause == "runtime", call
    assert not list(fat.cache.glob("logs/*.failed"))
    assert not list(fat.cache.glob("deps/*"))
