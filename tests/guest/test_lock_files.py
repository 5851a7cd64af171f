"""Projects with a uv.lock or a pylock.toml, which real uv makes against packages on loopback."""

import json
import shutil
import subprocess
import tempfile
import zipfile
from pathlib import Path

import pytest

from tests.support.artifacts import PACKAGES, read, wheel
from tests.support.bases import VENV, preinstalled, use_base
from tests.support.driver import BIN, REPOSITORY
from tests.support.marks import first_is_quick
from tests.support.projects import BACKEND, dynamic_project, static_project
from tests.support.web import require_login, web_server

STEP = '[[step]]\nproject = "App"\n'
EXPORT = "export --format=pylock.toml --output-file=pylock.toml"
VERSIONS = "import importlib.metadata as m, json\n"
VERSIONS += "print(json.dumps({d.name: d.version for d in m.distributions()}))"


@pytest.fixture(autouse=True)
def setting(fat, web):
    web.put(*BACKEND)
    fat.recipe(STEP)
    # Should uv turn to its own default index, this proxy keeps it on this machine.
    fat.env["https_proxy"] = web.url


@pytest.fixture
def mirror(fat):
    with web_server(fat.tmp_dir / "mirror") as server:
        server.put(*BACKEND)
        server.put(*wheel("left", "9.0"))
        yield server


def locked(fat, files, command="lock", directory="App"):
    """The files, and the lock that a command of uv makes for them."""
    top = Path(tempfile.mkdtemp(dir=fat.tmp_dir))
    for name, content in files.items():
        fat.write(top / name, content)
    env = {name: fat.env[name] for name in ("HOME", "https_proxy")}
    env |= {"UV_DEFAULT_INDEX": fat.env["PIP_INDEX_URL"], "UV_PYTHON": "/usr/bin/python3"}
    subprocess.run([BIN / "uv", "-qn", *command.split()], cwd=top / directory, env=env, check=True)
    lock = f"{directory}/pylock.toml" if "pylock" in command else f"{directory}/uv.lock"
    return files | {lock: (top / lock).read_text()}


def app(settings="", **arguments):
    files = static_project("App", **{"requires": ["left"], "test": ["right"], **arguments})
    files["App/pyproject.toml"] += settings
    return files


def packages(fat, **env):
    return fat.manifest(fat.built(**env))["packages"]


@pytest.mark.stress
def test_the_example_of_a_workspace(fat, web, base):
    # The venv was made by an earlier patch release, for which `uv sync` would delete it.
    script = VENV % "false" + "echo 'version = 3.11.0' >>opt/venv/pyvenv.cfg\n"
    use_base(fat, base, script + preinstalled("own", "1", "opt/venv/lib/python3.11/site-packages"))
    for name in ("einops", "regex", "tqdm", "pytest", "mkdocs"):
        web.put(*wheel(name))
    example = REPOSITORY / "examples/uv-workspace"
    paths = [*example.rglob("*.py"), *example.rglob("*.toml")]
    files = {str(path.relative_to(example)): path.read_text() for path in paths}
    files = locked(fat, files, directory=".")
    web.put(*wheel("einops", "2.0"))
    fat.recipe(files["recipe.toml"])
    fat.tarball(files)
    fat.built()

    fat.tarball(files | {"packages/tokens/src/tokens/__init__.py": "VOCABULARY_SIZE = 512"})
    web.requests.clear()
    answer = fat.built()
    assert fat.reused(answer) == {"step 1": True}
    assert not web.requests
    assert "3.11.0" in read(answer.image, "opt/venv/pyvenv.cfg")
    expected = dict.fromkeys(["trainer", "tokens", "einops", "regex", "tqdm", "pytest"], "1.0")
    show = 'python3 -m trainer; python3 -c "$0"'
    said, versions = fat("run", "--strict", "--", "sh", "-c", show, VERSIONS).stdout.splitlines()
    assert said.startswith("512 tokens, with /opt/venv/")
    assert json.loads(versions) == expected | {"own": "1"}


