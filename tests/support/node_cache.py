"""A look into a node cache, and a node on which only its trees can serve a job."""

from contextlib import suppress
from pathlib import Path

from tests.support.driver import wait_until

UNPACKS_FOR_ITSELF = "unpacking the image"


def trees(node_cache):
    """The directories of the trees that are ready, the smallest first."""
    sealed = [seal.parent for seal in node_cache.glob("user-*/tree-*/seal.json")]
    return sorted(sealed, key=lambda tree: int(tree.suffixes[0][1:]))


def unfinished(node_cache):
    return [path for path in node_cache.glob("user-*/tree-*/") if path not in trees(node_cache)]


def wait_for_unpackers(node_cache):
    def is_running(command_line):
        with suppress(OSError):
            words = command_line.read_text(errors="replace").split("\0")
            return "fatsqsh.node.unpacker" in words and str(node_cache) in words

    wait_until(lambda: not any(map(is_running, Path("/proc").glob("[0-9]*/cmdline"))))


def break_fuse(fat):
    for program in ("squashfuse", "squashfuse_ll"):
        fat.fake(program, "exit 1")
