"""Checkouts, packages alone and a store's header, through builder jobs and pyxis."""

import json
import shutil

import pytest

from tests.support import artifacts
from tests.support.checkouts import Checkout
from tests.support.cluster import NEEDS_PYXIS

pytestmark = NEEDS_PYXIS

LAUNCH = """
import json, os, subprocess, sys
answer = json.loads(sys.argv[1])
line = ["srun", *answer["srun_args"], *answer["command"], "cat", "/note"]
subprocess.run(line, env=os.environ | answer["env"], check=True)
"""


@pytest.mark.stress
def test_a_queued_builder_and_a_fallback_get_the_checkout_of_the_call(fat, cluster, web, installed):
    checkout = Checkout(fat, {"App/note": "one"}).use()
    requirements = fat.write("more.txt", "left ; os_name != '$HOME'")
    queued = fat("submit", "--no-wait", "--sbatch-arg=--hold", f"--requirements={requirements}")
    assert fat("list").snapshots[0]["leases"][0]["job"] == queued.job_id
    shutil.rmtree(checkout.path)
    requirements.unlink()
    fallback = fat.spawn(installed / "python", "-c", LAUNCH, queued.stdout).wait()
    assert fallback.stdout == "one", fallback
    cluster.run("scontrol", "release", queued.job_id)
    assert cluster.wait_for_end(queued.job_id) == "COMPLETED"
    assert artifacts.read(fat.cache / f"fat-{queued.key}.sqsh", "note") == "one"
    assert "left" in fat("show", queued.key).packages


@pytest.mark.parametrize("cache", ["--strict", "--cache-dir=/proc/none"])
def test_a_command_starts_in_the_checkout_without_its_ignored_files(fat, cluster, cache):
    checkout = Checkout(fat, {"App/note": "one", ".gitignore": "*.log"}).use()
    checkout.write({"App/a.log": "ignored"})
    done = fat("srun", cache, "--no-layered", "--", "sh", "-c", "cat App/*")
    assert done.stdout == "one", done


@pytest.mark.parametrize("cache", ["--strict", "--cache-dir=/proc/none"])
def test_a_base_and_a_package_run_the_callers_own_script(fat, cluster, web, cache):
    fat.recipe(None)
    fat.write("train.py", "import left; open('model', 'w').write('trained')")
    done = fat(
        "srun",
        cache,
        "--no-layered",
        "--package=left",
        "--",
        "python3",
        "train.py",
        FATSQSH_TARBALL=None,
    )
    assert done.code == 0, done
    assert (fat.tmp_dir / "model").read_text() == "trained"


def test_the_header_reaches_a_launchers_fallback_and_the_builder(fat, cluster, web, installed):
    fat.env |= {"FATSQSH_TARBALL_HEADER": "Job-Token: a-secret", "SLURM_EXPORT_ENV": "NONE"}
    miss = json.dumps(fat("lookup").json)
    assert fat.spawn(installed / "python", "-c", LAUNCH, miss).wait().stdout == "one"
    assert fat("submit").status == "built"
    assert {headers.get("Job-Token") for headers in web.asked_for("note")} == {"a-secret"}
