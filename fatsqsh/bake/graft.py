"""The fast build: install on an overlay, pack the changes alone, and graft them onto the base."""

from __future__ import annotations

from contextlib import ExitStack
from pathlib import Path

from fatsqsh.bake.base import Base
from fatsqsh.bake.copies import Copy
from fatsqsh.bake.layers import Stack
from fatsqsh.bake.output import BuildOutput
from fatsqsh.bake.step_runner import StepRunner
from fatsqsh.cache.publish import Staged
from fatsqsh.model.request import Method
from fatsqsh.squashfs.copy import write_all
from fatsqsh.squashfs.graft import Graft
from fatsqsh.squashfs.image import Image
from fatsqsh.support import report


def build_by_graft(runner: StepRunner, base: Base, staged: Staged) -> BuildOutput:
    """The base and the layers are copied in the background while the installer runs."""
    graft = Graft(base.image)
    with ExitStack() as cleanup:
        copies = [cleanup.enter_context(Copy(graft.extents[0], staged, "copy base"))]

        def add(path: Path, step: str, is_reused: bool = True) -> None:
            extent = graft.add(cleanup.enter_context(Image(path)))
            copies.append(cleanup.enter_context(Copy(extent, staged, step, is_reused)))

        tree = base.read_tree(runner.request.arch)
        layers = Stack(runner, base, staged.claim.cache)
        rest = layers.add_shared_steps(lambda layer: add(layer.entry.path, "copy dependencies"))

        changes = runner.work / "changes.sqsh"
        with layers.mounted() as root:
            checks = runner.install(root, rest)
            runner.leaks.require_clean(root.changes)
            with report.step("pack"):
                layers.pack(root, changes)
            add(changes, "copy changes", is_reused=False)
            for check in checks:
                runner.perform(root, check)
        runner.discard(root)

        with report.step("graft"):
            superblock = graft.write_tables(staged.descriptor, tree)
        checksum = [copy.result() for copy in copies]
        write_all(staged.descriptor, superblock, 0)
    return BuildOutput(Method.GRAFT, layers=layers.layers, checksum=checksum)
