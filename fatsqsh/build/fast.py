"""The fast build: install on an overlay, pack the changes alone, and graft them onto a copy of the base."""

from __future__ import annotations

import os
from contextlib import ExitStack

from fatsqsh import report, tasks
from fatsqsh.build.base import Base
from fatsqsh.build.layers import dependency_layer, pack_changes
from fatsqsh.build.workshop import Product, Workshop
from fatsqsh.cache import checksum
from fatsqsh.cache.publish import Staged
from fatsqsh.runtime.roots import overlay
from fatsqsh.squashfs.copy import copy_range, write_all
from fatsqsh.squashfs.graft import Extent, Graft
from fatsqsh.squashfs.image import Image
from fatsqsh.squashfs.superblock import LAYOUT


def build_by_graft(shop: Workshop, base: Base, staged: Staged) -> Product:
    """The base and the layer are copied in the background while the installer runs."""
    graft, images = Graft(base.image), [base.image.path]
    with ExitStack() as stack:
        copies = [stack.enter_context(_Copy(graft.extents[0], staged, "copy base"))]
        tree = base.read_tree(shop.request.arch)
        if layer := dependency_layer(shop, base, staged.claim.cache):
            images.append(layer.entry.path)
            extent = graft.add(stack.enter_context(Image(layer.entry.path)))
            copies.append(stack.enter_context(_Copy(extent, staged, "copy dependencies")))

        changes = shop.work / "changes.sqsh"
        with overlay(images, shop.work, shop.namespaces) as root:
            shop.install_rest(root, has_dependencies=bool(layer))
            with report.step("pack"):
                pack_changes(shop, base, root, changes)
            shop.check(root)

        with report.step("graft"):
            _copy(graft.add(stack.enter_context(Image(changes))), staged.descriptor, lambda size: None)
            superblock = graft.write_tables(staged.descriptor, tree)
        parts = [copy.result() for copy in copies]
        write_all(staged.descriptor, superblock, 0)

    if not layer:
        return Product({"method": "graft", "layer": None}, parts)
    facts = {"method": "graft", "layer": {"name": layer.entry.path.stem, "reused": layer.reused}}
    return Product(facts, parts, layer.entry.stamp.get("install-seconds", 0) if layer.reused else 0)


class _Copy(tasks.Task[checksum.Part]):
    """Copies one extent into the staged file, and gives the checksum of where it now lies."""

    def __init__(self, extent: Extent, staged: Staged, step: str) -> None:
        # Descriptors of its own, since it may outlive the build if the file system hangs.
        source, output = os.dup(extent.image.descriptor), os.dup(staged.descriptor)
        cache, path = staged.claim.cache, extent.image.path

        def hash_source() -> checksum.Part:
            return checksum.remembered(cache, path, source, LAYOUT.size, extent.length - LAYOUT.size)

        def work() -> checksum.Part:
            try:
                with tasks.Task(hash_source) as hashing:
                    with report.step(step), report.listener.progress(step, extent.length) as advance:
                        _copy(extent, output, advance, source)
                    return hashing.result()._replace(offset=extent.offset + LAYOUT.size)
            finally:
                os.close(source)
                os.close(output)

        super().__init__(work, grace=5)


def _copy(extent: Extent, output: int, advance: report.Advance, source: int | None = None) -> None:
    def on_chunk(size: int) -> None:
        tasks.checkpoint()
        advance(size)

    copy_range(source or extent.image.descriptor, output, range(extent.length), extent.offset, on_chunk)
