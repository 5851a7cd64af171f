"""`verify` finds damage, and removes what is damaged."""

import os
from pathlib import Path

import pytest

from tests.support.damage import flip_a_byte


@pytest.mark.parametrize(
    "pattern, offset", [("fat-*.sqsh", 8), ("fat-*.sqsh", 5_000_000), ("deps/*", 100)]
)
def test_verify_finds_one_wrong_bit_and_repairs(fat, copy_of_built, pattern, offset):
    Path(copy_of_built().image).with_suffix(".json").unlink()
    assert fat("verify", "--deep").code == 0
    (victim,) = fat.cache.glob(pattern)
    flip_a_byte(victim, offset)
    assert fat("verify").code == 0
    assert fat("verify", "--deep").code == 1
    assert victim.exists()
    assert "removed" in fat.text("verify", "--deep", "--repair").stdout
    assert not victim.exists()
    fat("build", "--strict")
    assert fat("verify", "--deep").code == 0


def test_verify_is_quick_to_find_an_image_that_was_cut_short(fat, copy_of_built):
    built = copy_of_built()
    image = Path(built.image)
    image.chmod(0o644)
    for lost in (4096, 100_000):
        os.truncate(image, image.stat().st_size - lost)
        answer = fat("verify")
        assert answer.code == 1
        assert [one["name"] for one in answer.checked if one["state"] == "damaged"] == [built.key]
