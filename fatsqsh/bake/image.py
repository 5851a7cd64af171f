"""Turns a plan's steps into the file that a build publishes.

Every build installs, and then packs what the commit's steps wrote. That is the entry itself, unless
a fat image is wanted of layers. Those are then grafted, and copied while the installer runs.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from fatsqsh.bake.commit_layer import CommitLayers
from fatsqsh.bake.stack import Stack
from fatsqsh.bake.step_loop import install
from fatsqsh.cache.publish import Staged
from fatsqsh.core import report
from fatsqsh.core.manifest import LowerImage, Part
from fatsqsh.export.graft import grafting


class Written(NamedTuple):
    checksum: Sequence[Part] = ()  # of the ranges that need not be read again
    below: Sequence[LowerImage] | None = None  # a fat image has nothing below it


def write_image(stack: Stack, staged: Staged) -> Written:
    runner = stack.runner
    if runner.request.settings.layered or stack.why_plain:
        return _write_packed(stack, staged)
    commit = runner.work / "changes.sqsh"
    with grafting(stack.base.image, staged) as fat:
        with install(stack, on_layer=fat.add_layers) as (root, checks):
            with report.step("pack"):
                stack.pack(root.changes, commit)
            fat.add_commit(commit)
            runner.check(root, checks)
        return Written(fat.finish())


def _write_packed(stack: Stack, staged: Staged) -> Written:
    with install(stack) as (root, checks):
        top, below = root.changes, None
        if not stack.why_plain:
            top, below = CommitLayers(stack).split(root.changes, staged.claim)
        staged.require_ours()
        with staged.syncing():
            with report.step("pack"):
                stack.pack(top, staged.path)
            stack.runner.check(root, checks)
            if stack.why_plain:  # sealing it hashes the very range that a later graft copies
                return Written()
            with report.step("checksum"):
                return Written(staged.hash_packed(), below)