@pytest.mark.parametrize("command", ["lock", f"{EXPORT} --extra=test"])
@pytest.mark.stress
def test_a_lock_is_followed_into_the_systems_python(fat, web, mirror, command):
    sources = """[tool.uv.sources]
        near = { path = "../near", editable = true }
        vendored = { path = "../vendored" }
        [tool.uv]
        override-dependencies = ["right==1.0"]"""
    files = app(sources, requires=["left", "near", "vendored"], test=["right>=2"])
    files |= static_project("near", name="near") | static_project("vendored", name="vendored")
    files = locked(fat, files, command)
    fat.recipe(STEP + 'extras = ["test"]')
    fat.env["PIP_INDEX_URL"] = f"{mirror.url}/simple/"
    fat.env["UV_INDEX"] = f"{mirror.url}/simple/"
    for changed, is_reused in (
        ("App/app", False),
        ("near/near", True),
        ("vendored/vendored", False),
    ):
        fat.tarball(files | {f"{changed}.py": "# changed"})
        answer = fat.built()
        assert fat.reused(answer) == {"step 1": is_reused}
    found = fat.manifest(answer)["packages"]
    assert found.items() >= {"app": "1.0", "left": "1.0", "right": "1.0"}.items()
    assert "pip" in found
    assert read(answer.image, f"{PACKAGES}/near.pth") == "/opt/src/near\n"
    assert read(answer.image, f"{PACKAGES}/vendored.py") == "# changed"
    listing = fat.spawn("unsquashfs", "-l", answer.image).wait().stdout
    assert f"{PACKAGES}/left/__pycache__/__init__.cpython-311.pyc" in listing
    assert ".venv" not in listing


@pytest.mark.parametrize("command", ["lock", EXPORT])
def test_a_lock_that_is_out_of_date_is_refused_before_the_install(fat, command):
    files = locked(fat, app(), command)
    fat.tarball(files | app(requires=["left", "extra"]))
    assert "is out of date" in fat.fallback("recipe").reason
    assert not list(fat.cache.glob("deps/*.json"))


def test_frozen_installs_a_lock_that_is_out_of_date(fat):
    fat.tarball(locked(fat, app()) | app(requires=["left", "extra"]))
    fat.recipe(STEP + 'args = ["--frozen"]')
    assert "extra" not in packages(fat)


def test_a_file_that_does_not_match_its_hash_is_refused(fat, web):
    name, _ = wheel("left")
    files = locked(fat, app())
    wrong = f'{name}", hash = "sha256:{"0" * 64}"'
    lines = files["App/uv.lock"].splitlines()
    lines = [line.partition(name)[0] + wrong + " }," if name in line else line for line in lines]
    fat.tarball(files | {"App/uv.lock": "\n".join(lines)})
    assert "Hash mismatch" in fat.fallback("recipe").stderr


@pytest.mark.parametrize(
    "declared",
    [
        'dynamic = ["version", "dependencies", "optional-dependencies"]',
        'dynamic = ["version"]\ndependencies = ["left"]\noptional-dependencies = { test = [] }',
    ],
)
@pytest.mark.stress
def test_a_member_with_dynamic_metadata(fat, declared):
    def member(version, requires):
        files = dynamic_project("App/lib", version, requires, name="lib")
        files["App/lib/pyproject.toml"] += f'[project]\nname = "lib"\n{declared}'
        return {
            name: text.replace('["left"]', json.dumps(requires)) for name, text in files.items()
        }

    root = {"App/pyproject.toml": '[tool.uv.workspace]\nmembers = ["lib"]'}
    files = locked(fat, root | member("1.0", ["left"]))
    fat.recipe('[[step]]\nproject = "App/lib"')
    for version in ("1.0", "2.0"):
        fat.tarball(files | member(version, ["left"]))
        answer = fat.built()
    assert fat.reused(answer) == {"step 1": True}
    assert fat.manifest(answer)["packages"].items() >= {"lib": "2.0", "left": "1.0"}.items()
    fat.tarball(files | member("2.0", ["left", "right"]))
    assert "App/uv.lock is out of date; run `uv lock`" in fat.fallback("recipe").reason


def test_a_pylock_that_leaves_the_project_out_and_has_groups(fat):
    files = app('[dependency-groups]\nlint = ["extra"]\ndocs = ["right"]')
    files = locked(fat, files, f"{EXPORT} --no-emit-project --all-groups")
    text = files["App/pylock.toml"]
    for name, group in (("extra", "lint"), ("right", "docs")):
        line = f'name = "{name}"\n'
        text = text.replace(line, f"{line}marker = \"'{group}' in dependency_groups\"\n")
    fat.tarball(files | {"App/pylock.toml": f'dependency-groups = ["lint", "docs"]\n{text}'})
    fat.recipe(STEP + 'groups = ["lint"]')
    assert packages(fat).keys() & {"app", "left", "extra", "right"} == {"app", "left", "extra"}


def test_a_later_step_is_not_undone_and_build_settings_count(fat, web):
    settings = """[tool.uv.extra-build-dependencies]
        app = [{ requirement = "left", match-runtime = true }]"""
    files = app(settings, requires=["left", "right<2"])
    files["App/hooks.py"] = "import left\nfrom backend import *"
    old = 'build-backend = "backend"'
    new = 'build-backend = "hooks"\nbackend-path = ["."]'
    files["App/pyproject.toml"] = files["App/pyproject.toml"].replace(old, new)
    fat.tarball(locked(fat, files))
    fat.recipe(STEP + '[[step]]\npackages = ["right==2.0"]')
    assert packages(fat).items() >= {"app": "1.0", "right": "2.0"}.items()


