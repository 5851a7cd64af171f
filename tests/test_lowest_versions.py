"""The oldest releases that pyproject.toml allows."""

import subprocess
import sys

import pytest

from tests.support.driver import BIN, REPOSITORY


@pytest.mark.stress
def test_the_lowest_versions_do_the_main_job(fat, web, app, tmp_dir):
    venv = tmp_dir / "lowest"
    uv = [BIN / "uv", "--quiet", "--system-certs"]
    subprocess.run([*uv, "venv", "--python", sys.executable, venv], check=True)
    install = [*uv, "pip", "install", "--python", venv, "--resolution", "lowest-direct"]
    wanted = ["-r", REPOSITORY / "pyproject.toml", REPOSITORY]
    subprocess.run([*install, *wanted], check=True)
    fat.program = [str(venv / "bin/fatsqsh")]

    fat.built()
    assert fat("build").status == "hit"
    assert fat("run", "--", "python3", "-c", "import left").code == 0
    assert fat("run", "--cache-dir", "/proc/none", "--", "python3", "-c", "import left").code == 0
    for words in (["--help"], ["list"], ["stats"], ["verify"], ["prune"], ["completion", "bash"]):
        assert fat.text(*words).code == 0
    missing = web.url.removeprefix("http://") + "/missing:1"
    assert "HTTP 404" in fat.fallback("import", "--base", missing).reason
