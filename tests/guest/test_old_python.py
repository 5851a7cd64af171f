"""The guest runs on the image's own Python, which may be as old as 3.8."""

import os
import shutil

import pytest

from tests.support.driver import BUILDS_ON_NODE
from tests.support.old_python import base_with, find_python38

VERSIONS = """
import app, left, platform, right
print(*platform.python_version_tuple()[:2], app.VERSION, left.VERSION, right.VERSION)
"""


@pytest.fixture
def old_base(fat, tmp_dir):
    python = find_python38()
    if python is None:
        reason = "no Python 3.8: install micromamba and run `make test`, or put python3.8 on PATH"
        if os.environ.get("CI") == "true":
            pytest.fail(reason)
        pytest.skip(reason)
    fat.env["FATSQSH_BASE"] = shutil.copy(base_with(python), tmp_dir / "old.sqsh")


def test_a_build_installs_a_project(fat, app, old_base):
    packages = fat.manifest(fat.built())["packages"]
    assert packages.items() >= {"app": "1.0", "left": "1.0", "right": "2.0"}.items()
    job = fat("run", "--strict", "--", "python3", "-c", VERSIONS)
    assert job.stdout == "3 8 1.0 1.0 2.0\n", job
    assert BUILDS_ON_NODE not in job.stderr


def test_a_source_in_tmp_is_put_in_place(fat, old_base):
    fat.recipe('[install]\nsource-dir = "/tmp/my source"\nfinish = ["true"]')
    job = fat("run", "--strict", "--", "cat", "/tmp/my source/App/note")
    assert job.stdout == "one", job
