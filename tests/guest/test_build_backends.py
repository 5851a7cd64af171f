"""A checkout for each common build backend: the image has what plain pip gives.

The base has an old release of the project, where Debian's packages put theirs.
"""

import os
import shutil

import pytest

from scripts.debian import debian_base
from tests.support import real
from tests.support.checkouts import Checkout

pytestmark = pytest.mark.stress


PROJECT = """
[project]
name = "app"
version = "1.0"
description = "The tests' own"
dependencies = ["tabulate"]
scripts = { app = "app:main" }
"""
MODULE = 'import tabulate\nWHO = "the checkout"\ndef main(): print("main of", WHO)\n'
EXTENSION = """#include <Python.h>
static struct PyModuleDef module = {PyModuleDef_HEAD_INIT, "native", "compiled", -1, NULL};
PyMODINIT_FUNC PyInit_native(void) { return PyModule_Create(&module); }
"""
MESON = """project('app', 'c')
python = import('python').find_installation(pure: false)
python.install_sources('PACKAGE/__init__.py', subdir: 'app')
python.extension_module('native', 'native.c', install: true, subdir: 'app')
"""
CMAKE = """cmake_minimum_required(VERSION 3.20)
project(app LANGUAGES C)
find_package(Python COMPONENTS Interpreter Development.Module REQUIRED)
python_add_library(native MODULE native.c WITH_SOABI)
install(TARGETS native DESTINATION app)
"""
# For each backend: its module, further settings, and further files.
BACKENDS = {
    "setuptools": ("setuptools.build_meta", '[tool.setuptools.packages.find]\nwhere = ["TOP"]', {}),
    "hatchling": ("hatchling.build", "", {}),
    "flit-core": ("flit_core.buildapi", "", {}),
    "poetry-core": ("poetry.core.masonry.api", "", {}),
    "pdm-backend": ("pdm.backend", "", {}),
    "meson-python": ("mesonpy", "", {"meson.build": MESON, "native.c": EXTENSION}),
    "scikit-build-core": (
        "scikit_build_core.build",
        "",
        {"CMakeLists.txt": CMAKE, "native.c": EXTENSION},
    ),
    "uv-build": ("uv_build", '[tool.uv.build-backend]\nmodule-root = "TOP"', {}),
}
# A script's own directory comes first on the search path, and the checkout's top is not on it.
TRAIN = """
import importlib.metadata, importlib.util, subprocess, app
print(app.WHO, importlib.metadata.version("app"), flush=True)
subprocess.run(["app"], check=True)
print(importlib.util.find_spec("app.native") and __import__("app.native").native.__doc__)
print(sorted({one.name for one in importlib.metadata.distributions()} - {"editables"}))
"""
SHOW = ["python3", "-B", "/opt/src/scripts/train.py"]
VERSION = ["python3", "-c", "import importlib.metadata as m; print(m.version('app'))"]
HIT = ("run", "--strict", "--")
PIP_INSTALL = "cd /opt/src; python3 -m pip install .; cd /"


@pytest.fixture(autouse=True)
def real_base(fat):
    fat.recipe(None)
    fat.env |= {"FATSQSH_BASE": real.base("dpkg"), "PIP_FIND_LINKS": real.WHEELS}
    fat.env["FATSQSH_LAYERED"] = "1"


def build_system(module, *requires):
    return f'[build-system]\nrequires = {list(requires)}\nbuild-backend = "{module}"\n'


def assert_prints(job, expected):
    assert job.stdout == expected, job
    assert "is not followed" not in job.stderr


