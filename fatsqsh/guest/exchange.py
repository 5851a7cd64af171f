"""The directory through which one group of steps gets its request and gives its answer."""

from __future__ import annotations

from pathlib import Path

from fatsqsh.guest.common import HOST_MOUNT_DIR
from fatsqsh.guest.errors import Cause
from fatsqsh.guest.request import BuildAnswer, BuildRequest, dump_request

ARCHIVE_FILE = "guest.zip"
REQUEST_FILE = "request.pickle"
ANSWER_FILE = "answer.json"
STARTED_FILE = "started"
READ_ONLY_FILE = "read-only"  # the guest could not make its root writable
TREE_DIRECTORY = "tree"

_NO_PYTHON = BuildAnswer(
    cause=Cause.BASE, error="the base has no python3 on its PATH; use one with Python 3.8 or later"
)
# What a container runs, once the image's shell has started up.
ENTRY_SCRIPT = f"""
: >{HOST_MOUNT_DIR}/{STARTED_FILE}
command -v python3 >/dev/null && exec python3 -I -S -B {HOST_MOUNT_DIR}/{ARCHIVE_FILE}
echo '{_NO_PYTHON.dumps()}' >{HOST_MOUNT_DIR}/{ANSWER_FILE}
"""


def write_request(tmp_dir: Path, request: BuildRequest, archive: bytes) -> Path:
    """Prepare an empty directory to be a container's /tmp. Returns the exchange within it."""
    tmp_dir.chmod(0o1777)
    exchange = tmp_dir / Path(HOST_MOUNT_DIR).name
    exchange.mkdir()
    (exchange / REQUEST_FILE).write_bytes(dump_request(request))
    (exchange / ARCHIVE_FILE).write_bytes(archive)
    return exchange


def read_answer(exchange: Path) -> BuildAnswer:
    """Success is the guest's own word: an image's scripts can exit with 0 and run nothing."""
    try:
        return BuildAnswer.loads((exchange / ANSWER_FILE).read_text())
    except (OSError, ValueError):
        return BuildAnswer(cause=Cause.RUNTIME, error="the install ended without an answer")
