"""How the graft's time and memory grow with the number of files in the base."""

import os
import random
import resource
import sys
import time
from pathlib import Path

from fatsqsh.core.files import remove_tree
from fatsqsh.export.graft import Graft
from fatsqsh.squashfs.copy import copy_start, write_all
from fatsqsh.squashfs.image import LIKE_ENROOT, Image
from fatsqsh.squashfs.reader import read_tree
from scripts.bench.stage import Samples, Stage

_REPOSITORY = Path(__file__).resolve().parents[2]


def scaling(stage: Stage, rounds: int) -> Samples:
    images = {count: _image(stage, count) for count in (40_000, 400_000)}
    layer = _image(stage, 100)
    for _ in range(rounds):
        for count, image in images.items():
            # Each graft has a process of its own, so that the peak memory is its own too.
            python = ["env", f"PYTHONPATH={_REPOSITORY}", sys.executable]
            output = stage.run([*python, "-m", __name__, image, layer])
            seconds, megabytes = map(float, output.split())
            yield f"graft, {count:,} files", seconds
            yield f"memory of a graft, {count:,} files", megabytes


def _image(stage: Stage, count: int) -> Path:
    """Small files that all differ, twenty to a directory, with names like a Python package's."""
    tree = stage.work / "files"
    image = stage.work / f"files-{count}.sqsh"
    chance = random.Random(count)
    for number in range(count):
        if number % 20 == 0:
            directory = tree / f"package_{number // 2000}" / f"module_{number}"
            directory.mkdir(parents=True)
        (directory / f"{chance.randbytes(6).hex()}_{number}.py").write_text(str(number))
    stage.run(["mksquashfs", tree, image, "-noappend", "-quiet", "-no-duplicates", *LIKE_ENROOT])
    remove_tree(tree)
    return image


def _graft_once(base_path: str, layer_path: str) -> None:
    start = time.perf_counter()
    with Image(base_path) as base, Image(layer_path) as layer, open("grafted.sqsh", "wb") as output:
        graft = Graft(base)
        graft.add(layer)
        for image, offset, length in graft.extents:
            sum(copy_start(image.descriptor, length, output.fileno(), offset, local=True))
        write_all(output.fileno(), graft.write_tables(output.fileno(), read_tree(base)), 0)
        os.fsync(output.fileno())
    print(time.perf_counter() - start, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024)


if __name__ == "__main__":
    _graft_once(*sys.argv[1:])
