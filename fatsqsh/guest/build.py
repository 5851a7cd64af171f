"""The entry point for one group of steps, in a build and in a job that fell back."""

from __future__ import annotations

import os
import pickle
import sys
from pathlib import Path

from fatsqsh.guest import hidden_source, kernel
from fatsqsh.guest.common import HOST_MOUNT_DIR, MARKER, is_hidden
from fatsqsh.guest.errors import Cause, InstallError
from fatsqsh.guest.exchange import ANSWER_FILE, READ_ONLY_FILE, REQUEST_FILE, TREE_DIRECTORY
from fatsqsh.guest.installing.packages import ask_python
from fatsqsh.guest.installing.replaced import take_replacements
from fatsqsh.guest.output import mask_all_output, secrets_of
from fatsqsh.guest.request import BuildAnswer, BuildRequest
from fatsqsh.guest.steps import Stage, perform
from fatsqsh.guest.workspace import Workspace


def main() -> None:
    mounted = Path(HOST_MOUNT_DIR)
    if not _make_root_writable():
        (mounted / READ_ONLY_FILE).touch()
        sys.exit(1)
    request: BuildRequest = pickle.loads((mounted / REQUEST_FILE).read_bytes())
    mask_all_output(secrets_of(request.install, request.variables))
    try:
        answer = _build(request, mounted)
    except InstallError as error:
        answer = BuildAnswer(cause=error.cause, error=str(error), scene=error.scene)
    except OSError as error:
        print(error)
        answer = BuildAnswer(cause=Cause.FILESYSTEM, error=str(error))
    (mounted / ANSWER_FILE).write_text(answer.dumps())
    sys.exit(answer.cause is not None)


def _make_root_writable() -> bool:
    """A builder's root starts read-only, so that the image's profile leaves nothing in it."""
    try:
        if os.statvfs("/").f_flag & os.ST_RDONLY:
            kernel.remount(Path("/"), writable=True)
    except OSError:
        return False
    return True


def _build(request: BuildRequest, mounted: Path) -> BuildAnswer:
    scratch = mounted / "scratch"
    scratch.mkdir(exist_ok=True)
    tree = mounted / TREE_DIRECTORY
    workspace = Workspace(request.install, tree, scratch, request.variables, request.workers)
    group = request.group
    source_is_hidden = is_hidden(request.install.source_dir)
    os.umask(0o022)
    if source_is_hidden and group.works_in_source:
        workspace.source_dir.mkdir(parents=True, exist_ok=True)
    if source_is_hidden and group.follows_source and group.stage is not Stage.QUESTION:
        hidden_source.restore_source(workspace.source_dir)
    perform(group.steps, workspace)
    if source_is_hidden and group.works_in_source:
        hidden_source.bake_source(workspace.source_dir)
    if not group.completes_image:
        return BuildAnswer(
            demands=workspace.demands,
            project=workspace.project,
            resolved=workspace.resolved,
            why_inexact=workspace.why_inexact,
        )
    if source_is_hidden:
        hidden_source.have_enroot_mount_source(workspace.source_dir, request.key)
    else:
        hidden_source.forget_source()
    Path(MARKER).parent.mkdir(exist_ok=True)
    Path(MARKER).write_text(request.key + "\n")
    packages = ask_python(workspace.env).versions()
    return BuildAnswer(packages, take_replacements(packages))
