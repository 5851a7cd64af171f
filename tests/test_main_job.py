"""The main job: under both runtimes, as an ordinary user, and however fatsqsh was installed."""

import re
import subprocess
import sys

import pytest

from tests.support.accounts import as_user
from tests.support.artifacts import PRINT_VERSIONS, project
from tests.support.driver import BIN, REPOSITORY

pytestmark = pytest.mark.on_disk  # as on a cluster

PACKAGES = {"app": "1.0", "left": "1.0", "right": "2.0"}


def main_job(fat, web, **options):
    """A miss, a build, hits, a second commit that reuses the dependency layer, and a prune."""
    assert fat("lookup", **options).status == "miss"
    first = fat.built(**options)
    assert re.search(r"\d\d:\d\d:\d\d requirements: done in", first.stderr)
    manifest = fat.manifest(first)
    assert manifest["method"] == "graft"
    assert not manifest["layer"]["reused"]
    steps = {"download", "requirements", "wheels", "copy base", "graft", "publish"}
    assert manifest["steps"].keys() >= steps
    assert manifest["packages"].items() >= PACKAGES.items()
    for command in ("build", "lookup"):
        hit = fat(command, **options)
        assert hit.status == "hit"
        assert hit.image == first.image
        assert hit.stderr == ""

    fat.env["FATSQSH_TARBALL"] = web.put("second.tar.gz", project("2.0"))
    web.requests.clear()
    assert fat.manifest(fat.built(**options))["layer"]["reused"]
    assert not web.asked_for("simple")
    assert fat("run", "--", "python3", "-c", PRINT_VERSIONS, **options).stdout == "2.0 1.0 2.0\n"
    assert not list(fat.work.iterdir())

    fat.age(8)
    kinds = [item["kind"] for item in fat("prune", **options).removed]
    assert kinds.count("image") == 2
    assert fat.files() == []


@pytest.mark.stress
def test_the_main_job(fat, web, app, runtime):
    main_job(fat, web)


def test_the_main_job_as_an_ordinary_user_from_an_installed_wheel(fat, web, app, runtime, users):
    main_job(fat, web, prefix=as_user("first"))


@pytest.mark.stress
def test_installed_from_a_git_url(fat, app, our_wheels, tmp_dir):
    make_clone = """mkdir "$0"
        cp -r fatsqsh pyproject.toml README.md LICENSE "$0"
        cd "$0"
        git init -q
        git add .
        git -c user.name=t -c user.email=t commit -qm t"""
    subprocess.run(["sh", "-ec", make_clone, tmp_dir / "clone"], cwd=REPOSITORY, check=True)
    venv = tmp_dir / "venv"
    subprocess.run(["/usr/bin/python3", "-m", "venv", "--without-pip", venv], check=True)
    pip = [BIN / "python", "-m", "pip", "--python", venv / "bin/python"]
    options = ["-q", "--no-compile", "--find-links", our_wheels]
    subprocess.run([*pip, "install", *options, f"git+file://{tmp_dir}/clone"], check=True)
    fat.program = [tmp_dir / "venv/bin/fatsqsh"]
    assert fat("run", "--strict", "--", "python3", "-c", PRINT_VERSIONS).stdout == "1.0 1.0 2.0\n"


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
