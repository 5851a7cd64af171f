"""What a build and a fallback say is plain and true."""

from tests.support.artifacts import wheel
from tests.support.checkouts import Checkout
from tests.support.projects import BACKEND, static_project
from tests.test_steps import FALLBACK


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
    assert "fatsqsh: step 1\n" in job.stderr


def test_pip_cites_the_users_own_files(fat, web):
    web.put(*wheel("old", requires=["right<2"]))
    fat.recipe(None)
    fat.tarball({"requirements.txt": "right==2.0\n-r ci/more.txt", "ci/more.txt": "old"})
    answer = fat.fallback("recipe")
    assert "Cannot install ci/more.txt and right==2.0" in answer.stderr
    log = fat("show", answer.key, "--log").log
    assert "ci/more.txt" in log
    assert "scratch" not in log


def test_a_step_is_compared_only_with_its_own_project(fat):
    fat.recipe('[[step]]\nrun = ["cp note /note"]\ninputs = ["note"]')
    for name in ("one", "two"):
        checkout = Checkout(fat, {"note": name}, name).use()
        assert "runs again" not in fat.built().stderr
    checkout.write({"note": "edited"})
    assert "step 1 runs again: note changed" in fat.built().stderr
