"""What pip and uv are given, on bases and with indexes as they are in the field."""

import hashlib
import subprocess

import pytest

from tests.support.artifacts import PACKAGES, project, read, tarball, wheel
from tests.support.bases import VENV, preinstalled, use_base
from tests.support.driver import BIN
from tests.support.marks import first_is_quick
from tests.support.web import require_login


@pytest.fixture(params=["pip", "uv"])
def installer(request, fat, web):
    fat.recipe(f'[install]\ninstaller = "{request.param}"')
    return request.param


def packages(fat, **env):
    return fat.manifest(fat.built(**env))["packages"]


def test_the_tarballs_wheel_satisfies_what_names_it(fat, web, installer):
    web.put(*wheel("app", "1.0", ["right<2"]))
    web.put(*wheel("plugin", "1.0", ["app>=1"]))
    requires = ["right", "extra; extra == 'more'"]
    fat.tarball(project("1.1.dev5", "app[more]==1.0\nplugin", requires))
    expected = {"app": "1.1.dev5", "right": "2.0", "extra": "1.0", "plugin": "1.0"}
    assert packages(fat).items() >= expected.items()
    assert not web.asked_for("app-1.0")


def test_uv_links_a_wheels_files_and_leaves_no_second_copy(fat):
    fat.tarball(dict([wheel("app")]))
    fat.recipe('[install]\ninstaller = "uv"')
    count_links = "import app, os; print(os.stat(app.__file__).st_nlink)"
    job = fat("run", "--verbose", "--", "python3", "-c", count_links)
    assert job.stdout == "1\n", job
    assert " + app==" in job.stderr
    assert "falling back to full copy" not in job.stderr


def test_a_docs_file_is_not_installed(fat, web):
    fat.recipe(None)
    fat.tarball(dict([wheel("app"), ("docs/requirements.txt", "absent")]))
    assert "app" in packages(fat)


@pytest.mark.parametrize(
    "file, text",
    first_is_quick(
        [
            ("etc/pip.conf", "[global]\\nindex-url = {}"),
            ("root/.config/pip/pip.conf", "[install]\\nindex_url = {}"),
            ("etc/uv/uv.toml", '[[index]]\\nurl = "{}"\\ndefault = true'),
        ]
    ),
)
def test_uv_uses_the_index_that_the_image_names(fat, web, base, file, text):
    text = text.format(fat.env.pop("PIP_INDEX_URL"))
    use_base(fat, base, f"mkdir -p $(dirname {file}); printf '{text}\\n' >{file}")
    fat.recipe('[install]\ninstaller = "uv"\npackages = ["left"]')
    # Should uv turn to its own default, this proxy keeps it on this machine.
    assert "left" in packages(fat, https_proxy=web.url)


def test_a_package_below_the_venv_is_not_shadowed(fat, base, installer):
    use_base(fat, base, VENV % "true" + preinstalled("right", "1.5+vendor"))
    fat.tarball({"requirements.txt": "left\nright"})
    answer = fat.built()
    assert fat.manifest(answer)["packages"]["right"] == "1.5+vendor"
    assert "/opt/venv/lib/python3.11/site-packages/right" not in listing(fat, answer)


def listing(fat, answer):
    return fat.spawn("unsquashfs", "-l", answer.image).wait().stdout


def test_a_package_of_dpkgs_is_shadowed(fat, base, installer):
    # Debian's own pip is patched to leave such a package alone; Ubuntu's, and the index's, are not.
    patched = "usr/lib/python3/dist-packages/pip/_internal/req/req_uninstall.py"
    script = f"sed -i 's/if not dist.local:/if False:/' {patched}\n"
    script += preinstalled("right", "1.0", "usr/lib/python3/dist-packages", has_record=False)
    use_base(fat, base, script)
    fat.tarball({"requirements.txt": "right>=2"})
    answer = fat.built()
    assert "2.0" in read(answer.image, f"{PACKAGES}/right/__init__.py")
    assert read(answer.image, "usr/lib/python3/dist-packages/right.py")


@pytest.mark.stress
def test_what_replaces_a_package_of_the_base_is_listed(fat, web, base):
    use_base(fat, base, preinstalled("right", "1.5+vendor"))
    fat.recipe('[install]\npackages = ["right==2.0"]')
    expected = [{"name": "right", "old": "1.5+vendor", "new": "2.0"}]
    for commit in ("builds the layer", "reuses it"):
        answer = fat.built("--tarball-id", commit)
        assert "replaced packages of the base: right 1.5+vendor with 2.0" in answer.stderr
        assert answer.replaced == expected
    assert fat("lookup", "--tarball-id", commit).replaced == expected
    assert fat("show", answer.key).replaced == expected
    assert "1.5+vendor" in fat.text("show", answer.key).stdout


@pytest.mark.stress
def test_a_hashed_pin_holds_or_the_build_fails(fat, installer):
    sha256 = hashlib.sha256(wheel("right", "1.0")[1]).hexdigest()
    pin = f"right==1.0 \\\n    --hash=sha256:{sha256}"
    fat.tarball(project(requirements=pin, requires=["right", "left"]))
    assert packages(fat).items() >= {"right": "1.0", "left": "1.0"}.items()
    fat.tarball(project(requirements=pin, requires=["right>=2"]))
    assert "right==1.0" in fat.fallback("recipe").stderr


def test_of_several_wheels_the_one_for_this_python_is_installed(fat, web):
    fat.recipe(None)
    tags = {"cp310-none-any": "absent", "cp311-none-any": "left", "cp312-none-any": "absent"}
    fat.tarball(dict(wheel("app", requires=[tags[tag]], code=f"#{tag}", tag=tag) for tag in tags))
    answer = fat.built()
    assert "cp311" in read(answer.image, f"{PACKAGES}/app/__init__.py")
    assert ".whl" not in listing(fat, answer)


