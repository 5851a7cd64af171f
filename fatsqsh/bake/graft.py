"""The fast build: install on an overlay, pack the changes alone, and graft them onto a copy of the base."""

from __future__ import annotations

import os
from contextlib import ExitStack

from fatsqsh.bake.base import Base
from fatsqsh.bake.layers import dependency_layer, pack_changes
from fatsqsh.bake.step_runner import BuildOutput, StepRunner
from fatsqsh.cache import checksum
from fatsqsh.cache.publish import Staged
from fatsqsh.runtime.roots import overlay
from fatsqsh.runtime.workdir import is_local
from fatsqsh.squashfs.copy import copy_start, write_all
from fatsqsh.squashfs.graft import Extent, Graft
from fatsqsh.squashfs.image import Image
from fatsqsh.squashfs.superblock import LAYOUT
from fatsqsh.support import report, tasks


def build_by_graft(runner: StepRunner, base: Base, staged: Staged) -> BuildOutput:
    """The base and the layer are copied in the background while the installer runs."""
    graft, images = Graft(base.image), [base.image.path]
    with ExitStack() as stack:
        copies = [stack.enter_context(_Copy(graft.extents[0], staged, "copy base"))]
        tree = base.read_tree(runner.request.arch)
        if layer := dependency_layer(runner, base, staged.claim.cache):
            images.append(layer.entry.path)
            extent = graft.add(stack.enter_context(Image(layer.entry.path)))
            copies.append(stack.enter_context(_Copy(extent, staged, "copy dependencies")))

        with overlay(images, runner.work, runner.namespaces) as root:
            runner.install_rest(root, has_dependencies=bool(layer))
            with report.step("pack"):
                pack_changes(runner, base, root, runner.work / "changes.sqsh")
            extent = graft.add(stack.enter_context(Image(runner.work / "changes.sqsh")))
            copies.append(
                stack.enter_context(_Copy(extent, staged, "copy changes", reusable=False))
            )
            runner.check(root)
        runner.discard(root)

        with report.step("graft"):
            superblock = graft.write_tables(staged.descriptor, tree)
        parts = [copy.result() for copy in copies]
        write_all(staged.descriptor, superblock, 0)

    if not layer:
        return BuildOutput({"method": "graft", "layer": None}, parts)
    manifest_fields = {
        "method": "graft",
        "layer": {"name": layer.entry.path.stem, "reused": layer.reused},
    }
    return BuildOutput(
        manifest_fields, parts, (layer.entry.stamp.install_seconds or 0) if layer.reused else 0
    )


class _Copy(tasks.Task[checksum.Part]):
    """Copies one extent into the staged file, and gives the checksum of where it now lies."""

    def __init__(self, extent: Extent, staged: Staged, step: str, reusable: bool = True) -> None:
        # Descriptors of its own, since it may outlive the build if the file system hangs.
        source, output = os.dup(extent.image.descriptor), os.dup(staged.descriptor)
        cache, start, length = staged.claim.cache, LAYOUT.size, extent.length - LAYOUT.size

        def hash_source() -> checksum.Part:
            if reusable:
                return checksum.remembered(cache, extent.image.path, source, start, length)
            return checksum.hash_range(source, start, length)

        def work() -> checksum.Part:
            try:
                with tasks.Task(hash_source) as hashing:
                    with report.step(step):
                        done = 0
                        for count in copy_start(
                            source, extent.length, output, extent.offset, is_local(cache.root)
                        ):
                            tasks.checkpoint()
                            done += count
                            report.progress(step, done, extent.length)
                        os.fdatasync(output)  # now, while the installer runs, it costs no time
                    return hashing.result()._replace(offset=extent.offset + start)
            finally:
                os.close(source)
                os.close(output)

        super().__init__(work, grace=5)
