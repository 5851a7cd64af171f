"""Finds damage within layers, which a mount would show only as the job reads the spot."""

from collections.abc import Sequence
from pathlib import Path

from fatsqsh.cache.checksum import hash_range
from fatsqsh.cache.entry import read_stamp
from fatsqsh.guest.errors import Cause
from fatsqsh.model.key import LAYERED_FORMAT
from fatsqsh.squashfs.image import Image
from fatsqsh.squashfs.superblock import ImageError
from fatsqsh.support.errors import Failure
from fatsqsh.support.units import MIB

# The GPUs wait meanwhile, so what does not fit in this is left to `verify --deep`.
_MOST_BYTES_READ = 16 * MIB


def check_small_layers(layers: Sequence[Path]) -> None:
    bytes_read = 0
    for layer in sorted(layers, key=lambda path: path.stat().st_size):
        bytes_read += layer.stat().st_size
        if bytes_read > _MOST_BYTES_READ:
            return
        try:
            _compare_with_checksum(layer)
        except ImageError as error:
            raise Failure(Cause.BASE, f"the layer {layer} is damaged: {error}") from None


def _compare_with_checksum(layer: Path) -> None:
    with Image(layer) as image:
        for part in read_stamp(image.descriptor, LAYERED_FORMAT).checksum:
            if hash_range(image.descriptor, part.offset, part.length) != part:
                raise ImageError("its checksum is wrong; run `fatsqsh verify --deep`")