def test_paths_in_packages_start_at_the_top(fat, installer):
    name, data = wheel("local")
    files = {"App/requirements.txt": "right", "App/pins.txt": "right<2", f"App/v/{name}": data}
    fat.tarball(files)
    lines = f'["-c App/pins.txt", "App/v/{name}"]'
    fat.recipe(f'[install]\ninstaller = "{installer}"\nwheels = []\npackages = {lines}')
    assert packages(fat).items() >= {"right": "1.0", "local": "1.0"}.items()


def test_a_recipes_own_uv_reads_the_projects_settings(fat, web):
    settings = '[tool.uv.pip]\nindex-url = "{}"'.format(fat.env.pop("PIP_INDEX_URL"))
    fat.tarball(tarball({"pyproject.toml": settings, "uv": (BIN / "uv").read_bytes()}, ""))
    fat.recipe('[install]\nfinish = ["chmod +x uv; ./uv pip install --system left; rm uv"]')
    assert "left" in packages(fat, https_proxy=web.url)


@pytest.mark.stress
def test_a_venv_without_pip(fat, app, base):
    use_base(fat, base, VENV % "false")
    show = ["--", "python3", "-c", "import app, left; print(left.__file__)"]
    assert fat("run", "--strict", *show).stdout.startswith("/opt/venv/")


def test_a_python_without_any_pip_gets_uv(fat, app, base):
    use_base(fat, base, "rm -r usr/lib/python3/dist-packages/pip")
    assert "left" in packages(fat)
    assert "has no pip" in fat.fallback("base", "--refresh", PATH="/usr/bin:/usr/local/bin").reason


def test_a_wrong_password_is_not_held_against_the_next_caller(fat, web, installer):
    require_login(web, b"ci:correct")
    fat.tarball({"requirements.txt": "left"})
    index = fat.env["PIP_INDEX_URL"]
    refused = fat("build", PIP_INDEX_URL=index.replace("//", "//ci:mistaken@"))
    # uv takes an index that refuses it for one that lacks the package, and does not say so.
    assert refused.cause == {"pip": "download", "uv": "recipe"}[installer]
    fat.built(PIP_INDEX_URL=index.replace("//", "//ci:correct@"))


def test_a_short_outage_of_the_index_is_waited_out(fat, web):
    def answer(handler):
        del web.tricks["*"]
        handler.send(503, b"")

    web.tricks["*"] = answer
    fat.recipe('[install]\npackages = ["left"]')
    answer = fat.built(PIP_RETRIES=0)
    assert "trying again" in fat("show", answer.key, "--log").log


def test_a_failure_is_remembered_only_for_callers_with_the_same_variables(fat):
    fat.recipe('[install]\nsecrets = ["TOKEN"]\nfinish = ["test $TOKEN = correct"]')
    fat.fallback("recipe", TOKEN="mistaken")
    fat.fallback("remembered", TOKEN="mistaken")
    fat.built(TOKEN="correct")


BACKEND = "def build_wheel(directory, *_, **__):\n    name, data = {!r}\n"
BACKEND += "    open(directory + '/' + name, 'wb').write(data)\n    return name"
SOURCE_PACKAGE = {
    "built-1.0/pyproject.toml": '[build-system]\nrequires = ["extra"]\nbuild-backend = "backend"\n'
    'backend-path = ["."]',
    "built-1.0/backend.py": BACKEND.format(wheel("built")),
}


@pytest.mark.parametrize(
    "userinfo, login, in_recipe",
    first_is_quick(
        [
            ("CANARY-token", b"CANARY-token:", False),
            ("ci:CANARY-%23%20", b"ci:CANARY-# ", False),
            ("ci:${PW}", b"ci:CANARY-passed", True),
        ]
    ),
)
def test_an_indexs_login_is_in_no_argument_list(fat, web, userinfo, login, in_recipe):
    require_login(web, login)
    web.put("built-1.0.tar.gz", tarball(SOURCE_PACKAGE))
    index = fat.env.pop("PIP_INDEX_URL").replace("//", f"//{userinfo}@")
    option = f"--index-url {index}" if in_recipe else ""
    fat.recipe(f'[install]\npass-env = ["PW"]\npackages = ["{option}", "built"]')
    trace = ["strace", "-f", "--seccomp-bpf", "-e", "execve", "-s", "9999", "-o", "arguments"]
    fat.built(prefix=trace, PW="CANARY-passed", PIP_INDEX_URL=None if in_recipe else index)
    arguments = (fat.tmp_dir / "arguments").read_text()
    assert "--prefix" in arguments
    assert "CANARY-" not in arguments


def test_a_lone_wheel_gets_its_dependencies(fat, web):
    fat.recipe(None)
    name, data = wheel("app", "1.0+cu12", ["right<2", "extra; extra == 'more'"])
    url = web.put(name, data).replace("+", "%2B")
    packages = fat.manifest(fat.built("--tarball", url))["packages"]
    assert packages["app"] == "1.0+cu12"
    assert packages["right"] == "1.0"
    assert "extra" not in packages


def test_uv_installs_the_same_with_bytecode(fat, app):
    fat.recipe('[install]\ninstaller = "uv"')
    answer = fat.built()
    expected = {"app": "1.0", "left": "1.0", "right": "2.0"}
    assert fat.manifest(answer)["packages"].items() >= expected.items()
    assert read(answer.image, f"{PACKAGES}/left-1.0.dist-info/INSTALLER").strip() == "uv"
    listing = subprocess.check_output(["unsquashfs", "-l", answer.image], text=True)
    assert f"{PACKAGES}/left/__pycache__/__init__" in listing
