"""A Dockerfile gives the files, variables, directory and entry point that buildah gave."""

import json
import shlex

import pytest

from fatsqsh.container.image_config import read_config
from fatsqsh.squashfs.image import Image
from tests.dockerfile.buildah import EXPECTED
from tests.dockerfile.cases import CASES, SECRET
from tests.support.dockerfiles import changes, listing_of_image, use_dockerfile


def assert_is_like_buildahs(fat, base_files, name, *flags):
    case = CASES[name]
    use_dockerfile(fat, case.text, case.files)
    options = [f"--build-arg={word}" for word in case.build_args]
    image = fat.built(*options, f"--target={case.target}", *flags, token=SECRET).image
    with Image(image) as opened:
        config = read_config(opened)
    of_every_job = ("PYTHONNOUSERSITE", "NVIDIA_DRIVER_CAPABILITIES")
    assert json.loads(EXPECTED.read_text())[name] == {
        "files": changes(base_files, listing_of_image(image, fat.tmp_dir)),
        "env": {name: text for name, text in config.env.items() if name not in of_every_job},
        "directory": config.directory,
        "entrypoint": shlex.split(config.entrypoint),
        "command": shlex.split(config.command or ("" if config.entrypoint else "/bin/sh")),
    }


@pytest.mark.parametrize("name", CASES)
def test_the_image_is_like_buildahs(fat, base_files, name):
    assert_is_like_buildahs(fat, base_files, name)


def test_so_is_a_plain_builds(fat, base_files):
    assert_is_like_buildahs(fat, base_files, "stages", "--method=plain")
