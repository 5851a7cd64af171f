"""Installs in a job's container, by running a build's own program on each group of steps."""

from __future__ import annotations

import os
import shutil
import tempfile
from pathlib import Path
from typing import Mapping

from fatsqsh.guest.archives.unpack import unpack
from fatsqsh.guest.common import HOME_IN_IMAGE, HOST_MOUNT_DIR
from fatsqsh.guest.errors import Cause, InstallError
from fatsqsh.guest.exchange import ENTRY_SCRIPT, TREE_DIRECTORY, read_answer, write_request
from fatsqsh.guest.groups import Group, group_steps
from fatsqsh.guest.in_job.builder_view import BuilderView
from fatsqsh.guest.in_job.checkout import copy_checkout, find_checkout
from fatsqsh.guest.in_job.download import check_sha256, obtain
from fatsqsh.guest.inputs import visible_tree
from fatsqsh.guest.installing.replaced import describe
from fatsqsh.guest.mounts import mount_holding, mounts_kept, read_mounts
from fatsqsh.guest.planning.plan import Plan
from fatsqsh.guest.request import BuildAnswer, BuildRequest, JobRequest
from fatsqsh.guest.startup import start_command
from fatsqsh.guest.steps import Stage
from fatsqsh.guest.variables import lend_paths

_SCRATCH = Path(HOME_IN_IMAGE, "scratch")  # not /tmp, which is memory
_TREE = _SCRATCH / TREE_DIRECTORY


class Fallback:
    def __init__(self, request: JobRequest, archive: bytes, variables: Mapping[str, str]) -> None:
        self.request = request
        self.archive = archive
        self.lent: dict[str, Path] = {}
        self.variables = lend_paths(variables, self._lend)
        if os.path.exists(f"{HOST_MOUNT_DIR}/uv"):
            self.lent["uv"] = Path(HOST_MOUNT_DIR, "uv")

    def install(self) -> None:
        shutil.rmtree(_SCRATCH, ignore_errors=True)
        _SCRATCH.mkdir(0o700)
        try:
            self._get_source()
            plan = Plan(_TREE, self.request.install, self.variables)
            with mounts_kept():
                for group in group_steps(plan.steps()):
                    if group.stage is Stage.QUESTION:
                        plan.learn(group.steps[0], self._perform(group).project)
                    elif group.stage is not Stage.CHECK:
                        answer = self._perform(group)
            if answer.replaced:
                print(f"fatsqsh: {describe(list(answer.replaced))}", flush=True)
        finally:
            shutil.rmtree(_SCRATCH, ignore_errors=True)

    def _lend(self, path: str) -> str:
        """Keep a path in one of the job's mounts within reach. Returns where the steps find it."""
        if mount_holding(Path(path), read_mounts()) is None:
            return os.path.realpath(path)  # a link to it may lie in a mount
        name = f"lent-{len(self.lent)}"
        self.lent[name] = Path(os.path.realpath(path))
        return f"{HOST_MOUNT_DIR}/{name}"

    def _get_source(self) -> None:
        """As the job sees things, just as a builder's host does it and not its container."""
        request = self.request
        if request.has_tarball:
            self._unpack_tarball()
        elif request.checkout is None:
            _TREE.mkdir()
        else:
            place = find_checkout(request.checkout)
            if place.is_dir():
                copy_checkout(request.checkout, place, _TREE)
            else:
                unpack(place, _TREE, request.max_unpacked_size, request.max_members)

    def _unpack_tarball(self) -> None:
        request = self.request
        download = _SCRATCH / "tarball"
        archive = obtain(os.environ["FATSQSH_TARBALL"].strip(), download)
        if request.sha256:
            check_sha256(archive, request.sha256)
        unpack(archive, _TREE, request.max_unpacked_size, request.max_members)
        download.unlink(missing_ok=True)

    def _perform(self, group: Group) -> BuildAnswer:
        install = self.request.install
        request = BuildRequest(
            key=self.request.key,
            install=install,
            group=group,
            variables=self.variables,
            workers=len(os.sched_getaffinity(0)),
        )
        lent = dict(self.lent)
        lent[TREE_DIRECTORY] = visible_tree(_TREE, group.visible_files)
        tmp_dir = Path(tempfile.mkdtemp(dir=_SCRATCH))
        exchange = write_request(tmp_dir, request, self.archive)
        view = BuilderView(tmp_dir, lent, Path(install.source_dir))
        status = view.run(start_command(ENTRY_SCRIPT, self.request.login_shell))
        answer = read_answer(exchange)
        shutil.rmtree(tmp_dir, ignore_errors=True)
        if answer.cause or status:
            raise InstallError(answer.cause or Cause.RUNTIME, answer.error or "the install failed")
        return answer
