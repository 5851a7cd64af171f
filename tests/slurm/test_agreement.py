"""A hit and a fallback agree under `fatsqsh srun`, though only the hit has pyxis."""

from functools import partial

import pytest

from tests.support.agreement import CASES, Trial
from tests.support.cluster import NEEDS_PYXIS

pytestmark = NEEDS_PYXIS


@pytest.fixture(params=["unpacking", "mounting"])
def pyxis(request, cluster):
    if request.param == "mounting":
        request.getfixturevalue("mounting_pyxis")


def srun(fat, mounts, flags, command):
    pairs = ",".join(f"{source}:{target}" for source, target in mounts.items())
    return fat("srun", f"--container-mounts={pairs}", "--no-layered", *flags, "--", *command)


@pytest.mark.parametrize(
    "case", [case for case in CASES if case.under_pyxis], ids=lambda case: case.name
)
def test_a_hit_and_a_fallback_agree(fat, pyxis, case):
    trial = Trial(fat, case, partial(srun, fat))
    assert trial.view() == trial.fallback_view()


def test_a_source_in_tmp_is_there_without_a_script(fat, pyxis):
    fat.recipe('[install]\nsource-dir = "/tmp"\nfinish = ["true"]')
    image = f"--container-image={fat.built().image}"
    job = fat.spawn("srun", image, "--container-workdir=/tmp/App", "cat", "note").wait()
    assert job.stdout == "one", job
