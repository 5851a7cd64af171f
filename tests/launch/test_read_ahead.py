"""A job records what it read of its images, and the next one reads that ahead."""

import json
import os
import random
import subprocess
import sys

import pytest

from fatsqsh.cache.directory import Cache
from fatsqsh.launch import read_ahead
from tests.support.driver import REPOSITORY, wait_until
from tests.support.marks import first_is_quick

pytestmark = pytest.mark.on_disk  # a file on tmpfs is never cold

MIB = 1 << 20
READ = ["python3", "-c", "import zlib; print(zlib.crc32(open('/opt/src/a', 'rb').read()))"]
# Runs a command on simulated shared storage, which prints the size of each read that it gets.
ON_SHARED_STORAGE = """
import os, sys
from scripts.bench.slow_storage import SlowFiles, main
read = SlowFiles.read
def reported(self, path, size, *rest):
    os.write(1, b"%d\\n" % size)
    return read(self, path, size, *rest)
SlowFiles.read = reported
sys.exit(main(*sys.argv[1:]))
"""
READ_AHEAD = """
import sys
from fatsqsh.cache.directory import Cache
from fatsqsh.launch import read_ahead
from tests.support.driver import wait_until
cache, image = sys.argv[1:]
read_ahead._read_record = lambda *_: set(range(64))
with read_ahead.reading_ahead(Cache(cache), [image]), open(image) as file:
    wait_until(lambda: read_ahead._cached_blocks(file.fileno()) >= set(range(64)))
"""


def drop_from_memory(path):
    with open(path) as file:
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def bytes_in_memory(path):
    return int(subprocess.check_output(["fincore", "-bno", "RES", path]))


@pytest.fixture
def layer(fat):
    """A cold layer with two files, and no record."""
    chance = random.Random(0)
    fat.tarball(
        {"App/note": "one", "a": chance.randbytes(8 * MIB), "b": chance.randbytes(60 * MIB)}
    )
    fat.env["FATSQSH_LAYERED"] = "1"
    layer = fat.built().layers[-2]
    drop_from_memory(layer)
    if bytes_in_memory(layer):
        pytest.skip("/var/tmp is in memory")
    return layer


def records(fat):
    documents = {path: json.loads(path.read_text()) for path in fat.cache.glob("read-ahead/*.json")}
    return {path: one["blocks"] for path, one in documents.items() if "blocks" in one}


def test_the_next_job_gets_what_the_first_read_without_asking(fat, layer):
    assert fat("run", "--", *READ).code == 0
    drop_from_memory(layer)
    assert fat("run", "--no-read-ahead", "--", "sleep", "1").code == 0
    unasked = bytes_in_memory(layer)
    drop_from_memory(layer)
    fat.start("run", "--", "sleep", "100")
    wait_until(lambda: bytes_in_memory(layer) >= max(8 * MIB, unasked + MIB))
    assert bytes_in_memory(layer) < 50 * MIB


def test_shared_storage_gets_few_and_large_reads(tmp_dir, small_image):
    image = tmp_dir / "image"
    image.write_bytes(small_image.read_bytes() + bytes(9 * MIB))
    reader = [sys.executable, "-c", READ_AHEAD, tmp_dir, image]
    storage = ["unshare", "-Urm", sys.executable, "-c", ON_SHARED_STORAGE, image]
    sizes = subprocess.check_output([*storage, "--", *reader], cwd=REPOSITORY).split()
    assert 8 <= len(sizes) <= 16, sizes


def test_a_record_that_grows_too_large_is_cut(fat, small_image, monkeypatch):
    monkeypatch.setattr(read_ahead, "_MOST_BLOCKS", 20)
    fat.cache.mkdir()
    path = fat.write("image", small_image.read_bytes() + bytes(8 * MIB))
    subprocess.run(["sync", path], check=True)
    drop_from_memory(path)
    if bytes_in_memory(path):
        pytest.skip("/var/tmp is in memory")
    with open(path, "rb") as file:
        image = read_ahead._Image(Cache(fat.cache), file.fileno())
        file.read(8 * MIB)
        image.record(Cache(fat.cache))
    assert [len(blocks) for blocks in records(fat).values()] == [20]


@pytest.mark.stress
def test_what_was_in_memory_before_the_job_is_not_recorded(fat, layer):
    subprocess.run(["cksum", layer], capture_output=True, check=True)
    assert fat("run", "--", "true").code == 0
    assert max(map(len, records(fat).values()), default=0) < 8 * 60


@pytest.mark.parametrize(
    "text", first_is_quick(["", '{"blocks": 3}', '{"blocks": [-1, "a", 1e99, 99999999, []]}'])
)
def test_a_wrong_record_changes_no_result(fat, layer, text):
    expected = fat("run", "--", *READ).stdout
    assert records(fat)
    for path in records(fat):
        path.write_text(text)
    job = fat("run", "--", *READ)
    assert (job.code, job.stdout) == (0, expected)
    fat.age(99)
    fat("prune")
    assert fat.files() == []
