"""The fixtures that all tests share. Most tests need only `fat`: see tests/support/driver.py."""

import os
import shutil
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path

import pytest
from filelock import FileLock
from hypothesis import HealthCheck, settings

from fatsqsh.runtime.workdir import remove_tree
from tests.support import accounts, artifacts
from tests.support.driver import BIN, REPOSITORY, Fat
from tests.support.sandbox import Sandbox
from tests.support.web import web_server

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=HealthCheck
)
settings.load_profile("seeded")
os.umask(0o022)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Leave all cases of a `sampled` test but the first to the stress run."""
    seen = set()
    for item in items:
        if item.get_closest_marker("sampled") and not item.get_closest_marker("stress"):
            if item.function in seen:
                item.add_marker(pytest.mark.stress)
            seen.add(item.function)


@contextmanager
def open_directory():
    """A temporary directory. Unlike pytest's own, other users can enter it."""
    path = Path(tempfile.mkdtemp(prefix="fatsqsh-test-"))
    path.chmod(0o755)
    try:
        yield path
    finally:
        remove_tree(path)


@pytest.fixture
def tmp_dir():
    with open_directory() as path:
        yield path


@pytest.fixture(scope="session")
def session_dir():
    with open_directory() as path:
        yield path


@pytest.fixture(scope="session")
def base(session_dir):
    return Path(shutil.copy(artifacts.slim_base(), session_dir / "base.sqsh"))


@pytest.fixture
def fat(tmp_dir, base):
    driver = Fat(tmp_dir, base)
    yield driver
    driver.close()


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
        fat.prefix = [*box.enter, f"--wdns={fat.tmp_dir}"]
        yield box
        fat.close()  # a suspended nsenter would keep the namespace from ending


@pytest.fixture(scope="session")
def installed(session_dir, tmp_path_factory):
    """The bin directory of a fatsqsh that any user can run: a wheel, outside the checkout."""
    wheels = session_dir / "wheels"
    venv = session_dir / "venv"
    # Every pytest worker builds from the same checkout, so they take turns.
    with FileLock(tmp_path_factory.getbasetemp().parent / "installing"):
        pip = [sys.executable, "-m", "pip"]
        subprocess.run([*pip, "wheel", "--quiet", "--wheel-dir", wheels, REPOSITORY], check=True)
    uv = [BIN / "uv", "--quiet", "--native-tls"]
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
