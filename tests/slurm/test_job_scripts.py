"""Job scripts: a script that runs in the container, and job arrays."""

import shutil

import pytest

from tests.support.accounts import USERS
from tests.support.cluster import PYXIS
from tests.support.driver import REPOSITORY

IN_THE_CONTAINER = """#!/bin/sh
eval "$FATSQSH_SCRIPT" || exit
echo $SKIP_INSTALL $(cat /note)
"""
SUBMIT = """
. "$PROLOGUE"
sbatch --wait -o out --container-image="$FATSQSH_IMAGE" --container-env=SKIP_INSTALL \\
    --container-writable --container-remap-root job.sh
"""
ARRAY = """#!/bin/sh
fatsqsh srun --launcher=$1 --container-name=w -- \\
    sh -c 'printf $SLURM_ARRAY_TASK_ID >>/note; echo $SKIP_INSTALL $(cat /note)'
"""
needs_pyxis = pytest.mark.skipif(not PYXIS, reason="pyxis is not installed")


@needs_pyxis
@pytest.mark.parametrize(
    "command, code, last_words", [("submit", 0, "1 one"), ("lookup", 1, "where SKIP_INSTALL is 0")]
)
def test_a_job_script_runs_only_in_its_image(fat, cluster, web, command, code, last_words):
    fat.write("job.sh", IN_THE_CONTAINER)
    prologue = shutil.copy(REPOSITORY / "scripts/slurm/prologue.sh", fat.tmp_dir)
    done = fat.shell(SUBMIT, PROLOGUE=prologue, FATSQSH_PROLOGUE=command)
    output = (fat.tmp_dir / "out").read_text()
    assert done.code == code, output
    assert output.rstrip().endswith(last_words)


@pytest.mark.parametrize("launcher", [pytest.param("pyxis", marks=needs_pyxis), "enroot"])
@pytest.mark.stress
def test_an_array_builds_once_and_each_job_has_its_own_container(fat, cluster, launcher):
    fat.write("job.sh", ARRAY)
    done = fat.shell(f"sbatch --wait --array=1-3 -o out-%a job.sh {launcher}")
    for index in "123":
        output = (fat.tmp_dir / f"out-{index}").read_text()
        assert f"1 one{index}" in output.splitlines()
    assert done.code == 0
    assert fat("stats").builds == 1


@pytest.mark.parametrize("launcher", [pytest.param("pyxis", marks=needs_pyxis), "enroot"])
def test_an_unmapped_user_can_use_the_files_of_a_hit(fat, cluster, launcher):
    fat.recipe('[install]\nsource-dir = "/tmp/src"\nfinish = ["umask 077; cat App/note >/note"]')
    fat.built()
    script = "id -u; cat /note /tmp/src/App/note; echo >>/note; echo >/tmp/src/App/new"
    options = [f"--launcher={launcher}", "--container-writable"]
    done = fat("srun", *options, "--", "sh", "-ec", script)
    assert done.stdout == f"{USERS['first']}\noneone", done
    assert done.code == 0
