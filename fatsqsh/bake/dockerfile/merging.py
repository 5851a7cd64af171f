"""Merges a stack's layers until few are left, since each is one more mount for every job.

A merged layer is a copy. So the smallest neighbours are merged first, and large layers seldom.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from pathlib import Path

from fatsqsh.bake.stack import Layer, Stack
from fatsqsh.cache.claim import Claim, one_at_a_time
from fatsqsh.cache.layers import Layers
from fatsqsh.cache.publish import publish, staging
from fatsqsh.core import report
from fatsqsh.core.manifest import Stamp
from fatsqsh.core.request import digest
from fatsqsh.export.graft import graft_into_one_layer

_MOST_IMAGES = 6  # between the base and the commit's own
_NAME = "merged instructions"

_Run = list[Layer]  # neighbours that become one


def merge_small_layers(stack: Stack) -> None:
    if stack.root or not stack.builds_layers:
        return
    runs = [[layer] for layer in stack.layers]
    while sum(len(run[0].images) if len(run) == 1 else 1 for run in runs) > _MOST_IMAGES:
        index = min(range(len(runs) - 1), key=lambda one: _size(runs[one] + runs[one + 1]))
        runs[index : index + 2] = [runs[index] + runs[index + 1]]
    stack.layers = []
    for run in runs:
        stack.add(run[0] if len(run) == 1 else _merged(stack, run))


def _size(run: _Run) -> int:
    return sum(image.stat().st_size for image in _images_of(run))


def _images_of(run: _Run) -> Sequence[Path]:
    return [image for layer in run for image in layer.images]


def _merged(stack: Stack, run: _Run) -> Layer:
    images = _images_of(run)
    # A layer's name stands for all that is below it too, since its key does.
    cached = Layers(stack.cache, digest(["merged", [image.stem for image in images]]), math.inf)

    def find() -> Layer | None:
        entry = cached.newest(lambda entry: stack.may_hold(Layer(_NAME, entry, reused=True)))
        return entry and Layer(_NAME, entry, reused=True)

    def make(claim: Claim) -> Layer:
        slot = stack.cache.new_layer(cached.key, digest(_NAME)[:8])
        with staging(claim) as staged, report.step("merge layers"):
            graft_into_one_layer(images, stack.images, staged.descriptor)
            staged.seal(slot, Stamp(key=stack.runner.request.key))
            return Layer(_NAME, publish(staged, slot), reused=False)

    return find() or one_at_a_time(stack.cache, cached.claim_name, find, make)
