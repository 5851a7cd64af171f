"""However an image came about, and also without one, a job sees the same."""

from functools import partial

import pytest

from tests.support.agreement import CASES, Trial


def run(fat, mounts, flags, command):
    options = [f"--mount={source}:{target}" for source, target in mounts.items()]
    return fat("run", *options, *flags, "--", *command)


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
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
