"""The mksquashfs options that make blocks which a given image could hold."""

from __future__ import annotations

from fatsqsh.squashfs import records
from fatsqsh.squashfs import superblock as sb
from fatsqsh.squashfs.image import Image

# These settings are much faster than the defaults, and the same decompressor reads them.
_FAST = {
    "lzo": ["-Xalgorithm", "lzo1x_1_15"],
    "gzip": ["-Xcompression-level", "3"],
    "zstd": ["-Xcompression-level", "3"],
}
LIKE_ENROOT = ["-comp", "lzo", *_FAST["lzo"], "-noD"]


def options_like(image: Image) -> list[str]:
    block = image.superblock
    name = sb.COMPRESSORS.get(block.compressor)
    if name in (None, "lzma"):  # no kernel mounts lzma
        return LIKE_ENROOT
    options = ["-b", str(block.block_size), "-comp", name, *_FAST.get(name, [])]
    if name == "xz" and block.flags & sb.HAS_COMPRESSOR_OPTIONS:
        # The kernel allocates the dictionary that the image's options name, and refuses a block
        # that needs a larger one.
        options += ["-Xdict-size", str(_xz_dictionary_size(image))]
    if block.flags & sb.PLAIN_DATA:
        options.append("-noD")
    if block.flags & sb.PLAIN_FRAGMENTS:
        options.append("-noF")
    return options


def _xz_dictionary_size(image: Image) -> int:
    """It is the first of the compressor's options, in a metadata block after the superblock."""
    return image.read_number(sb.LAYOUT.size + records.U16.size, records.U32)
