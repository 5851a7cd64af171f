"""What a build and a fallback say is plain and true."""

import re
import sys

import pytest

from tests.support.artifacts import wheel
from tests.support.checkouts import Checkout
from tests.support.driver import FALLBACK, REPOSITORY
from tests.support.projects import BACKEND, static_project


@pytest.mark.stress
def test_each_step_is_named_once_and_no_layer_is_offered_as_an_image(fat, web):
    web.put(*BACKEND)
    fat.tarball(static_project("a", name="a") | static_project("b", name="b"))
    fat.recipe('[[step]]\nproject = "a"\n[[step]]\nproject = "b"')
    answer = fat.built("--layered")
    ended = [
        line.split(maxsplit=2)[2].partition(": done")[0]
        for line in answer.stderr.splitlines()
        if ": done" in line
    ]
    assert ended == ["step 1", "step 2", "project", "project 2"]
    assert f"built {answer.key} in" in answer.stderr
    assert "stacks/" not in answer.stderr
    job = fat(*FALLBACK, "true")
    assert "step 1: done in" in job.stderr
    assert "--layered" not in job.stderr


def test_pip_cites_the_users_own_files(fat, web):
    web.put(*wheel("old", requires=["right<2"]))
    fat.recipe(None)
    fat.tarball({"requirements.txt": "right==2.0\n-r ci/more.txt", "ci/more.txt": "old"})
    answer = fat.fallback("recipe")
    assert "Cannot install ci/more.txt and right==2.0" in answer.stderr
    log = fat("show", answer.key, "--log").log
    assert "ci/more.txt" in log
    # The guest's own copies are in a directory of that name, as a user's checkout may be too.
    for path_on_host in (REPOSITORY, fat.tmp_dir.parent):
        log = log.replace(str(path_on_host), "")
    assert "scratch" not in log


def test_a_step_is_compared_only_with_its_own_project(fat):
    fat.recipe('[[step]]\nrun = ["cp note /note"]\ninputs = ["note"]')
    for name in ("one", "two"):
        checkout = Checkout(fat, {"note": name}, name).use()
        assert "runs again" not in fat.built().stderr
    checkout.write({"note": "edited"})
    assert "step 1 runs again: note changed" in fat.built().stderr


def test_a_build_has_one_line_for_each_step_that_matters(fat):
    fat.recipe('[install]\nfinish = ["echo $((6 * 7)) things"]')
    never_slow = "from fatsqsh.cli import console; console.SLOW_SECONDS = 999"
    program = f"{never_slow}; from fatsqsh.cli.main import main; main()"
    log = fat.spawn(sys.executable, "-c", program, "build").wait().stderr
    assert re.findall(r"\d\d (.*): (?:started|done)", log) == ["finish"]
    assert "42 things" not in log


def test_verbose_shows_the_output_as_it_comes_and_masked(fat):
    fat.recipe('[install]\nsecrets = ["WORD"]\nfinish = ["echo it is $WORD; echo end; sleep 999"]')
    build = fat.start("build", "--verbose", WORD="open-sesame").wait_for("  | end")
    assert "  | it is " in build.stderr
    assert "open-sesame" not in build.stderr
    assert "copy base: started" in build.stderr


def test_a_directory_as_the_tarball_points_to_source(fat):
    assert "--source" in fat.fallback("download", "--tarball", fat.tmp_dir).reason
