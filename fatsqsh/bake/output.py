"""What a method of building reports about the file that it staged."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from fatsqsh.model.manifest import LayerUse, Part
from fatsqsh.model.request import Method


class BuildOutput(NamedTuple):
    method: Method
    method_reason: str | None = None
    layer: LayerUse | None = None
    checksum: Sequence[Part] = ()  # of the ranges that need not be read again
    reused_seconds: float = 0  # what the layer once took to install, if it was reused
