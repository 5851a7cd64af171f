"""An image with random damage never crashes the reader, or takes it much memory."""

import os
import random
import subprocess
import tracemalloc

import pytest

from fatsqsh.export.graft import Graft
from fatsqsh.squashfs.image import Image, options_like
from fatsqsh.squashfs.reader import read_tree
from fatsqsh.squashfs.superblock import ImageError
from tests.support.artifacts import pack
from tests.support.damage import damaged
from tests.support.marks import first_is_quick

RUNS = 4000


@pytest.mark.parametrize(
    "packing",
    first_is_quick(
        ["-noI -noX -noF", *(f"-comp {name}" for name in ("lzo", "gzip", "zstd", "lz4", "xz"))]
    ),
)
def test_a_damaged_image_is_read_or_refused_in_bounded_memory(tmp_dir, packing):
    script = """mkdir -p a/b c; seq 9999 >a/f; ln a/f c; ln -s f l; mkfifo p
        setfattr -n user.a -v b c; touch $(seq 40)"""
    (tmp_dir / "tree").mkdir()
    subprocess.run(["sh", "-ec", script], cwd=tmp_dir / "tree", check=True)
    with Image(
        pack(tmp_dir / "tree", tmp_dir / "good", "-b", "4096", "-all-time", "1", *packing.split())
    ) as good:
        data, span = (
            good.path.read_bytes(),
            (good.superblock.inode_table, good.superblock.bytes_used),
        )
    chance, refused = random.Random(packing), 0
    tracemalloc.start()
    try:
        for _ in range(RUNS):
            (tmp_dir / "bad").write_bytes(damaged(data, chance, *span))
            try:
                with Image(tmp_dir / "bad") as image, open(os.devnull, "wb") as output:
                    options_like(image)
                    Graft(image).write_tables(output.fileno(), read_tree(image))
            except ImageError:
                refused += 1
        assert tracemalloc.get_traced_memory()[1] < 100 << 20
        assert refused > RUNS / 3
    finally:
        tracemalloc.stop()
