"""The fixtures that all tests share. Most tests need only `fat`: see tests/support/driver.py."""

import os
import random
import shutil
import signal
import subprocess
import sys
import tempfile
from collections import Counter, defaultdict
from contextlib import contextmanager
from pathlib import Path

import pytest
from filelock import FileLock
from hypothesis import HealthCheck, settings

from fatsqsh.core.files import remove_tree
from tests.support import accounts, artifacts, warm
from tests.support.driver import BIN, COVERAGE, REPOSITORY, Fat
from tests.support.sandbox import Sandbox
from tests.support.stand_in import StandInBuilder, small_base
from tests.support.web import web_server

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=HealthCheck
)
settings.load_profile("seeded")
os.umask(0o022)
# A shell starts a background command with SIGINT ignored, and the programs under test inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_addoption(parser):
    parser.addoption("--cases", choices=["quick", "stress", "all"], default="quick")
    parser.addoption("--seed", default="0", help="draws the quick case of each sampled test")


def pytest_collection_modifyitems(config, items):
    quick = [item for item in items if not item.get_closest_marker("stress")]
    samples = defaultdict(list)
    for item in quick:
        if item.get_closest_marker("sampled"):
            samples[item.originalname].append(item)
    left_out = set()
    for name, cases in samples.items():
        drawn = random.Random(f"{config.option.seed} {name}").choice(cases)
        left_out.update(case for case in cases if case is not drawn)
    quick = set(quick) - left_out
    wanted = {"quick": quick, "stress": set(items) - quick, "all": set(items)}[config.option.cases]
    config.hook.pytest_deselected(items=[item for item in items if item not in wanted])
    items[:] = [item for item in items if item in wanted]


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


@pytest.fixture(scope="session")
def base_for_stand_in(session_dir):
    return small_base(session_dir / "small.sqsh")


@pytest.fixture
def no_container(fat, base_for_stand_in):
    """`build` then writes a small image at once, by the same calls on the cache as a real build."""
    fat.builder = StandInBuilder()
    fat.env["FATSQSH_BASE"] = str(base_for_stand_in)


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
def installed(session_dir, tmp_path_factory):
    """The bin directory of a fatsqsh that any user can run: a wheel, outside the checkout."""
    wheels = session_dir / "wheels"
    venv = session_dir / "venv"
    wanted = [REPOSITORY]
    if COVERAGE:
        wanted.append("coverage")
    # Every pytest worker builds from the same checkout, so they take turns.
    with FileLock(tmp_path_factory.getbasetemp().parent / "installing"):
        pip = [sys.executable, "-m", "pip"]
        subprocess.run([*pip, "wheel", "--quiet", "--wheel-dir", wheels, *wanted], check=True)
    uv = [BIN / "uv", "--quiet", "--system-certs"]
    subprocess.run([*uv, "venv", "--python", "/usr/bin/python3", venv], check=True)
    install = ["pip", "install", "--no-cache", "--compile-bytecode", "--no-index", "--python", venv]
    subprocess.run([*uv, *install, *wheels.iterdir()], check=True)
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
