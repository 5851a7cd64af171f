"""A launcher's own `srun` line, made from the API or from JSON, with real pyxis and Enroot."""

import re

import pytest

from tests.support.cluster import NEEDS_PYXIS
from tests.support.driver import REPOSITORY

pytestmark = NEEDS_PYXIS

FROM_JSON = """
import json, os, subprocess
answer = json.loads(subprocess.check_output(["fatsqsh", "lookup", "--format", "json"]))
line = ["srun", *answer["srun_args"], *answer["command"], "cat", "/note", "/token"]
subprocess.run(line, env=os.environ | answer["env"], check=True)
"""


@pytest.mark.parametrize("cache, status", [("cache", "built"), ("/proc/none", "fallback")])
@pytest.mark.stress
def test_the_example_of_the_manual(fat, cluster, installed, cache, status):
    manual = (REPOSITORY / "docs/reference/python.md").read_text()
    example = re.search(r"```python\n(.*?)```", manual, re.DOTALL)[1]
    example = re.sub(r'(base|tarball)="[^"]*"', r"\1=None", example)
    example = example.replace("/scratch/fat", cache).replace("--gpus=8", "--partition=gpu")
    example = example.replace('["pytest"]', '["cat", "/note"]')
    done = fat.spawn(installed / "python", "-c", example, PYTHONUNBUFFERED=1).wait()
    assert done.code == 0, done
    assert done.stdout.split()[0] == status
    assert done.stdout.splitlines()[-1] == "one"


def test_a_job_inherits_the_secrets_that_json_leaves_out(fat, cluster, installed, web):
    fat.recipe(
        '[install]\npass-env = ["TOKEN"]\nfinish = ["cat App/note >/note; echo $TOKEN >/token"]'
    )
    fat.env["FATSQSH_TARBALL"] += "?token=secret"
    done = fat.spawn(
        installed / "python", "-c", FROM_JSON, TOKEN="two", SLURM_EXPORT_ENV="NONE"
    ).wait()
    assert done.stdout == "onetwo\n", done
