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
        # The kernel allocates the dictionary that the image's options name, and refuses a block that needs more.
        options += ["-Xdict-size", str(records.U32.unpack(image.read(sb.LAYOUT.size + 2, 4))[0])]
    flags = {"-noD": sb.PLAIN_DATA, "-noF": sb.PLAIN_FRAGMENTS}
    return options + [option for option, flag in flags.items() if block.flags & flag]
