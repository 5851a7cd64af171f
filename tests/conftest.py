"""The fixtures that all tests share. Most tests need only `fat`: see tests/support/driver.py."""

import os
import shutil
import signal
import subprocess
import sys
import tempfile
from collections import Counter
from contextlib import contextmanager
from functools import cache
from pathlib import Path

import pytest
from filelock import FileLock
from hypothesis import HealthCheck, settings

from fatsqsh.core.files import remove_tree
from tests.support import accounts, artifacts, warm
from tests.support.caches import copy_cache
from tests.support.driver import BIN, COVERAGE, REPOSITORY, WITH_A_LAYER, Fat
from tests.support.node_cache import wait_for_unpackers
from tests.support.sandbox import Sandbox
from tests.support.stand_in import StandInBuilder, pack_small_image
from tests.support.web import web_server

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=HealthCheck
)
settings.load_profile("seeded")
os.umask(0o022)
# A shell starts a background command with SIGINT ignored, and the programs under test inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_terminal_summary(terminalreporter):
    skipped = terminalreporter.stats.get("skipped", [])
    terminalreporter.write_line(f"Tests that were skipped: {len(skipped)}")
    reasons = Counter(report.longrepr[2].removeprefix("Skipped: ") for report in skipped)
    for reason, count in reasons.most_common():
        terminalreporter.write_line(f"{count:6}  {reason}")


@contextmanager
def open_directory(parent=None):
    """A temporary directory. Unlike pytest's own, other users can enter it."""
    path = Path(tempfile.mkdtemp(prefix="fatsqsh-test-", dir=parent))
    path.chmod(0o755)
    try:
        yield path
    finally:
        remove_tree(path)


@pytest.fixture
def tmp_dir(request):
    parent = "/var/tmp" if request.node.get_closest_marker("on_disk") else None
    with open_directory(parent) as path:
        yield path


@pytest.fixture(scope="session")
def session_dir():
    with open_directory() as path:
        yield path


@pytest.fixture(scope="session")
def base(session_dir):
    return Path(shutil.copy(artifacts.slim_base(), session_dir / "base.sqsh"))


@pytest.fixture(scope="session")
def warm_process():
    """It starts before any test has changed this process's variables."""
    warm.start()


@pytest.fixture
def fat(tmp_dir, base, warm_process):
    driver = Fat(tmp_dir, base)
    yield driver
    driver.close()


@pytest.fixture
def no_container(fat):
    """`build` then starts no container, unless it starts afresh (see `Fat`). `run` still does."""
    fat.builder = StandInBuilder()


@pytest.fixture(scope="session")
def small_image(session_dir):
    return pack_small_image(session_dir / "small.sqsh")


@pytest.fixture
def small_base(fat, no_container, small_image):
    """Builds without a container, on a base of 100 kB. No job can start from their images."""
    fat.env["FATSQSH_BASE"] = str(small_image)


@pytest.fixture(scope="session")
def built_once(session_dir, base, warm_process):
    @cache
    def build(kind):
        original = Fat(session_dir / f"built{kind}", base)
        original.recipe(WITH_A_LAYER)
        original.built(kind)
        original.close()
        return original

    return build


@pytest.fixture
def copy_of_built(fat, no_container, built_once):
    """A function that gives `fat` a copy of a real build's cache, and answers as `lookup` does.

    The cache has one entry, with one layer. Further builds are as with `no_container`.
    """

    def copy_of_built(kind="--no-layered"):
        original = built_once(kind)
        copy_cache(original.cache, fat.cache)
        fat.age(0)
        fat.recipe(WITH_A_LAYER)
        fat.env["FATSQSH_TARBALL"] = original.env["FATSQSH_TARBALL"]
        return fat("lookup", "--strict", kind)

    return copy_of_built


@pytest.fixture(params=["bwrap", "enroot"])
def runtime(request, fat):
    """Runs the test once with each container runtime."""
    if request.param == "enroot" and not shutil.which("enroot"):
        pytest.skip("Enroot is not installed")
    fat.env["FATSQSH_RUNTIME"] = request.param
    return request.param


@pytest.fixture
def web(fat):
    """A web server, which is also pip's index."""
    with web_server(fat.tmp_dir / "site") as server:
        fat.env |= {"PIP_NO_INDEX": None, "PIP_INDEX_URL": f"{server.url}/simple/"}
        yield server


@pytest.fixture
def app(fat, web):
    """A project with real requirements and a wheel, at a URL, and no recipe."""
    fat.env["FATSQSH_TARBALL"] = web.put("app.tar.gz", artifacts.project())
    fat.recipe(None)


@pytest.fixture
def sandbox(fat):
    """`fat` then runs its commands in PID and mount namespaces of their own."""
    with Sandbox() as box:
        fat.sandbox = box
        yield box
        fat.close()  # a suspended nsenter would keep the namespace from ending


@pytest.fixture(scope="session")
def our_wheels(tmp_path_factory, worker_id):
    """A directory with the wheels of fatsqsh and its dependencies. The first worker makes it."""
    of_this_run = tmp_path_factory.getbasetemp()
    if worker_id != "master":
        of_this_run = of_this_run.parent
    wanted = [REPOSITORY]
    if COVERAGE:
        wanted.append("coverage")
    wheels = of_this_run / "wheels"
    with FileLock(of_this_run / "wheels.lock"):
        if not list(wheels.glob("fatsqsh-*")):
            pip = [sys.executable, "-m", "pip"]
            subprocess.run([*pip, "wheel", "--quiet", "--wheel-dir", wheels, *wanted], check=True)
    return wheels


@pytest.fixture(scope="session")
def installed(session_dir, our_wheels):
    """The bin directory of a fatsqsh that any user can run: a wheel, outside the checkout."""
    venv = session_dir / "venv"
    uv = [BIN / "uv", "--quiet", "--system-certs"]
    subprocess.run([*uv, "venv", "--python", "/usr/bin/python3", venv], check=True)
    install = ["pip", "install", "--no-cache", "--compile-bytecode", "--no-index", "--python", venv]
    subprocess.run([*uv, *install, *our_wheels.iterdir()], check=True)
    return venv / "bin"


@pytest.fixture
def users(fat, request):
    """The accounts `first` and `second`, for `prefix=as_user(…)`, and a cache of their group."""
    if os.geteuid():
        pytest.skip("only root can act as other users")
    accounts.add_accounts(request.getfixturevalue("sandbox"), fat.tmp_dir / "accounts")
    fat.program = [str(request.getfixturevalue("installed") / "fatsqsh")]
    accounts.give_to_group(fat.cache)
    accounts.give_to_group(fat.work, 0o1777)


@pytest.fixture
def node_cache(fat):
    """The directory of the node cache, which every command then uses."""
    directory = fat.env["FATSQSH_NODE_CACHE"] = fat.tmp_dir / "node"
    yield directory
    fat.close()
    wait_for_unpackers(directory)
