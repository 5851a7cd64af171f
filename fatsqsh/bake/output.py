"""What a method of building reports about the file that it staged."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from fatsqsh.bake.stack import Layer
from fatsqsh.model.manifest import Part, Support
from fatsqsh.model.request import Method


class BuildOutput(NamedTuple):
    method: Method
    method_reason: str | None = None
    layers: Sequence[Layer] = ()
    checksum: Sequence[Part] = ()  # of the ranges that need not be read again
    below: Sequence[Support] | None = None  # what it lies on, if it is a layer and no fat image
