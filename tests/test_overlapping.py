"""Work that a build does side by side gives what it would give in turn."""

import hashlib
import os
import random
import subprocess
import sys

import pytest

from fatsqsh.cache.checksum import hash_in_parallel
from fatsqsh.container.workdir import work_directory
from scripts.server import Handler
from tests.support.artifacts import read, tarball
from tests.support.driver import wait_until


def serve_in_two_halves(first, then, between):
    """Half of `first`; and after `between`, the rest of it, or else `then` on the next request."""
    answers = [first, then]

    def respond(handler):
        data = answers.pop(0)
        handler.send_response(200)
        handler.send_header("Content-Length", len(data))
        handler.end_headers()
        handler.wfile.write(data[: len(data) // 2])
        handler.wfile.flush()
        if data is first:
            between()
        if data is then or then is None:
            handler.wfile.write(data[len(data) // 2 :])
        handler.close_connection = True

    return respond


@pytest.mark.parametrize("starts_over", [False, True])
def test_a_tarball_is_unpacked_while_it_arrives(fat, web, monkeypatch, starts_over):
    filling = random.Random(1).randbytes(1 << 20)
    first = tarball({"early": "", "App/note": "first", "filling": filling})
    then = None
    if starts_over:
        then = tarball({"App/note": "second"})

    def wait_for_unpacking():
        wait_until(lambda: list(fat.work.glob("*/tree/App/note")))

    monkeypatch.setattr(Handler, "do_GET", serve_in_two_halves(first, then, wait_for_unpacking))
    image = fat.built(FATSQSH_TARBALL=f"{web.url}/app.tar.gz").image
    assert read(image, "note") == ("second" if starts_over else "first")
    assert (read(image, "opt/src/early") is None) == starts_over


def test_parts_that_are_hashed_in_parallel_cover_the_range(tmp_dir):
    data = random.Random(1).randbytes(1000) * 34_000
    (tmp_dir / "file").write_bytes(data)
    with open(tmp_dir / "file", "rb") as file:
        parts = hash_in_parallel(file.fileno(), 7, len(data) - 9)
    pieces = [data[part.offset : part.offset + part.length] for part in parts]
    assert hashlib.sha256(b"".join(pieces)).digest() == hashlib.sha256(data[7:-2]).digest()
    assert [part.sha256 for part in parts] == [hashlib.sha256(one).hexdigest() for one in pieces]


LINGER = """
import sys
from fatsqsh.container.workdir import work_directory

with work_directory(sys.argv[1], may_linger=True) as work, open(work / "large", "w") as file:
    file.truncate(1 << 27)
"""


def test_a_large_work_directory_is_removed_after_the_call_has_ended(fat):
    gate = fat.write("gate", "")
    fat.fake("rm", f'while [ -e {gate} ]; do sleep 0.02; done; exec /bin/rm "$@"')
    # It returns only once nothing holds its pipes open.
    command = [sys.executable, "-c", LINGER, fat.work]
    subprocess.run(command, env={"PATH": fat.env["PATH"]}, capture_output=True, check=True)
    with work_directory(str(fat.work)):  # its sweep does not wait for that removal either
        pass
    assert list(fat.work.glob("*/large"))
    gate.unlink()
    wait_until(lambda: not os.listdir(fat.work))


def test_a_removal_that_was_killed_is_completed_by_the_next_call(fat):
    fat.fake("rm", "exit 0")
    subprocess.run([sys.executable, "-c", LINGER, fat.work], env={"PATH": fat.env["PATH"]})
    assert os.listdir(fat.work)

    def is_swept():
        with work_directory(str(fat.work)):
            pass
        return not os.listdir(fat.work)

    wait_until(is_swept)
