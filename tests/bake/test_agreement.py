"""However an image came about, and also without one, a job sees the same."""

import os
from functools import partial

import pytest

from tests.support.agreement import CASES, Trial
from tests.support.driver import BUILDS_ON_NODE
from tests.support.marks import first_is_quick


def run(fat, mounts, flags, command):
    options = [f"--mount={source}:{target}" for source, target in mounts.items()]
    return fat("run", *options, *flags, "--", *command)


@pytest.mark.parametrize("case", first_is_quick(CASES), ids=lambda case: case.name)
def test_every_build_and_a_fallback_agree(fat, web, case):
    trial = Trial(fat, case, partial(run, fat))
    layer = fat.manifest(fat.built("--method=graft")).get("layer")
    hit = trial.view()
    assert trial.fallback_view() == hit

    if layer:
        assert not layer["reused"]
        assert fat.manifest(fat.built("--tarball-id=next"))["layer"]["reused"]
        assert trial.view("--tarball-id=next") == hit

    assert fat.manifest(fat.built("--method=plain", "--tarball-id=plain"))["method"] == "plain"
    assert trial.view("--tarball-id=plain") == hit


# Prints what a job sees: the files under its argument, the packages and the variables.
DESCRIBE = """
import importlib.metadata, json, os, pathlib, sys

def describe(path):
    if not path.is_file():
        return None
    return [path.read_text(), path.stat().st_mode, path.stat().st_mtime]

varying = ("FATSQSH_", "SKIP_", "ENROOT_")
print(json.dumps({
    "files": {str(path): describe(path) for path in pathlib.Path(sys.argv[1]).rglob("*")},
    "packages": sorted((each.name, each.version) for each in importlib.metadata.distributions()),
    "variables": {name: text for name, text in os.environ.items() if not name.startswith(varying)},
    "made": os.path.isdir(os.environ["JIT"]),
}))
"""


@pytest.mark.parametrize("source_dir", ["/opt/src", "/tmp/it's here"])
@pytest.mark.stress
def test_a_hit_and_a_fallback_give_the_job_the_same(fat, app, runtime, source_dir):
    fat.recipe(f"""[install]
        source-dir = "{source_dir}"
        finish = ["echo made > App/made; touch -d @1 App/made"]
        [profiles.more]
        packages = ["extra; python_version > '3'", "absent; python_version < '3'"]
        [job-env]
        JIT = "/tmp/jit-{{job}}-{{rank}}"
        TEXT = "$(x) 'y' `z`" """)
    fat.env |= {"FATSQSH_PROFILE": "more", "SLURM_JOB_ID": "7", "SLURM_PROCID": "3"}
    hit = fat("run", "--strict", "--", "python3", "-c", DESCRIBE, source_dir)
    fallback = fat("run", "--cache-dir", "/proc/none", "--", "python3", "-c", DESCRIBE, source_dir)
    assert BUILDS_ON_NODE in fallback.stderr
    assert BUILDS_ON_NODE not in hit.stderr
    assert hit.json == fallback.json
    assert ["extra", "1.0"] in hit.packages
    assert hit.made
    names = {os.path.basename(name) for name in hit.files}
    assert names == {"App", "src", "made", "main.py", "requirements.txt"}
    assert hit.variables["JIT"] == "/tmp/jit-7-3"
    assert hit.variables["TEXT"] == "$(x) 'y' `z`"
