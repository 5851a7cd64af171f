"""Fills in the manifest of an image that has just been built."""

from __future__ import annotations

import os
import time
from collections.abc import Mapping

from fatsqsh.bake.output import BuildOutput
from fatsqsh.bake.step_runner import StepRunner
from fatsqsh.cache.entry import Entry
from fatsqsh.model.manifest import Manifest, Validators
from fatsqsh.model.request import Request
from fatsqsh.support import context
from fatsqsh.support.units import show_time
from fatsqsh.support.version import __version__


def describe_install(output: BuildOutput, runner: StepRunner) -> Manifest:
    """The part that still holds when a layered entry is grafted into a fat image."""
    layers = [layer.use() for layer in output.layers]
    return Manifest(
        runtime=runner.runtime.name,
        method=output.method,
        method_reason=output.method_reason,
        layer=next(reversed(layers), None),
        layers=layers,
        tarball_sha256=runner.tarball.result().sha256,
        packages=runner.answer.packages,
        replaced=runner.answer.replaced,
    )


def complete_manifest(
    install: Manifest, request: Request, entry: Entry, steps: Mapping[str, float], seconds: float
) -> Manifest:
    return install._replace(
        key=request.key,
        id=entry.id,
        fatsqsh=__version__,
        built=show_time(time.time()),
        host=os.uname().nodename,
        job=context.environ().get("SLURM_JOB_ID"),
        seconds=round(seconds, 3),
        install_seconds=entry.stamp.install_seconds,
        steps=steps,
        inputs=request.inputs(),
        validators=entry.stamp.validators or Validators(),
        size=entry.size,
        checksum=entry.stamp.checksum,
    )
