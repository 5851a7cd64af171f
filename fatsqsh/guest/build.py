"""The entry point in a build's container."""

from __future__ import annotations

import pickle
import sys
from pathlib import Path

from fatsqsh.guest.common import HOST_MOUNT_DIR, MARKER
from fatsqsh.guest.errors import Cause, InstallError
from fatsqsh.guest.packages import ask_python
from fatsqsh.guest.replaced import take_replacements
from fatsqsh.guest.request import ANSWER_FILE, REQUEST_FILE, BuildAnswer, BuildRequest
from fatsqsh.guest.steps import perform
from fatsqsh.guest.trees import keep_hidden_source
from fatsqsh.guest.workspace import Workspace


def main() -> None:
    mounted = Path(HOST_MOUNT_DIR)
    request: BuildRequest = pickle.loads((mounted / REQUEST_FILE).read_bytes())
    try:
        answer = _build(request, mounted)
    except InstallError as error:
        answer = BuildAnswer(cause=error.cause, error=str(error))
    except OSError as error:
        print(error)
        answer = BuildAnswer(cause=Cause.FILESYSTEM, error=str(error))
    (mounted / ANSWER_FILE).write_text(answer.dumps())
    sys.exit(answer.cause is not None)


def _build(request: BuildRequest, mounted: Path) -> BuildAnswer:
    scratch = mounted / "scratch"
    scratch.mkdir(exist_ok=True)
    tree = mounted / "tree"
    workspace = Workspace(request.install, tree, scratch, request.variables, request.workers)
    perform(request.steps, workspace)
    if not request.completes_image:
        return BuildAnswer(demands=workspace.demands)
    keep_hidden_source(workspace.source_dir)
    Path(MARKER).parent.mkdir(exist_ok=True)
    Path(MARKER).write_text(request.key + "\n")
    packages = ask_python(workspace.env).versions()
    return BuildAnswer(packages, take_replacements(packages))
