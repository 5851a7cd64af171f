"""The plain build: unpack the base, install, pack everything. It is the fallback, and the reference for the graft."""

from __future__ import annotations

from contextlib import suppress

from fatsqsh import report
from fatsqsh.build.base import Base
from fatsqsh.build.workshop import Product, Workshop
from fatsqsh.cache.publish import Staged
from fatsqsh.runtime import mksquashfs
from fatsqsh.runtime.roots import unpacked
from fatsqsh.squashfs.options import options_like
from fatsqsh.squashfs.superblock import ImageError


def build_plainly(shop: Workshop, base: Base, staged: Staged, why: str) -> Product:
    with suppress(ImageError):  # unsquashfs may read what we cannot
        base.read_tree(shop.request.arch)
    shop.tarball.result()  # a bad tarball should not cost minutes of unpacking
    with report.step("unpack base"):
        root = unpacked(base.image.path, shop.work, shop.namespaces)
    shop.install_rest(root, has_dependencies=False)
    staged.require_ours()
    with report.step("pack"):
        mksquashfs.pack(root.changes, staged.path, options_like(base.image), shop.namespaces.as_root)
    shop.check(root)
    return Product({"method": "plain", "method-reason": why}, [])
