"""`--live` and `[tool.fatsqsh]`: edit a checkout, run it, and keep the results."""

import shutil
import subprocess

import pytest

from scripts.wheels import download
from tests.support.artifacts import changed_base
from tests.support.checkouts import Checkout
from tests.support.driver import BIN, NO_CACHE
from tests.support.marks import first_is_quick, stress
from tests.support.projects import BACKEND, dynamic_project, static_project

TRAIN = """
import app, left, os
open("result", "w").write("saved")
print(app.VERSION, open("data/settings").read(), os.getcwd())
"""
SETUPTOOLS = """[build-system]
requires = ["setuptools"]
build-backend = "setuptools.build_meta"
[project]
name = "app"
version = "1"
dependencies = ["left"]
"""


@pytest.fixture
def live(fat, web):
    web.put(*BACKEND)
    fat.recipe(None)
    fat.env |= {"FATSQSH_LIVE": "1", "FATSQSH_LAYERED": "1"}


def files_in(checkout):
    paths = [path for path in checkout.path.rglob("*") if ".git" not in path.parts]
    return {path: path.stat().st_mtime_ns for path in paths}


def project(layout):
    if layout == "requirements":
        return {"requirements.txt": "left", "app.py": "VERSION = '1.0'"}, "app.py"
    if layout == "dynamic":
        return dynamic_project(".", requires=["left"]), "app.py"
    module = {"flat": "app/__init__.py", "src": "src/app/__init__.py"}[layout]
    discovery = {"flat": '[tool.setuptools]\npackages = ["app"]', "src": ""}[layout]
    return {"pyproject.toml": SETUPTOOLS + discovery, module: "VERSION = '1.0'"}, module


@pytest.mark.parametrize("layout", first_is_quick(["requirements", "src", "flat", "dynamic"]))
def test_an_edit_is_a_hit_and_results_stay(fat, web, live, layout):
    download(web.directory, ["setuptools==84.2.1"])
    files, module = project(layout)
    checkout = Checkout(fat, {**files, "train.py": TRAIN, ".gitignore": "data"}).use()
    checkout.write({"data/settings": "ignored"})
    before = files_in(checkout)
    first = fat.built()
    assert files_in(checkout) == before

    stored = fat.files()
    checkout.write({module: "VERSION = 'edited'", "checkpoint": bytes(1 << 20), "new.py": ""})
    before = files_in(checkout)
    answer = fat("lookup", "--format=sh", "--strict")
    assert (answer.code, first.key in answer.stdout) == (0, True), answer
    for cache in ("--strict", NO_CACHE):
        job = fat("run", cache, f"--chdir={checkout.path}", "--", "python3", "-B", "train.py")
        assert job.stdout == f"edited ignored {checkout.path}\n", job
        assert (checkout.path / "result").read_text() == "saved"
        (checkout.path / "result").unlink()
        assert files_in(checkout) == before
    assert fat.files() == stored


def test_a_changed_dependency_costs_that_package(fat, live):
    checkout = Checkout(fat, {"requirements.txt": "left\n-r more.txt", "more.txt": "right"}).use()
    first = fat.built()
    checkout.write({"more.txt": "right  # a comment"})
    assert fat("key").stdout == f"{first.key}\n"
    checkout.write({"more.txt": "right\nextra"})
    assert "only the difference, +extra 1.0" in fat.built().stderr
    checkout.write({"environment.yml": "dependencies: [cudatoolkit]"})
    assert "environment.yml would not be followed" in fat.fallback("recipe").reason
    checkout.write({".gitignore": "environment.yml"})
    assert fat("lookup").status == "hit"


def test_only_what_a_command_opens_counts_in_the_key(fat, live):
    checkout = Checkout(fat, {"note": "one", "pages/1.txt": "1", "train.py": ""}).use()
    (checkout.path / "link").symlink_to("note")
    fat.recipe('[install]\nfinish = ["cat link pages/* >/note"]')
    first = fat.built()
    checkout.write({"train.py": "edited", "result.txt": ""})
    assert fat("lookup", "--strict").key == first.key

    checkout.write({"pages/2.md": "2"})
    assert "changed in the checkout: pages/2.md" in fat.built().stderr
    checkout.write({"note": "two"})
    assert fat("run", "--", "cat", "/note").stdout == "two12"

    fat.age(8)
    assert fat("prune").code == 0
    assert fat.files() == []


def test_every_file_counts_where_the_install_cannot_be_observed(fat, live, base):
    without_ctypes = "rm usr/lib/python3*/lib-dynload/_ctypes.*"
    fat.env["FATSQSH_BASE"] = changed_base(base, fat.tmp_dir / "bare.sqsh", without_ctypes)
    checkout = Checkout(fat, {"note": "one", "train.py": ""}).use()
    fat.recipe('[install]\nfinish = ["cp note /note"]')
    assert "every edit of the checkout builds again" in fat.built().stderr
    assert fat("lookup").status == "hit"
    checkout.write({"train.py": "edited"})
    assert fat("lookup").status == "miss"


def writing_step(file):
    return f'[[step]]\nrun = ["mkdir -p pkg; echo V = 7 >pkg/{file}"]'


