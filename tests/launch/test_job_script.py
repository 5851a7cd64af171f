"""The script that a job sources: it applies [job-env], and lets no job run on another image."""

import pytest

from tests.support.artifacts import unpack
from tests.support.driver import QUICK


def sourced_in(fat, image):
    root = unpack(image, fat.tmp_dir / "root")
    (root / "dev").mkdir(exist_ok=True)
    script = fat("install-script").stdout
    read_only = ["bwrap", "--unshare-user", "--ro-bind", root, "/", "--dev", "/dev"]
    job = 'eval "$0" || exit; echo ran with $WORD'
    return fat.spawn(*read_only, "sh", "-c", job, script, SKIP_INSTALL=1).wait()


def test_on_its_image_it_sets_the_variables(fat):
    fat.recipe(f'{QUICK}[job-env]\nWORD = "it"')
    assert sourced_in(fat, fat.built().image).stdout == "ran with it\n"


@pytest.mark.parametrize("image", ["the base", "another key's"])
def test_on_any_other_image_it_fails_and_names_the_ways_on(fat, base, image):
    job = sourced_in(fat, base if image == "the base" else fat.built("--tarball-id=other").image)
    assert (job.code, job.stdout) == (1, "")
    assert "`fatsqsh srun`" in job.stderr
    assert "your own install" in job.stderr


def test_a_script_that_fits_no_variable_is_refused(fat):
    fat.recipe(f'{QUICK}[job-env]\nLONG = "{"x" * 120_000}"')
    for call in (fat("install-script"), fat("run", "--", "true")):
        assert call.code == 2
        assert "120 kB" in call.stderr
