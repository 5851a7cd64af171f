"""`--key`, pins and kept manifests: an image that can be started or built again later."""

import shutil

import pytest

from tests.support.artifacts import changed_base, project, wheel
from tests.support.driver import QUICK, WITH_A_LAYER

NO_REQUEST = dict.fromkeys(["FATSQSH_BASE", "FATSQSH_TARBALL", "FATSQSH_RECIPE"])
SHOW = ["--", "sh", "-c", "echo $SKIP_INSTALL $(cat /note) $COLOUR"]
KINDS = pytest.mark.parametrize("kind", ["--layered", "--no-layered"])


@KINDS
def test_a_key_starts_its_entry_with_no_other_option_and_no_server(fat, web, kind):
    fat.env["FATSQSH_TARBALL"] = web.put("app.tar.gz", {"App/note": "one"})
    fat.recipe(QUICK + 'source-dir = "/tmp/App"\n[job-env]\nCOLOUR = "red"')
    built = fat.built(kind)
    web.requests.clear()
    assert fat("run", "--key", built.key[:6], *SHOW, **NO_REQUEST).stdout == "1 one red\n"
    assert fat("lookup", "--key", built.key, **NO_REQUEST).image == built.image
    assert web.requests == []


@pytest.mark.parametrize("absent", ["0123456789abcdef", "01", "release"])
def test_a_key_that_misses_exits_with_1(fat, absent):
    for call in (fat("lookup", "--key", absent), fat("run", "--key", absent, *SHOW)):
        assert call.code == 1, call
        assert absent in call.stderr
    assert fat("lookup", FATSQSH_KEY=absent).status == "miss"


@KINDS
def test_a_pin_holds_its_build_when_the_url_and_the_base_change(fat, no_container, web, base, kind):
    own_base = fat.env["FATSQSH_BASE"] = shutil.copy(base, fat.tmp_dir / "base.sqsh")
    fat.env["FATSQSH_TARBALL"] = web.put("app.tar.gz", {"App/note": "one"})
    fat.recipe(WITH_A_LAYER)
    key = fat.built(kind).key
    pinned = fat("pin", key, "--name=v1.0", "--note=the paper")
    assert pinned.code == 0
    assert (f"copying {own_base}" in pinned.stderr) == (kind == "--layered")
    web.put("app.tar.gz", {"App/note": "two"})
    assert fat("run", kind, *SHOW).stdout == "1 two\n"
    assert "names another build" in fat("pin", key, "--name=v1.0").stderr

    changed_base(base, own_base, "rm usr/bin/cat")
    fat.age(200)
    fat("prune", "--max-size=0")
    assert fat("run", "--key=v1.0", *SHOW, **NO_REQUEST).stdout == "1 one\n"
    (pin,) = fat("list").pins
    assert (pin["name"], pin["note"], pin["build"]) == ("v1.0", "the paper", fat("show", "v1.0").id)

    fat("unpin", "v1.0")
    fat.age(200)
    fat("prune")
    assert fat.files() == []


@pytest.mark.stress
def test_a_manifest_outlives_its_image_by_90_days_and_builds_it_again(fat, app, web):
    direct = web.put(*wheel("direct"))
    fat.env["FATSQSH_TARBALL"] = web.put("app.tar.gz", project(requirements=f"left\n{direct}"))
    first = fat.built()
    packages = fat.manifest(first)["packages"]
    fat.age(8)
    fat("prune")
    fat.age(89)
    fat("prune")
    assert (fat("show", first.key).code, fat("show", first.key).packages) == (1, packages)
    lines = fat("show", first.key, "--format", "requirements").stdout
    wanted = [line for line in lines.splitlines() if not line.startswith("#")]
    assert wanted == [f"direct @ {direct}", "left==1.0", "right==2.0"]

    web.put(*wheel("right", "3.0"))
    again = fat.built("--requirements", fat.write("pinned.txt", lines))
    assert fat.manifest(again)["packages"] == packages
    fat.age(91, "manifests/*")
    fat("prune")
    assert fat("show", first.key, "--format", "requirements").code == 1