@pytest.mark.parametrize("cache", ["--strict", NO_CACHE])
def test_a_generated_module_reaches_the_job_and_any_other_file_is_refused(fat, live, cache):
    checkout = Checkout(fat, {"pkg/__init__.py": "from pkg._version import V"}).use()
    run = ["run", cache, f"--chdir={checkout.path}", "--", "python3", "-Bc"]
    fat.recipe(writing_step("_version.py"))
    assert fat(*run, "import pkg; print(pkg.V)").stdout == "7\n"
    fat.recipe(writing_step("_native.so"))
    refused = fat(*run, "print('ran')")
    assert refused.code != 0
    assert refused.stdout == ""
    assert "wrote into the source: pkg/_native.so" in refused.stderr
    assert [path.name for path in (checkout.path / "pkg").iterdir()] == ["__init__.py"]


def test_a_product_in_the_build_directory_is_refused_and_a_build_systems_files_are_not(fat, live):
    Checkout(fat, {"train.py": ""}).use()
    scratch = "lib.linux/a.so temp.linux/a.txt cmake/CMakeCache.txt cmake/rules.ninja"

    def make(files):
        script = f"mkdir -p build/lib.linux build/temp.linux build/cmake; cd build; touch {files}"
        fat.recipe(f'[install]\nfinish = ["{script}"]')
        return fat("run", "--", "true")

    assert make(scratch).code == 0
    refused = make(f"{scratch} table.bin cmake/libk.so")
    assert refused.code != 0
    assert "wrote into the source: build/cmake/libk.so, build/table.bin\n" in refused.stderr


def test_a_live_image_does_not_run_without_the_checkout(fat, live):
    Checkout(fat, {"requirements.txt": "left"}).use()
    files = subprocess.check_output(["unsquashfs", "-l", fat.built().layers[-1]], text=True)
    assert [line for line in files.split() if "opt/src/" in line] == [
        "squashfs-root/opt/src/.fatsqsh-live"
    ]
    (fat.tmp_dir / "checkout/.fatsqsh-live").touch()  # what an uncovered source-dir holds
    job = fat("run", "--", "echo", "ran")
    assert (job.code, job.stdout) == (1, "")
    assert "mount the checkout over /opt/src" in job.stderr


@pytest.mark.parametrize("cache", ["--strict", stress(NO_CACHE)])
def test_uv_run_uses_the_baked_packages(fat, live, web, base, cache):
    with_uv = f"cp {BIN}/uv usr/local/bin"
    fat.env["FATSQSH_BASE"] = changed_base(base, fat.tmp_dir / "uv.sqsh", with_uv)
    checkout = Checkout(fat, static_project(".", requires=["left"])).use()
    lock = [BIN / "uv", "lock", "--quiet", "--no-cache", f"--default-index={web.url}/simple/"]
    subprocess.run(lock, cwd=checkout.path, check=True, env={"PATH": "/usr/bin"})
    first = fat.built()
    checkout.write({"app.py": "VERSION = 'edited'"})
    assert fat("key").stdout == f"{first.key}\n"
    web.requests.clear()
    show = "import app, left; print(app.VERSION, left.VERSION)"
    job = fat("run", cache, f"--chdir={checkout.path}", "--", "uv", "run", "python", "-Bc", show)
    assert job.stdout == "edited 1.0\n", job
    assert not (checkout.path / ".venv").exists()
    assert bool(web.requests) == (cache == NO_CACHE)


def test_requirements_takes_a_projects_dependencies(fat, web):
    fat.env["FATSQSH_TARBALL"] = None
    fat.recipe(None)
    file = fat.write("pyproject.toml", SETUPTOOLS)
    assert fat("key", "--requirements", file).stdout == fat("key", "--package=left").stdout
    file.write_text(SETUPTOOLS + '[tool.uv.sources]\nleft = { path = "fork" }')
    assert "[tool.uv.sources] would not be followed" in fat("key", "--requirements", file).stderr
    file.write_text('[project]\ndynamic = ["dependencies"]')
    assert "lists no [project] dependencies" in fat("key", "--requirements", file).stderr


def test_pyproject_gives_the_base_and_the_recipe_unless_the_call_does(fat, base):
    table = '[tool.fatsqsh]\nbase = "../b.sqsh"\n[tool.fatsqsh.install]\nfinish = ["echo 1 >/a"]'
    Checkout(fat, {"pyproject.toml": table, "App/note": "one"}).use()
    shutil.copy(base, fat.tmp_dir / "b.sqsh")
    inputs = fat.manifest(fat.built(FATSQSH_BASE=None, FATSQSH_RECIPE=None))["inputs"]
    assert inputs["base"]["path"] == str(fat.tmp_dir / "b.sqsh")
    assert inputs["install"]["finish"] == ["echo 1 >/a"]
    inputs = fat.manifest(fat.built())["inputs"]
    assert inputs["base"]["path"] == str(base)
    assert inputs["install"]["finish"] == ["cat App/note > /note"]


def test_a_lock_that_git_ignores_hides_no_requirement_and_no_word_of_a_script_is_kept(fat, live):
    files = static_project(".") | {"requirements.txt": "-r more.txt", "more.txt": "right==1.0"}
    files["./pyproject.toml"] += "# CANARY"
    checkout = Checkout(fat, files | {".gitignore": "uv.lock"}).use()
    lock = 'version = 1\n[[package]]\nname = "app"\nversion = "1.0"\nsource = { editable = "." }'
    checkout.write({"uv.lock": lock})
    fat.built()
    checkout.write({"app.py": "edited"})
    assert fat("lookup").status == "hit"
    checkout.write({"more.txt": "right==2.0"})
    assert fat("lookup").status == "miss"
    (record,) = fat.cache.glob("reads/*")
    assert "CANARY" not in record.read_text()
