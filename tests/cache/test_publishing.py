"""How an image gets into the cache: its layout on Lustre, its length and its checksum."""

import hashlib
import os
import random

from fatsqsh.cache.checksum import hash_in_parallel


def test_parts_that_are_hashed_in_parallel_cover_the_range(tmp_dir):
    data = random.Random(1).randbytes(1000) * 34_000
    (tmp_dir / "file").write_bytes(data)
    with open(tmp_dir / "file", "rb") as file:
        parts = hash_in_parallel(file.fileno(), 7, len(data) - 9)
    pieces = [data[part.offset : part.offset + part.length] for part in parts]
    assert hashlib.sha256(b"".join(pieces)).digest() == hashlib.sha256(data[7:-2]).digest()
    assert [part.sha256 for part in parts] == [hashlib.sha256(one).hexdigest() for one in pieces]


def test_an_image_is_striped_before_it_is_written(fat, small_base):
    fat.fake("lfs", f'for last; do :; done; echo "$@" >>{fat.tmp_dir}/asked; set -C; : >"$last"')
    fat.cache.mkdir(0o750)
    image = fat.built().image
    asked = (fat.tmp_dir / "asked").read_text()
    assert asked.startswith("setstripe -E ")
    assert f" {fat.cache}/tmp/" in asked
    assert os.stat(image).st_mode & 0o777 == 0o440
    fat.fake("lfs", "echo not Lustre >&2; exit 25")
    assert "Lustre" not in fat.built("--refresh").stderr