def project_files(backend, top):
    """`top` is the directory that holds the package."""
    module, settings, more = BACKENDS[backend]
    package = os.path.normpath(f"{top}/app")
    return {
        "pyproject.toml": build_system(module, backend) + PROJECT + settings.replace("TOP", top),
        f"{package}/__init__.py": MODULE,
        "scripts/train.py": TRAIN,
        **{name: text.replace("PACKAGE", package) for name, text in more.items()},
    }


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_checkout_in_either_layout(fat, backend):
    """Plain pip's result does not depend on the layout."""
    files = project_files(backend, top=".")
    checkout = Checkout(fat, files).use()
    expected = real.with_plain_pip("dpkg", PIP_INSTALL, SHOW, checkout.path)
    native = "compiled" if "native.c" in files else "None"
    assert expected.startswith(f"the checkout 1.0\nmain of the checkout\n{native}\n")
    assert_prints(fat(*HIT, *SHOW), expected)

    shutil.rmtree(checkout.path / "app")
    checkout.write(project_files(backend, top="src"))
    assert_prints(fat(*HIT, *SHOW), expected)


FROM_GIT = '[project]\nname = "app"\ndynamic = ["version"]\n'
VERSIONED = {
    "setuptools-scm": {
        "pyproject.toml": build_system("setuptools.build_meta", "setuptools", "setuptools-scm")
        + f"{FROM_GIT}[tool.setuptools_scm]\n"
    },
    "hatch-vcs": {
        "pyproject.toml": build_system("hatchling.build", "hatchling", "hatch-vcs")
        + f'{FROM_GIT}[tool.hatch.version]\nsource = "vcs"\n'
    },
    "setup.py": {
        "pyproject.toml": build_system("setuptools.build_meta", "setuptools"),
        "setup.py": """import setuptools, subprocess
commit = subprocess.check_output(["git", "rev-parse", "--short", "HEAD"], text=True).strip()
setuptools.setup(name="app", version=f"1.0+g{commit}", packages=["app"])""",
    },
}


def tagged_checkout(fat, kind):
    checkout = Checkout(fat, {"app/__init__.py": "", **VERSIONED[kind]}).use()
    checkout.git("tag", "--annotate", "--message=release", "v2.5.0")
    return checkout


def version_by_pip(checkout):
    return real.with_plain_pip("dpkg", PIP_INSTALL, VERSION, checkout.path)


@pytest.mark.parametrize("kind", VERSIONED)
def test_a_version_from_git(fat, kind):
    checkout = tagged_checkout(fat, kind)
    checkout.git("commit", "--allow-empty", "--message=after the tag")
    expected = version_by_pip(checkout)
    assert expected.startswith(("2.5.1.dev1+g", "1.0+g"))
    assert_prints(fat(*HIT, *VERSION), expected)
    assert fat("run", "--", "test", "-L", "/opt/src/.git").code == 1


def test_the_version_follows_git_under_one_key_also_on_a_base_without_git(fat):
    fat.env["FATSQSH_BASE"] = debian_base()
    checkout = tagged_checkout(fat, "setuptools-scm")
    key = fat("key").stdout
    assert fat("run", "--strict", "--", *VERSION).stdout == "2.5.0\n"
    checkout.git("commit", "--allow-empty", "--message=after the tag")
    assert fat("key").stdout == key
    assert fat("lookup").status == "miss"
    assert_prints(fat(*HIT, *VERSION), version_by_pip(checkout))
    assert fat("rm", key.strip()).code == 0
    assert not list(fat.cache.glob("sources/*"))


@pytest.mark.parametrize("has_git", [True, False], ids=["git", "no git"])
def test_the_version_of_a_shallow_clone_with_an_edit(fat, has_git):
    if not has_git:
        fat.env["FATSQSH_BASE"] = debian_base()
    checkout = tagged_checkout(fat, "setuptools-scm")
    checkout.git("commit", "--allow-empty", "--message=the next release")
    checkout.git("tag", "v3.0rc1")
    checkout.git("clone", "--depth=1", f"file://{checkout.path}", "../shallow")
    checkout.path = fat.tmp_dir / "shallow"
    checkout.use().write({"app/__init__.py": "# edited"})
    expected = version_by_pip(checkout)
    assert expected.startswith("3.0rc2.dev0+g")
    assert fat("run", "--strict", "--", *VERSION).stdout == expected
