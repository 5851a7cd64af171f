"""Runs a recipe's steps in containers, whichever way their root was made."""

from __future__ import annotations

import json
import tempfile
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from fatsqsh.bake.tarball import Tarball
from fatsqsh.cache.checksum import Part
from fatsqsh.cache.files import read_json
from fatsqsh.guest.common import HOST_MOUNT_DIR, STEP_PREFIX
from fatsqsh.guest.errors import Cause
from fatsqsh.guest.install import steps_for
from fatsqsh.guest.plan import Plan
from fatsqsh.model.request import Request
from fatsqsh.runtime import script
from fatsqsh.runtime.host_mounts import host_uv, mount_variables
from fatsqsh.runtime.namespace import probe_namespaces
from fatsqsh.runtime.protocol import Container, Mount, Runtime
from fatsqsh.runtime.roots import Root, without_traces
from fatsqsh.runtime.workdir import remove_tree
from fatsqsh.support import allocation, process, report, tasks
from fatsqsh.support.errors import NeedsPlainBuild

_SCRIPT = f"""
: >{HOST_MOUNT_DIR}/started
command -v python3 >/dev/null && exec python3 -I -B {HOST_MOUNT_DIR}/guest.py
echo '{{"cause": "base", "error": "the base has no python3 on its PATH; use one with Python 3.8 or later"}}' \\
    >{HOST_MOUNT_DIR}/answer.json
"""


class BuildOutput(NamedTuple):
    """What a method of building reports about the file that it staged."""

    manifest_fields: dict[str, Any]  # for the manifest
    checksum: list[Part]  # of the ranges that it need not read again
    reused_seconds: float = 0  # what its dependency layer once took to install


class StepRunner:
    def __init__(
        self, request: Request, runtime: Runtime, work: Path, tarball: tasks.Task[Tarball]
    ) -> None:
        self.request, self.runtime, self.work, self.tarball = request, runtime, work, tarball
        self.namespaces = probe_namespaces(runtime)
        self.packages: dict[str, str] = {}
        self._variables, self._lent = mount_variables(request.recipe.install["pass-env"])
        self._tmp: dict[Path, Path] = {}

    @property
    def plan(self) -> Plan:
        """Waits for the tarball."""
        return self.tarball.result().plan

    def steps(self, *steps: str) -> list[str]:
        return steps_for(self.request.recipe.install, self.plan, *steps)

    def install_dependencies(self, root: Root) -> None:
        with without_traces(root):
            self._setup(root)
            if steps := self.steps("requirements"):
                self._start(root, steps)

    def install_rest(self, root: Root, has_dependencies: bool) -> None:
        with without_traces(root):
            if not has_dependencies:
                self._setup(root)
            steps = self.steps(
                "source", *([] if has_dependencies else ["requirements"]), "wheels", "finish"
            )
            self.packages = self._start(root, steps, last=True)["packages"]

    def check(self, root: Root) -> None:
        """Called after packing, so that a check leaves nothing in the image."""
        if steps := self.steps("check"):
            self._start(root, steps)

    def discard(self, root: Root) -> None:
        """Remove a root's files now, beside the next steps, and not after the last."""
        for path in (root.changes, *([self._tmp.pop(root.path)] if root.path in self._tmp else [])):
            tasks.Task(partial(remove_tree, path))

    def _setup(self, root: Root) -> None:
        if steps := self.steps("setup"):
            self._start(root, steps)
            del self._tmp[
                root.path
            ]  # a later step would not find its /tmp on top of a layer either

    def _start(self, root: Root, steps: list[str], last: bool = False) -> dict[str, Any]:
        if root.path not in self._tmp:
            self._tmp[root.path] = Path(tempfile.mkdtemp(prefix="tmp-", dir=self.work))
            self._tmp[root.path].chmod(0o1777)
        tmp, alone = self._tmp[root.path], steps == ["setup"]
        lent = tmp / Path(HOST_MOUNT_DIR).name
        lent.mkdir(exist_ok=True)
        for name in ("started", "answer.json"):
            (lent / name).unlink(missing_ok=True)
        plan = Plan([], [], [], "", [], "") if alone else self.plan
        order = {
            "plan": plan,
            "steps": steps,
            "last": last,
            "variables": self._variables,
            "workers": allocation.cpus(),
        }
        (lent / "order.json").write_text(json.dumps(script.order(self.request) | order))
        (lent / "guest.py").write_text(script.build_program(), "utf-8")
        mounts = [
            Mount(str(tmp), "/tmp", writable=True),
            *self._lent,
            *host_uv(self.request.recipe),
        ]
        mounts += (
            [] if alone else [Mount(str(self.tarball.result().tree), f"{HOST_MOUNT_DIR}/tree")]
        )
        private = Path(tempfile.mkdtemp(prefix="runtime-", dir=self.work))
        launch = self.runtime.launch(
            Container(root.path, _SCRIPT, [], mounts, for_job=False), private
        )
        command = [*root.enter, *self.namespaces.own_pids, *launch.command]
        with process.spawn(command, launch.env) as child, ExitStack() as step:
            for line in child.lines():
                if (name := line.removeprefix(STEP_PREFIX)) != line and name in steps:
                    step.close()
                    step.enter_context(report.step(name))
                    child.tail.clear()
                else:
                    child.record(line)
            return self._answer(child, lent, on_overlay=root.path != root.changes)

    def _answer(self, child: process.Child, lent: Path, on_overlay: bool) -> dict[str, Any]:
        """Only the guest's own answer counts as success: an image's scripts can exit with 0 having run nothing."""
        answer = read_json(lent / "answer.json")
        if (
            (lent / "answer.json").exists()
            and "error" not in answer
            and not child.process.returncode
        ):
            return answer
        if not (lent / "started").exists():
            failure = child.failure(
                Cause.RUNTIME,
                f"{self.runtime.name} did not start the container; try `fatsqsh doctor`",
            )
            if on_overlay and failure.cause == Cause.RUNTIME:
                raise NeedsPlainBuild(f"{self.runtime.name} did not start on the overlay")
            raise failure
        if on_overlay and any("Invalid cross-device link" in line for line in child.tail):
            raise NeedsPlainBuild(
                "a step renamed a directory of the base, which fails across devices on an overlay"
            )
        raise child.failure(
            answer.get("cause", Cause.RUNTIME),
            answer.get("error", "the install ended without an answer"),
        )
