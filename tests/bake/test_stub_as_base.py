"""With the hook as the launcher, `import` and `build` print stubs, which users pass as --base."""

import shutil

import pytest

from tests.support.artifacts import read
from tests.support.registry import LOGIN, registry_server


@pytest.mark.stress
@pytest.mark.skipif(not shutil.which("docker-registry"), reason="docker-registry is not installed")
def test_the_stub_of_an_import_builds_as_the_import_does(fat, base):
    login = f"machine 127.0.0.1 login {LOGIN[0]} password {LOGIN[1]}\n"
    fat.env["ENROOT_CONFIG_PATH"] = fat.write("enroot/.credentials", login).parent
    with registry_server(fat.tmp_dir / "registry", base) as registry:
        name = registry.push("plain:1")
        image = fat("import", "--strict", name).stdout.strip()
        stub = fat("import", "--strict", "--launcher=hook", name).stdout.strip()
    assert stub != image
    answer = fat.built("--launcher=hook", "--base", stub)
    assert fat("lookup", "--layered", "--base", image).key == answer.key
    assert fat("run", "--base", stub, "--", "cat", "/note").stdout == "one"


def test_the_stub_of_a_fat_image_stands_for_it(fat, copy_of_built):
    image = copy_of_built().image
    stub = fat("lookup", "--launcher=hook").image
    assert read(stub, "note") is None
    assert fat("lookup", "--base", stub).image == image


def test_the_stub_of_a_layered_entry_gives_a_fallback_that_names_the_way_on(fat, copy_of_built):
    copy_of_built("--layered")
    stub = fat("lookup", "--launcher=hook").image
    answer = fat.fallback("base", "--base", stub)
    assert answer.image == stub
    assert "--no-layered" in answer.reason
