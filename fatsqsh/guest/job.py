"""The entry point in a job's container: install unless the image is baked, once for all its tasks."""

from __future__ import annotations

import fcntl
import json
import os
import shutil
import sys
from pathlib import Path
from typing import Callable

from fatsqsh.guest.common import (
    BAKED_SOURCE,
    HOME_IN_IMAGE,
    HOST_MOUNT_DIR,
    WRITABLE_FLAGS,
    is_hidden,
)
from fatsqsh.guest.download import check_sha256, obtain
from fatsqsh.guest.errors import Cause, InstallError
from fatsqsh.guest.packages import ask_python
from fatsqsh.guest.plan import make_plan
from fatsqsh.guest.replaced import describe, take_replacements
from fatsqsh.guest.request import JobRequest
from fatsqsh.guest.steps import Stage, perform
from fatsqsh.guest.trees import copy_tree, keep_hidden_source
from fatsqsh.guest.unpack import unpack
from fatsqsh.guest.variables import passed_variables
from fatsqsh.guest.workspace import Workspace


def main(request: JobRequest, is_baked: bool) -> None:
    source_dir = Path(request.install.source_dir)
    copied = Path(HOST_MOUNT_DIR + "-source")

    def install_here() -> None:
        install_in_job(request)
        if is_hidden(str(source_dir)):
            once(copied, source_version(request.key), lambda: None)

    try:
        if not is_baked:
            # The record lies beside what it describes: a root and its /tmp may each outlive the other.
            os.makedirs(HOME_IN_IMAGE, exist_ok=True)
            once(Path(HOME_IN_IMAGE, "installed"), request.key, install_here)
        if is_hidden(str(source_dir)):
            once(
                copied,
                source_version(request.key),
                lambda: copy_tree(Path(BAKED_SOURCE), source_dir),
            )
    except (InstallError, OSError) as error:
        hint = (
            f"; if that needed root, pass {WRITABLE_FLAGS}"
            if os.geteuid() and "step setup" in str(error)
            else ""
        )
        sys.exit(f"fatsqsh: {error}{hint}")
    except KeyboardInterrupt:
        sys.exit(130)


def source_version(key: str) -> str:
    return f"{key} {os.stat(BAKED_SOURCE).st_mtime_ns}"


def once(record: Path, what: str, work: Callable[[], None]) -> None:
    """One task does `work`. The others wait, and fail if it fails or dies; a later step may try again."""
    step = " ".join(os.environ.get(name, "") for name in ("SLURM_JOB_ID", "SLURM_STEP_ID"))
    with open(record, "a+") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            waited = False
        except BlockingIOError:
            fcntl.flock(file, fcntl.LOCK_EX)
            waited = True
        file.seek(0)
        state = file.read()
        if state == f"done {what}":
            return
        if state == f"began {what} {step}" and (waited or step.strip()):
            raise InstallError(
                Cause.RECIPE, "the install failed in another task of this container; see its output"
            )
        file.truncate(0)
        file.write(f"began {what} {step}")
        file.flush()
        work()
        file.truncate(0)
        file.write(f"done {what}")


def install_in_job(request: JobRequest) -> None:
    # `fatsqsh run` and `srun` mount the host's files under other names, and say so here.
    os.environ.update(json.loads(os.environ.get("FATSQSH_INSTALLER_ENV") or "{}"))
    scratch = Path(HOME_IN_IMAGE, "scratch")  # not /tmp, which is memory
    shutil.rmtree(scratch, ignore_errors=True)
    scratch.mkdir(0o700)
    try:
        print("fatsqsh: this image is not baked; installing", flush=True)
        archive = obtain(os.environ["FATSQSH_TARBALL"].strip(), scratch / "tarball")
        if request.sha256:
            check_sha256(archive, request.sha256)
        unpack(archive, scratch / "tree", request.max_unpacked_size, request.max_members)
        (scratch / "tarball").unlink(missing_ok=True)
        plan = make_plan(scratch / "tree", request.install)
        passed = passed_variables(os.environ, request.install.pass_env)
        workers = len(os.sched_getaffinity(0))
        workspace = Workspace(request.install, scratch / "tree", scratch, passed, workers)
        perform(plan.steps_of(Stage.LAYER, Stage.COMMIT), workspace)
        keep_hidden_source(workspace.source_dir)
        if replaced := take_replacements(ask_python(workspace.env).versions()):
            print(f"fatsqsh: {describe(replaced)}", flush=True)
    finally:
        shutil.rmtree(scratch, ignore_errors=True)
