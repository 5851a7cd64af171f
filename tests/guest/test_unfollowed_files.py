"""Without a recipe, a source's dependency files are followed, or else the build is refused."""

import json
import re

import pytest

from fatsqsh.core.build_records import CheckoutOrigin
from fatsqsh.core.causes import InstallError
from fatsqsh.core.recipe import Additions, parse_recipe
from fatsqsh.plan.plan import Plan
from tests.support.artifacts import wheel
from tests.support.checkouts import Checkout
from tests.support.projects import BACKEND, static_project

APP = static_project(".", requires=["right"])
POETRY_LOCK = {
    "poetry.lock": '[[package]]\nname = "Right"\nversion = "1.0"\n'
    '[[package]]\nname = "left"\nversion = "1.0"\n'
}
PIPENV_LOCK = {"Pipfile.lock": json.dumps({"default": {"right": {"version": "==1.0"}}})}
UV_LOCK = {"uv.lock": "version = 1"}
CONDA = {"environment.yml": "dependencies: [right=1.0]"}
EXPORT = {"requirements.txt": 'right==1.0 ; python_version >= "3" \\\n  --hash=sha256:00\n'}
STEP = '[[step]]\nproject = "."\n'


def with_settings(text):
    return APP | {"./pyproject.toml": APP["./pyproject.toml"] + text}


def in_app(files):
    return {f"App/{name}": content for name, content in files.items()}


GIT_SOURCE = with_settings('[tool.uv.sources]\nright = { git = "https://git.example/right" }\n')


@pytest.fixture
def plan_of(tmp_dir):
    def plan_of(files, recipe="", is_checkout=True, packages=()):
        for name, content in files.items():
            (tmp_dir / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_dir / name).write_bytes(content.encode() if isinstance(content, str) else content)
        install = parse_recipe(recipe).with_additions(Additions(packages=packages)).install
        return Plan(tmp_dir, install, {}, CheckoutOrigin("/work") if is_checkout else None)

    return plan_of


@pytest.mark.parametrize(
    "files, is_checkout, named",
    [
        (APP | POETRY_LOCK, True, "poetry.lock would not be followed; run `poetry export"),
        (APP | POETRY_LOCK | {"requirements.txt": "right"}, True, "poetry.lock"),
        (APP | POETRY_LOCK | {"requirements.txt": "right==2.0"}, True, "poetry.lock"),
        (APP | POETRY_LOCK | {"requirements.txt": "left==1.0"}, True, "poetry.lock"),
        (APP | {"pdm.lock": ""}, True, "pdm.lock"),
        (PIPENV_LOCK, True, "Pipfile.lock"),
        (GIT_SOURCE, True, "[tool.uv.sources] would not be followed; run `uv lock`"),
        (with_settings('[[tool.poetry.source]]\nname = "x"'), True, "[tool.poetry.source]"),
        (APP | {"uv.toml": 'index-url = "https://index.example"'}, True, "uv.toml's index-url"),
        (CONDA | {"train.py": ""}, True, "environment.yml"),
        (CONDA | {"requirements.txt": "right"}, True, "environment.yml"),
        (CONDA | APP | UV_LOCK, True, "environment.yml"),
        (in_app(CONDA), False, "App/environment.yml"),
        (in_app(POETRY_LOCK | {"src/requirements.txt": "right"}), False, "App/poetry.lock"),
        (in_app(UV_LOCK | dict([wheel("app")])), False, "App/uv.lock"),
    ],
)
@pytest.mark.parametrize("packages", [(), ["extra"]])
def test_a_file_that_would_be_ignored_is_refused(plan_of, files, is_checkout, named, packages):
    with pytest.raises(InstallError, match=re.escape(named)):
        plan_of(files, is_checkout=is_checkout, packages=packages)


@pytest.mark.parametrize(
    "files, recipe, notes",
    [
        (APP, "", []),
        (APP | POETRY_LOCK | EXPORT, "", []),
        (PIPENV_LOCK | EXPORT | {"Pipfile": ""}, "", []),
        (GIT_SOURCE | POETRY_LOCK | UV_LOCK, "", []),
        (APP | {"docs/environment.yml": "", "examples/a/poetry.lock": ""}, "", []),
        (APP | POETRY_LOCK, STEP, ["poetry.lock is not followed; run `poetry export"]),
        (GIT_SOURCE | CONDA, STEP, ["environment.yml", "[tool.uv.sources]"]),
        (APP | {"requirements.txt": "left"}, STEP, ["requirements.txt is not followed"]),
        (CONDA | EXPORT, '[install]\nrequirements = ["requirements.txt"]', []),
        (APP | UV_LOCK, '[install]\npackages = ["."]', ["uv.lock is not followed"]),
        (APP, '[install]\npackages = ["left"]', ["the project at the top of the source is not"]),
        (APP | POETRY_LOCK, '[install]\nfinish = ["poetry install"]', []),
    ],
)
def test_an_export_a_followed_lock_or_a_recipe_settles_it(plan_of, files, recipe, notes):
    found = plan_of(files, recipe).notes
    assert len(found) == len(notes), found
    assert all(text in note for text, note in zip(notes, found, strict=True)), found


@pytest.mark.parametrize(
    "setup, followed", [("open('requirements.txt')", False), ("open('doc/requirements.txt')", True)]
)
def test_a_requirements_file_that_setup_py_reads_is_left_to_it(plan_of, setup, followed):
    plan = plan_of(APP | {"requirements.txt": "left", "setup.py": setup})
    assert bool(plan.requirement_files) == followed


def test_a_poetry_project_is_refused_until_its_lock_is_exported(fat, web):
    web.put(*BACKEND)
    checkout = Checkout(fat, APP | POETRY_LOCK).use()
    fat.recipe(None)
    command = ["--", "python3", "-c", "import app, right; print(right.VERSION)"]
    refused = fat("run", *command)
    assert (refused.code != 0, refused.stdout) == (True, "")
    assert "poetry.lock would not be followed; run `poetry export" in refused.stderr
    checkout.write({"requirements.txt": "right==1.0"})
    assert fat("run", "--strict", *command).stdout == "1.0\n"
