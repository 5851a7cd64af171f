"""A builder that starts no container, for the tests whose subject is the cache.

It replaces only the mounts and the guest. Claims, layers, packing, the graft and publishing are
the product's own, and tests/cache/test_crashes.py checks that they make a real build's calls.
"""

import random
import shutil
import tempfile
import uuid
from contextlib import contextmanager
from pathlib import Path

from fatsqsh.container.roots import Root
from fatsqsh.container.runtime import Namespaces
from fatsqsh.core import report
from fatsqsh.core.causes import Cause
from fatsqsh.core.constants import MARKER
from fatsqsh.core.errors import Failure
from fatsqsh.guest.exchange import BuildAnswer
from fatsqsh.guest.steps import PlaceSource, RunCommands
from tests.support.artifacts import pack


def pack_small_image(image):
    """An image of 100 kB, which is enough for a graft to copy both whole pages and a rest."""
    with tempfile.TemporaryDirectory() as root:
        Path(root, "filling").write_bytes(random.Random(0).randbytes(100_000))
        return pack(root, image, "-all-root", "-root-mode", "755", "-comp", "lz4")


class StandInBuilder:
    name = "stand-in"
    namespaces = Namespaces(as_root=[], own_pids=[], refusal="")

    @contextmanager
    def mounted(self, images, work, earlier_commit):
        """An empty directory, like the one in which an overlay collects its changes."""
        changes = Path(tempfile.mkdtemp(dir=work))
        changes.chmod(0o755)
        yield Root(changes, enter=[], changes=changes, work=work)

    def perform(self, root, request, tree, mounts):
        for step in request.group.steps:
            with report.step(step.name):
                match step.action:
                    case PlaceSource():
                        shutil.copytree(tree, _inside(root, request.install.source_dir))
                    case RunCommands(commands, directory):
                        for command in commands:
                            _imitate(command, root, Path(directory))
                    case _:
                        raise NotImplementedError(f"the stand-in cannot do {step.name}")
        if request.group.completes_image:
            _write(root, MARKER, f"{request.key}\n")
        return BuildAnswer()


def _imitate(command, root, directory):
    """No shell runs a recipe's command here, since it would write to the host's own root."""
    match command.split():
        case ["true"]:
            pass
        case ["false"]:
            raise Failure(Cause.RECIPE, "`false` failed with status 1")
        case ["echo", word, ">", target]:
            _write(root, directory / target, f"{word}\n")
        case ["cat", "/proc/sys/kernel/random/uuid", ">", target]:
            _write(root, directory / target, f"{uuid.uuid4()}\n")
        case ["cat", source, ">", target]:
            file = _inside(root, directory / source)
            if not file.exists():
                raise Failure(Cause.RECIPE, f"`{command}` failed with status 1")
            _write(root, directory / target, file.read_text())
        case _:
            raise NotImplementedError(f"the stand-in cannot run `{command}`")


def _write(root, path, text):
    file = _inside(root, path)
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text(text)


def _inside(root, path):
    return root.changes / Path(path).relative_to("/")
