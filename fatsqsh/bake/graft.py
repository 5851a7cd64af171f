"""The fast build: install on an overlay, pack the changes alone, and graft them onto the base."""

from __future__ import annotations

from contextlib import ExitStack
from pathlib import Path

from fatsqsh.bake.base import Base
from fatsqsh.bake.copies import Copy
from fatsqsh.bake.layers import dependency_layer, pack_changes
from fatsqsh.bake.output import BuildOutput
from fatsqsh.bake.step_runner import StepRunner
from fatsqsh.cache.publish import Staged
from fatsqsh.model.manifest import LayerUse
from fatsqsh.model.request import Method
from fatsqsh.runtime.roots import overlay
from fatsqsh.squashfs.copy import write_all
from fatsqsh.squashfs.graft import Graft
from fatsqsh.squashfs.image import Image
from fatsqsh.support import report


def build_by_graft(runner: StepRunner, base: Base, staged: Staged) -> BuildOutput:
    """The base and the layer are copied in the background while the installer runs."""
    graft = Graft(base.image)
    with ExitStack() as stack:
        copies = [stack.enter_context(Copy(graft.extents[0], staged, "copy base"))]

        def add(path: Path, step: str, is_reused: bool) -> None:
            extent = graft.add(stack.enter_context(Image(path)))
            copies.append(stack.enter_context(Copy(extent, staged, step, is_reused)))

        tree = base.read_tree(runner.request.arch)
        images = [base.image.path]
        layer = dependency_layer(runner, base, staged.claim.cache)
        if layer:
            images.append(layer.entry.path)
            add(layer.entry.path, "copy dependencies", is_reused=True)

        changes = runner.work / "changes.sqsh"
        with overlay(images, runner.work, runner.namespaces) as root:
            runner.install_rest(root, has_dependencies=bool(layer))
            with report.step("pack"):
                pack_changes(runner, base, root, changes)
            add(changes, "copy changes", is_reused=False)
            runner.check(root)
        runner.discard(root)

        with report.step("graft"):
            superblock = graft.write_tables(staged.descriptor, tree)
        output = BuildOutput(Method.GRAFT, checksum=[copy.result() for copy in copies])
        write_all(staged.descriptor, superblock, 0)

    if layer is None:
        return output
    use = LayerUse(layer.entry.path.stem, layer.reused)
    return output._replace(layer=use, reused_seconds=layer.seconds_saved)
