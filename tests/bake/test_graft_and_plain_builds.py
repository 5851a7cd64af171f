"""A graft gives the image that the plain build gives, which takes over where a graft cannot."""

import json
import re
import stat
from pathlib import Path

import pytest

from tests.support import artifacts
from tests.support.artifacts import read, unpack
from tests.support.trees import snapshot


def comparable(tree):
    """Leaves out times, and the content of bytecode, which holds the time of its source."""
    result = {}
    for name, facts in tree.items():
        content = facts.content
        if name.endswith(b".pyc"):
            content = None
        result[name] = (facts.mode, facts.owner, content)
    return result


@pytest.mark.stress
def test_a_graft_equals_the_plain_build(fat, web, app, runtime, tmp_dir):
    fat.recipe("""[install]
        setup = [
            "rm -r /etc/apt /etc/ssl /etc/debian_version",
            "mkdir /etc/apt /etc/debian_version; echo 1 >/etc/ssl",
        ]
        finish = [
            "echo 2 >/etc/apt/new; ln /etc/apt/new /linked; ln -s nowhere /dangling; mkfifo /fifo",
            "rm -r /etc/debian_version /etc/pam.d",
            "chmod 600 /etc/issue; mv /etc/profile /etc/moved",
        ]
        check = ["touch /checked"]""")
    trees = {}
    for method in ("graft", "plain"):
        answer = fat.built("--method", method, "--refresh")
        assert fat.manifest(answer)["method"] == method
        assert f"method: {method}" in fat("show", answer.key, "--log").log
        trees[method] = comparable(snapshot(unpack(answer.image, tmp_dir / method)))
    assert trees["graft"] == trees["plain"]
    names = trees["graft"].keys()
    assert any(b"left/__pycache__/" in name for name in names)
    assert b"linked" in names
    assert not {b"checked", b".lock", b"etc/pam.d", b"etc/apt/sources.list"} & names


def test_a_fat_image_can_be_the_base_of_another(fat):
    first = fat.built()
    fat.recipe('[install]\nfinish = ["cat /note /note > /twice"]')
    second = fat.built("--base", first.image)
    assert read(second.image, "twice") == "oneone"
    assert fat("verify", "--deep").code == 0


def test_a_base_that_cannot_be_grafted_is_built_the_plain_way(fat, base, tmp_dir):
    lzma = artifacts.changed_base(base, tmp_dir / "lzma.sqsh", ":", "-comp", "lzma", "-noD", "-noF")
    answer = fat.built("--base", lzma)
    assert "lzma" in fat.manifest(answer)["method-reason"]
    assert "plain way" in answer.stderr
    assert read(answer.image, "note") == "one"


def test_a_rename_across_devices_is_built_the_plain_way(fat):
    rename = '''python3 -c "import os; os.rename('/etc/apt', '/etc/moved')"'''
    fat.recipe(f"[install]\nfinish = {json.dumps([rename])}")
    answer = fat.built()
    assert "renamed a directory" in fat.manifest(answer)["method-reason"]


def test_an_image_is_read_only_and_has_no_devices(fat, base, tmp_dir, runtime):
    devices = ["-all-root", "-comp", "lz4", "-p", "dev d 755 0 0", "-p", "dev/null c 666 0 0 1 3"]
    with_devices = artifacts.changed_base(base, tmp_dir / "devices.sqsh", ":", *devices)
    for method in ("graft", "plain"):
        image = Path(fat.built("--base", with_devices, "--method", method, "--refresh").image)
        assert stat.S_IMODE(image.stat().st_mode) == 0o444
        listing = fat.spawn("unsquashfs", "-ll", image).wait().stdout
        assert not re.search(r"^c", listing, re.MULTILINE)
