"""The plain build: unpack the base, install, pack everything. The graft is tested against it."""

from __future__ import annotations

from fatsqsh.bake.base import Base
from fatsqsh.bake.leaks import file_system_time
from fatsqsh.bake.output import BuildOutput
from fatsqsh.bake.step_runner import StepRunner
from fatsqsh.cache.publish import Staged
from fatsqsh.model.request import Method
from fatsqsh.runtime import mksquashfs
from fatsqsh.runtime.roots import unpacked
from fatsqsh.squashfs.options import options_like
from fatsqsh.support import report


def build_plainly(runner: StepRunner, base: Base, staged: Staged, why: str) -> BuildOutput:
    runner.tarball.result()  # a bad tarball should not cost minutes of unpacking
    with report.step("unpack base"):
        root = unpacked([base.image.path], runner.work, runner.namespaces)
    unpacked_at = file_system_time(runner.work)
    checks = runner.install(root, runner.groups())
    runner.leaks.require_clean(root.changes, written_since=unpacked_at)
    staged.require_ours()
    with report.step("pack"):
        mksquashfs.pack(
            root.changes, staged.path, options_like(base.image), runner.namespaces.as_root
        )
    for check in checks:
        runner.perform(root, check)
    return BuildOutput(Method.PLAIN, method_reason=why)
