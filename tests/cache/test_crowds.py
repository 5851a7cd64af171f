"""Many processes ask at once."""

import shutil
import signal

import pytest

from tests.support.artifacts import read
from tests.support.driver import QUICK

# These tests kill and suspend processes.
pytestmark = pytest.mark.usefixtures("sandbox")


SIZES = [8, pytest.param(64, marks=pytest.mark.stress)]
# On some network file systems flock does nothing, or fails with one of these errors.
FAKE_FLOCKS = ["nothing", "ENOLCK", "ENOSYS", "EOPNOTSUPP"]
STAGED = "^fchmod"  # the image is complete, and about to be published


@pytest.fixture(autouse=True)
def patient(fat):
    """On two cores, a crowd's start-up alone can outlast the default."""
    fat.env["FATSQSH_CACHE_TIMEOUT"] = "2m"


def flock_faults(flock):
    """With None, flock is the real one."""
    if flock is None:
        return None
    return {"flock": flock}


def crowd(fat, size, flock=None, *words):
    return [fat.start("build", *words, faults=flock_faults(flock)) for _ in range(size)]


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


@pytest.mark.parametrize("flock", FAKE_FLOCKS)
@pytest.mark.parametrize("size", SIZES)
@pytest.mark.stress
def test_one_build_where_flock_does_nothing_or_fails(fat, size, flock):
    assert_one_build(fat, crowd(fat, size, flock))


@pytest.mark.parametrize("flock", [None, "nothing"])
@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP])
@pytest.mark.parametrize("size", SIZES)
@pytest.mark.sampled
def test_one_waiter_takes_over(fat, size, number, flock):
    fat.env["FATSQSH_TAKEOVER_AFTER"] = f"{max(3, size // 4)}s"
    builder = fat.paused(STAGED, "build", faults=flock_faults(flock))
    calls = crowd(fat, size, flock)
    for call in calls:
        call.wait_for("waiting for")
    builder.signal(number)
    assert_one_build(fat, calls)
    if number == signal.SIGSTOP:
        builder.signal(signal.SIGCONT)
        assert builder.resume().status == "hit"


@pytest.mark.parametrize("size", SIZES)
def test_a_failing_recipe_is_tried_once(fat, size):
    fat.recipe('[install]\nfinish = ["false"]')
    calls = crowd(fat, size, "nothing")
    assert sorted(call.wait().cause for call in calls) == ["recipe"] + ["remembered"] * (size - 1)


@pytest.mark.parametrize("size", SIZES)
def test_every_answer_is_whole_when_a_cleaner_removes_the_locks(fat, size):
    builder = fat.paused(STAGED, "build")
    calls = [call.wait_for("waiting for") for call in crowd(fat, size, "nothing")]
    for _ in range(3):
        shutil.rmtree(fat.cache / "locks", ignore_errors=True)
        calls += crowd(fat, 1)
    assert_one_image(fat, [*calls, builder.resume()])


def test_waiting_refreshes_share_one_build(fat):
    fat.built()
    builder = fat.paused(STAGED, "build", "--refresh")
    calls = [call.wait_for("waiting for") for call in crowd(fat, 4, None, "--refresh")]
    assert_one_build(fat, [builder.resume(), *calls])


def test_a_wait_that_runs_out_deletes_nothing(fat):
    builder = fat.paused(STAGED, "build")
    before = fat.files()
    assert "pid" in fat.fallback("lock-timeout", "--lock-timeout", "1s").reason
    assert fat.files() == before
    assert builder.resume().status == "built"


def test_other_keys_wait_only_to_share_a_layer(fat):
    fat.recipe(QUICK + 'setup = ["echo 1 > /layer"]')
    first = fat.paused(STAGED, "build")
    sharing = fat.start("build", "--tarball-id", "same layer").wait_for("which holds deps-")
    fat.built("--recipe", fat.write("other.toml", QUICK + 'setup = ["echo 2 > /layer"]'))
    assert first.resume().status == "built"
    assert fat.manifest(sharing.wait())["layer"]["reused"]
