"""What a source says to install is installed."""

import pytest

from tests.support.artifacts import PACKAGES, project, read, wheel
from tests.support.bases import preinstalled, use_base
from tests.support.checkouts import Checkout
from tests.support.marks import first_is_quick
from tests.support.projects import BACKEND, dynamic_project, static_project

APP = static_project(".", requires=["left"])
RUFF = {"pyproject.toml": "[tool.ruff]\nline-length = 100\n", "requirements.txt": "left"}


def assert_prints(fat, code, expected, **env):
    job = fat("run", "--strict", "--", "python3", "-c", code, **env)
    assert job.stdout == f"{expected}\n", job
    return job


def test_a_recipe_that_names_nothing_to_install_keeps_the_default(fat, web):
    web.put(*BACKEND)
    Checkout(fat, APP).use()
    fat.recipe('[job-env]\nNOTE = "mine"')
    show = "import os; os.chdir('/'); import app, left; print(app.__file__, os.environ['NOTE'])"
    assert_prints(fat, show, "/opt/src/app.py mine")


def test_a_pyproject_with_only_the_settings_of_tools_is_no_project(fat, web):
    Checkout(fat, RUFF | {"train.py": ""}).use()
    fat.recipe(None)
    assert_prints(fat, "import left; print(left.VERSION)", "1.0")
    assert "train" not in fat.manifest(fat("build"))["packages"]


@pytest.mark.parametrize("installer", first_is_quick(["pip", "uv"]))
def test_the_tarballs_wheel_satisfies_what_the_bases_release_does_not(fat, web, base, installer):
    use_base(fat, base, preinstalled("app", "1.0"))
    web.put(*wheel("plugin", requires=["app>=2"]))
    fat.recipe(f'[install]\ninstaller = "{installer}"')
    fat.tarball(project("2.0", requirements="plugin"))
    show = f"import app, glob, plugin; print(app.VERSION, len(glob.glob('/{PACKAGES}/app*')))"
    assert_prints(fat, show, "2.0 2")


def test_the_bases_release_stands_while_the_bases_packages_insist_on_it(fat, web, base):
    insists = f"echo 'Requires-Dist: app==1.0' >>{PACKAGES}/vision-1.0.dist-info/METADATA"
    use_base(fat, base, preinstalled("app", "1.0") + preinstalled("vision", "1.0") + insists)
    fat.recipe(None)
    fat.tarball(project("2.0", requirements="vision"))
    assert fat.manifest(fat.built())["packages"].items() >= {"app": "2.0", "vision": "1.0"}.items()


@pytest.mark.parametrize("path", ["ci/pins.txt", "/opt/src/ci/pins.txt", "CHECKOUT/ci/pins.txt"])
@pytest.mark.stress
def test_a_file_that_a_variable_names_is_an_input(fat, web, path):
    web.put(*BACKEND)
    files = dynamic_project(".", requires=["right"]) | {"ci/pins.txt": "-c more.txt"}
    checkout = Checkout(fat, files | {"ci/more.txt": "right==2.0"}).use()
    fat.recipe('[install]\npass-env = ["PIP_CONSTRAINT"]')
    fat.env["PIP_CONSTRAINT"] = path.replace("CHECKOUT", str(checkout.path))
    assert fat.manifest(fat.built())["layers"]
    checkout.write({"ci/more.txt": "right==1.0"})
    built = assert_prints(fat, "import right; print(right.VERSION)", "1.0")
    assert "runs again: ci/more.txt changed" in built.stderr


@pytest.mark.parametrize("line", first_is_quick(["right @ URL", "URL", "vendor/NAME"]))
def test_a_fork_with_the_bases_version_is_installed(fat, web, base, line):
    use_base(fat, base, preinstalled("right", "1.0"))
    name, data = wheel("right", "1.0", code="FORK = True")
    line = line.replace("URL", web.put(name, data)).replace("NAME", name)
    fat.recipe("[install]\nwheels = []")
    fat.tarball({"requirements.txt": f"left\n{line}", f"vendor/{name}": data})
    assert_prints(fat, "import right; print(right.FORK)", "True")


@pytest.mark.parametrize(
    "setting, line, installer",
    [
        ("only-binary = :all:", "", "uv"),
        ("prefer-binary = 1", "", "pip"),
        ("", "--prefer-binary", "pip"),
    ],
)
def test_uv_follows_pips_settings_or_leaves_the_install_to_pip(
    fat, web, base, setting, line, installer
):
    settings = f"{setting}\\nproxy = {web.url}\\ntrusted-host = index.invalid\\ntimeout = 9"
    use_base(fat, base, f"printf '[global]\\n{settings}\\n' >etc/pip.conf")
    web.put(*BACKEND)
    web.put("left-9.0.tar.gz", static_project("left-9.0", "9.0", name="left"))
    fat.tarball({"requirements.txt": f"{line}\nleft"})
    fat.recipe('[install]\ninstaller = "uv"')
    # Only through the proxy does this name lead anywhere. The server answers as one too.
    answer = fat.built(PIP_INDEX_URL="http://index.invalid/simple/")
    assert read(answer.image, f"{PACKAGES}/left-1.0.dist-info/INSTALLER").strip() == installer
