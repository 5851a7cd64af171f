"""Programs that researchers run work on a read-only image, as an ordinary user."""

import os
import shutil

import pytest

from scripts.debian import debian_base
from tests.support import real
from tests.support.accounts import USERS, as_user
from tests.support.checkouts import Checkout
from tests.support.driver import BIN

TEST = """
import getpass, os, pwd, subprocess
import matplotlib.pyplot as plot

def test_it(tmp_path):
    plot.plot([1, 2])
    plot.savefig("runs/plot.png")
    assert getpass.getuser() == pwd.getpwuid(os.getuid()).pw_name == "first"
    subprocess.run(["mktemp"], check=True)
"""
PROJECT = '[project]\nname = "app"\nversion = "1"\ndependencies = ["absent"]\n'


@pytest.mark.stress
@pytest.mark.on_disk
def test_pytest_matplotlib_and_uv_in_a_frozen_checkout(fat, users, runtime):
    files = {"App/note": "", "test_it.py": TEST, "pyproject.toml": PROJECT, ".gitignore": "runs/"}
    checkout = Checkout(fat, files).use()
    runs = checkout.path / "runs"
    runs.mkdir()
    os.chown(runs, USERS["first"], -1)
    programs = fat.write("programs/mount point", "").parent  # the user may not reach build/
    fat.sandbox.run("mount", "--bind", real.programs(), programs)
    fat.env["FATSQSH_BASE"] = shutil.copy(debian_base(), fat.tmp_dir)
    uv = shutil.copy(BIN / "uv", fat.tmp_dir)
    given = [f"--mount={programs}:/programs:ro", "--env=PYTHONPATH=/programs"]
    command = [uv, "run", "python", "-m", "pytest", "-q", "--junitxml=runs/results.xml"]
    job = fat("run", "--no-live", *given, "--", *command, prefix=as_user("first"))
    assert "1 passed" in job.stdout, job
    assert "MPLCONFIGDIR" not in job.stdout + job.stderr  # it has found a home for its fonts
    assert sorted(path.name for path in runs.iterdir()) == ["plot.png", "results.xml"]
