"""Many processes ask at once."""

import shutil
import signal

import pytest

from tests.support.artifacts import read
from tests.support.driver import QUICK, WITH_A_LAYER
from tests.support.marks import first_is_quick

# These tests kill and suspend processes.
pytestmark = pytest.mark.usefixtures("sandbox")
CROWD = 16  # for the variants of the first test
# On some network file systems flock does nothing, or fails with one of these errors.
FAKE_FLOCKS = ["nothing", "ENOLCK", "ENOSYS", "EOPNOTSUPP"]
STAGED = "^fchmod"  # the image is complete, and about to be published


@pytest.fixture(autouse=True)
def patient(fat):
    """On two cores, a crowd's start-up alone can outlast the default."""
    fat.env["FATSQSH_CACHE_TIMEOUT"] = "2m"


def crowd(fat, size, flock="real", *words):
    """Callers that have all missed before the first of them tries for the claim."""
    faults = {"flock": flock, "reads": True}
    calls = [fat.paused(" locks/", "build", *words, faults=faults) for _ in range(size)]
    for call in calls:
        call.gate.unlink(missing_ok=True)
    return calls


def assert_one_image(fat, calls):
    for call in calls:
        assert call.wait().skip_install is True, call
    assert {call.image for call in calls} == {fat("lookup").image}
    assert read(calls[0].image, "note") == "one"
    assert fat("verify", "--deep").code == 0


def assert_one_build(fat, calls):
    assert_one_image(fat, calls)
    builders = [call for call in calls if " building " in call.stderr]
    assert len(builders) == 1


def test_sixty_four_callers_cause_one_build(fat):
    calls = crowd(fat, 64)
    assert_one_build(fat, calls)
    # 63 callers and the lookup above. They all append to one node's file without a lock.
    assert fat("stats").hits == 64


@pytest.mark.parametrize("flock", first_is_quick(FAKE_FLOCKS))
def test_one_build_where_flock_does_nothing_or_fails(fat, small_base, flock):
    assert_one_build(fat, crowd(fat, CROWD, flock))


@pytest.mark.parametrize("flock", first_is_quick(["real", "nothing"]))
@pytest.mark.parametrize("number", first_is_quick([signal.SIGKILL, signal.SIGSTOP]))
def test_one_waiter_takes_over(fat, small_base, number, flock):
    fat.env["FATSQSH_TAKEOVER_AFTER"] = "6s"
    builder = fat.paused(STAGED, "build", faults={"flock": flock})
    calls = crowd(fat, CROWD, flock)
    for call in calls:
        call.wait_for("waiting for")
    builder.signal(number)
    assert_one_build(fat, calls)
    if number == signal.SIGSTOP:
        builder.signal(signal.SIGCONT)
        assert builder.resume().status == "hit"


@pytest.mark.stress
def test_a_failing_recipe_is_tried_once(fat, small_base):
    fat.recipe('[install]\nfinish = ["false"]')
    calls = crowd(fat, CROWD, "nothing")
    assert sorted(call.wait().cause for call in calls) == ["recipe"] + ["remembered"] * (CROWD - 1)


@pytest.mark.stress
def test_every_answer_is_whole_when_a_cleaner_removes_the_locks(fat, small_base):
    builder = fat.paused(STAGED, "build")
    calls = [call.wait_for("waiting for") for call in crowd(fat, CROWD, "nothing")]
    for _ in range(3):
        shutil.rmtree(fat.cache / "locks", ignore_errors=True)
        calls += crowd(fat, 1)
    assert_one_image(fat, [*calls, builder.resume()])


def test_waiting_refreshes_share_one_build(fat, small_base):
    fat.built()
    builder = fat.paused(STAGED, "build", "--refresh")
    calls = [call.wait_for("waiting for") for call in crowd(fat, 4, "real", "--refresh")]
    assert_one_build(fat, [builder.resume(), *calls])


def test_a_wait_that_runs_out_deletes_nothing(fat, small_base):
    builder = fat.paused(STAGED, "build")
    before = fat.files()
    assert "pid" in fat.fallback("lock-timeout", "--lock-timeout", "1s").reason
    assert fat.files() == before
    assert builder.resume().status == "built"


def test_other_keys_wait_only_to_share_a_layer(fat, small_base):
    fat.recipe(WITH_A_LAYER)
    first = fat.paused(STAGED, "build")
    sharing = fat.start("build", "--tarball-id", "same layer").wait_for("which holds deps-")
    fat.built("--recipe", fat.write("other.toml", QUICK + 'setup = ["echo 2 > /layer"]'))
    assert first.resume().status == "built"
    assert fat.manifest(sharing.wait())["layer"]["reused"]