@pytest.mark.parametrize(
    "name", first_is_quick(["PIP_INDEX_URL", "UV_INDEX", "NETRC", "UV_INDEX_OURS_PASSWORD"])
)
def test_a_login_for_the_projects_index(fat, web, name):
    index = fat.env["PIP_INDEX_URL"]
    settings = f'[[tool.uv.index]]\nname = "ours"\nurl = "{index}"\ndefault = true'
    fat.tarball(locked(fat, app(settings)))
    require_login(web, b"ci:sesame-42")
    values = {
        "PIP_INDEX_URL": index.replace("//", "//ci:sesame-42@"),
        "UV_INDEX": "ours=" + index.replace("//", "//ci:sesame-42@"),
        "NETRC": fat.write("logins", "machine 127.0.0.1 login ci password sesame-42"),
        "UV_INDEX_OURS_PASSWORD": "sesame-42",
    }
    install = '[install]\nsecrets = ["NETRC", "UV_INDEX_OURS_PASSWORD"]\n'
    if name.endswith("PASSWORD"):
        install += 'env = { UV_INDEX_OURS_USERNAME = "ci" }\n'
    fat.recipe(install + STEP)
    assert "left" in packages(fat, **{"PIP_INDEX_URL": None, name: values[name]})


@pytest.mark.stress
def test_a_host_of_the_lock_that_cannot_be_reached_is_not_replaced(fat, web, mirror):
    fat.tarball(locked(fat, app()))
    web.tricks["*"] = lambda handler: handler.send(503, b"")
    fat.recipe(STEP + "env = { UV_HTTP_RETRIES = 0 }")
    answer = fat.fallback("download", PIP_INDEX_URL=f"{mirror.url}/simple/")
    assert "make the lock against that mirror" in answer.reason
    assert not mirror.asked_for("left")


@pytest.mark.stress
def test_uv_comes_from_the_index_for_a_venv_without_pip(fat, web, base):
    use_base(fat, base, VENV % "false")
    fat.tarball(locked(fat, app()))
    name, data = wheel("uv")
    web.put(name, data)
    with zipfile.ZipFile(web.directory / name, "a") as archive:
        archive.write(BIN / "uv", "uv-1.0.data/scripts/uv")
    fat.env["PATH"] = fat.env["PATH"].replace(f"{BIN}:", "")
    if shutil.which("uv", path=fat.env["PATH"]):
        pytest.skip("this machine has a uv that would be lent")
    expected = {"app": "1.0", "left": "1.0"}
    assert packages(fat) == expected


def test_a_malformed_lock_is_refused(fat):
    fat.tarball(app() | {"App/uv.lock": "package = [1]"})
    assert "step 1: the lock file of 'App'" in fat.fallback("recipe").reason


def test_wheels_in_the_source_are_inputs(fat):
    name, data = wheel("local")
    files = app('[tool.uv]\nfind-links = ["wheels"]', requires=["local"])
    fat.tarball(locked(fat, files | {f"App/wheels/{name}": data}))
    fat.recipe(f"[install]\nwheels = []\n{STEP}")
    assert "local" in packages(fat)


def test_a_new_member_makes_the_lock_out_of_date(fat):
    files = locked(fat, app('[tool.uv.workspace]\nmembers = ["more/*"]'))
    fat.tarball(files)
    fat.built()
    fat.tarball(files | static_project("App/more/new", name="new"))
    assert "is out of date" in fat.fallback("recipe").reason


def test_an_index_of_the_lock_is_not_asked_when_there_is_a_mirror(fat, web, mirror):
    files = locked(fat, app())
    with web_server(fat.tmp_dir / "origin") as origin:
        text = files["App/uv.lock"].replace(f"{web.url}/simple/", f"{origin.url}/simple")
        fat.tarball(files | {"App/uv.lock": text})
        found = packages(fat, UV_DEFAULT_INDEX=f"{mirror.url}/simple/")
        assert not origin.requests
    assert found["left"] == "1.0"


def test_a_workspace_without_a_lock_never_asks_the_index_for_its_members(fat, web):
    project = '[project]\nname = "app"\nversion = "1"\ndependencies = ["left"]\n'
    fat.tarball({"pyproject.toml": project + "[tool.uv.sources]\nleft = { workspace = true }\n"})
    fat.recipe('[[step]]\nproject = "."')
    assert "run `uv lock`" in fat.fallback("recipe").reason
    assert web.asked_for("left") == []
