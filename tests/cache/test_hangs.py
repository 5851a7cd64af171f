"""What never answers ends in the fallback. A hang here would outlast the driver's patience."""

import signal
import threading

import pytest

from scripts.server import Handler
from tests.support.driver import wait_until

# These tests kill and suspend processes.
pytestmark = pytest.mark.usefixtures("sandbox")


@pytest.fixture
def stall():
    """For `web.tricks`: never answers, for as long as the test runs."""
    over = threading.Event()
    yield lambda handler: over.wait()
    over.set()


@pytest.mark.stress
def test_a_server_that_stalls(fat, small_base, web, stall):
    fat.env["FATSQSH_TARBALL"] = web.put("app.tar.gz", {"App/note": "one"})
    fat.built()
    web.tricks["app.tar.gz"] = stall
    cached = fat.start("build", "--network-timeout", "0.2s")
    new = fat.start("build", "--tarball-id", "new", "--network-timeout", "0.2s")
    assert cached.wait().status == "hit"
    assert new.wait().cause == "download"
    assert "timed out" in new.reason


def test_a_pip_that_never_ends(fat, web, app, stall, sandbox, runtime):
    web.tricks |= {"*": stall, "app.tar.gz": Handler.do_GET}
    answer = fat.fallback("timeout", "--build-timeout", "4s", PIP_TIMEOUT=9999)
    assert "--build-timeout" in answer.reason
    sandbox.wait_until_empty()
    assert not list(fat.work.iterdir())
    assert not [name for name in fat.files() if not name.startswith(("locks", "logs", "sums"))]


def test_a_file_system_that_does_not_answer(fat, sandbox, base):
    """A FUSE mount whose driver is suspended hangs as a dead NFS server does."""
    dead = fat.tmp_dir / "dead"
    dead.mkdir()
    driver = fat.spawn("squashfuse", "-f", base, dead)
    wait_until(lambda: str(dead) in sandbox.mounts())
    driver.signal(signal.SIGSTOP)
    fat.env |= {"FATSQSH_CACHE_DIR": dead / "cache", "FATSQSH_CACHE_TIMEOUT": "1s"}
    answers = [fat.start(command) for command in ("lookup", "build", "submit")]
    answers.append(fat.start("lookup", "--base", dead / "base.sqsh"))
    project = fat.write("project/pyproject.toml", "").parent
    answers.append(fat.start("build", "--source", project, FATSQSH_TARBALL=""))
    job = fat.start("run", "--", "cat", "/opt/src/App/note")
    operations = [fat.start(command) for command in ("prune", "list", "doctor")]
    for call in answers:
        assert call.wait().code == 0, call
        assert call.status == "fallback", call
        assert call.cause == "timeout", call
    for call in operations:
        assert call.wait().code == 1, call
    assert job.wait().stdout == "one", job


@pytest.mark.parametrize("at", [r"^(pwrite|copy_file_range|fdatasync) tmp/[0-9a-f]", "^link "])
@pytest.mark.stress
def test_a_cache_that_stops_answering_during_a_build(fat, at):
    hang = {"at": at, "do": "pause", "gate": f"{fat.tmp_dir}/never", "always": True}
    fat.fallback("timeout", "--build-timeout", "3s", faults=hang)
