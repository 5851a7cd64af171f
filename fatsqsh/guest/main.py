"""The entry point for one group of steps in a builder's container."""

from __future__ import annotations

import os
import pickle
import signal
import sys
from pathlib import Path
from typing import Sequence

from fatsqsh.core import kernel
from fatsqsh.core.causes import Cause, InstallError
from fatsqsh.core.constants import HOST_MOUNT_DIR, UV_ENVIRONMENT, is_under_tmp
from fatsqsh.core.job_variables import complete_image
from fatsqsh.guest import hidden_source
from fatsqsh.guest.exchange import (
    ANSWER_FILE,
    READ_ONLY_FILE,
    REQUEST_FILE,
    BuildAnswer,
    BuildRequest,
)
from fatsqsh.guest.live import (
    OpenedFiles,
    forget_files_of_base,
    prepare_for_mount,
    require_no_omitted_file,
)
from fatsqsh.guest.locks import write_stand_in_environment
from fatsqsh.guest.own_modules import put_own_modules_first
from fatsqsh.guest.packages import (
    ask_python,
    exact_requirement,
    keep_user_site_of_image,
    read_origin,
    replacements,
    source_path_of,
    take_base_versions,
)
from fatsqsh.guest.perform import perform, remove_git_link
from fatsqsh.guest.programs import mask_all_output, secrets_of
from fatsqsh.guest.steps import PlaceSource, Stage, Step
from fatsqsh.guest.workspace import Workspace


def main() -> None:
    mounted = Path(HOST_MOUNT_DIR)
    _restore_signals()
    if not _make_root_writable():
        (mounted / READ_ONLY_FILE).touch()
        sys.exit(1)
    request: BuildRequest = pickle.loads((mounted / REQUEST_FILE).read_bytes())
    mask_all_output(secrets_of(request.install, request.variables))
    try:
        answer = _build(request, mounted)
    except InstallError as error:
        answer = BuildAnswer(
            cause=error.cause, error=str(error), failed_command=error.failed_command
        )
    except OSError as error:
        print(error)
        answer = BuildAnswer(cause=Cause.FILESYSTEM, error=str(error))
    (mounted / ANSWER_FILE).write_text(answer.dumps())
    sys.exit(answer.cause is not None)


def _restore_signals() -> None:
    """The process that starts the container may ignore signals. Steps must not inherit that."""
    for number in signal.valid_signals() - {signal.SIGPIPE, signal.SIGXFSZ}:
        if signal.getsignal(number) is signal.SIG_IGN:
            signal.signal(number, signal.SIG_DFL)


def _make_root_writable() -> bool:
    """A builder's root starts read-only, so that the image's profile leaves nothing in it."""
    try:
        if os.statvfs("/").f_flag & os.ST_RDONLY:
            kernel.make_writable(Path("/"))
    except OSError:
        return False
    return True


def _build(request: BuildRequest, mounted: Path) -> BuildAnswer:
    scratch = mounted / "scratch"
    scratch.mkdir(exist_ok=True)
    workspace = Workspace(request.install, scratch, request.variables, request.workers)
    group = request.group
    source_is_hidden = is_under_tmp(request.install.source_dir)
    os.umask(0o022)
    if source_is_hidden and group.works_in_source:
        workspace.source_dir.mkdir(parents=True, exist_ok=True)
    if source_is_hidden and group.follows_source and group.stage is not Stage.METADATA:
        hidden_source.restore_source(workspace.source_dir)
    if request.is_live and isinstance(group.steps[0].action, PlaceSource):
        forget_files_of_base(workspace)
    opened = None
    if request.observes_source:
        opened = _perform_and_observe(group.steps, workspace)
    else:
        perform(group.steps, workspace)
    if group.completes_image:
        remove_git_link(workspace)
        python = ask_python(workspace.env)
        preferred = put_own_modules_first(python, workspace)
        if "PYTHONNOUSERSITE" in complete_image(request.key):
            keep_user_site_of_image(python)
        write_stand_in_environment(Path(UV_ENVIRONMENT), python)
        if request.is_live:
            prepare_for_mount(python, workspace)
    if source_is_hidden and group.works_in_source:
        hidden_source.bake_source(workspace.source_dir)
    if not group.completes_image:
        return BuildAnswer(
            version_bounds=workspace.version_bounds,
            project=workspace.project,
            resolved=workspace.resolved,
            why_inexact=workspace.why_inexact,
            notes=workspace.notes,
            opened=opened,
        )
    if source_is_hidden:
        hidden_source.have_enroot_mount_source(workspace.source_dir)
    else:
        hidden_source.forget_source()
    distributions = {**ask_python(workspace.env).distributions(), **preferred}
    packages = {name: distributions[name].version for name in sorted(distributions)}
    base_versions = take_base_versions()
    added = [
        distributions[name]
        for name, version in packages.items()
        if version != base_versions.get(name) or read_origin(distributions[name].path)
    ]
    projects = [one.name for one in added if source_path_of(one, workspace.source_dir)]
    return BuildAnswer(
        packages,
        replacements(base_versions, packages),
        notes=workspace.notes,
        requirements=[exact_requirement(one) for one in added if one.name not in projects],
        projects=projects,
        opened=opened,
    )


def _perform_and_observe(steps: Sequence[Step], workspace: Workspace) -> Sequence[str] | None:
    """Returns the paths that the steps have opened in the source, once it was in place."""
    if isinstance(steps[0].action, PlaceSource):
        perform(steps[:1], workspace)
        steps = steps[1:]
    opened_files = OpenedFiles(workspace.source_dir)
    try:
        if steps:
            perform(steps, workspace)
    finally:  # a step may have failed for reading an omitted file
        opened = opened_files.stop()
        require_no_omitted_file(opened or (), workspace)
    return opened
