"""The layered build: install on an overlay, and keep the changes as a layer of their own."""

from __future__ import annotations

from fatsqsh.bake.base import Base
from fatsqsh.bake.layers import add_shared_steps
from fatsqsh.bake.output import BuildOutput
from fatsqsh.bake.stack import Stack
from fatsqsh.bake.step_runner import StepRunner
from fatsqsh.cache.publish import Staged
from fatsqsh.cache.supports import base_as_support
from fatsqsh.model.request import Method
from fatsqsh.support import report


def build_layered(runner: StepRunner, base: Base, staged: Staged) -> BuildOutput:
    """The base is neither copied nor checksummed, and the changes are packed into the cache."""
    cache = staged.claim.cache
    below = [base_as_support(cache, base.image.path)]
    stack = Stack(runner, base, cache)
    rest = add_shared_steps(stack)
    with staged.syncing():
        stack.add_commit(rest, staged.path)
        with report.step("checksum"):
            checksum = staged.hash_packed()
    for layer in stack.layers:
        below += layer.supports
    return BuildOutput(Method.GRAFT, layers=stack.layers, below=below, checksum=checksum)
