"""The commands that run often (lookup, a hit, prune), on caches of 10 and of 10,000 entries."""

import json
import os
import shutil
import time
from pathlib import Path

from scripts.bench.stage import BIN, FATSQSH, Command, Samples, Stage

TURNS = 15


def calls(stage: Stage) -> Samples:
    url = f"{stage.url}/first.tar.gz"
    sha256 = stage.run(["sh", "-c", f"curl -fsS {url} | sha256sum"]).split()[0]
    pinned = ["--tarball", url, "--sha256", sha256]
    few = stage.cache / "few"
    many = stage.cache / "many"
    empty = stage.cache / "empty"
    built = json.loads(
        stage.run([FATSQSH, "build", "--strict", "--format", "json", "--cache-dir", few, *pinned])
    )
    image = Path(built["image"])
    for cache in (many, empty):
        cache.mkdir()
    for file in (image, image.with_suffix(".json")):
        os.link(file, many / file.name)
    _fill(stage, few, 9, image.with_suffix(".json"))
    _fill(stage, many, 9_999, image.with_suffix(".json"))
    prune = [FATSQSH, "prune", "--dry-run"]
    commands: dict[str, Command] = {
        "import typer": [BIN / "python", "-c", "import typer"],
        "lookup": [FATSQSH, "lookup", "--strict", "--cache-dir", few, *pinned],
        "lookup, 10,000 entries": [FATSQSH, "lookup", "--strict", "--cache-dir", many, *pinned],
        "hit": [FATSQSH, "build", "--strict", "--cache-dir", few, *pinned],
        "hit, 10,000 entries": [FATSQSH, "build", "--strict", "--cache-dir", many, *pinned],
        "ls -l": ["ls", "-l", many],
        "prune, start-up": [*prune, "--cache-dir", empty],
        "prune, a seventh old": [*prune, "--cache-dir", many],
        "prune, all old": [*prune, "--older-than", "1h", "--cache-dir", many],
    }
    os.sync()
    for turn in range(TURNS + 1):
        for name, command in commands.items():
            seconds = stage.time(command)
            if turn > 0:  # the first turn only warms the page cache
                yield name, seconds
    yield "path calls of a lookup", _path_calls(stage, commands["lookup"], few)
    for cache in (few, many, empty):
        shutil.rmtree(cache)


def _path_calls(stage: Stage, command: Command, cache: Path) -> int:
    """How many system calls name a path in the cache, when the command runs in a Slurm job."""
    stage.run(["env", "SLURM_JOB_ID=1", "strace", "-f", "-e", "%file", "-o", "trace", *command])
    lines = (stage.work / "trace").read_text().splitlines()
    return sum(f'"{cache}' in line and "execve" not in line for line in lines)


def _fill(stage: Stage, cache: Path, count: int, manifest: Path) -> None:
    """Add entries with a tiny image, whose last uses are spread over a little more than 8 days."""
    (stage.work / "nothing").mkdir(exist_ok=True)
    stage.run(["mksquashfs", "nothing", "tiny.sqsh", "-noappend", "-quiet"])
    for directory in ("used", "held", "logs"):
        (cache / directory).mkdir(exist_ok=True)
    for number in range(count):
        key = os.urandom(8).hex()
        image = cache / f"fat-{key}.sqsh"
        mark = cache / "used" / key
        shutil.copyfile(stage.work / "tiny.sqsh", image)
        shutil.copyfile(manifest, image.with_suffix(".json"))
        os.link(image, cache / "held" / f"{key}.0")
        (cache / "logs" / f"{key}.log").touch()
        mark.touch()
        then = time.time() - 7200 - number / count * 86400 * 8.1
        for file in (image, mark):
            os.utime(file, (then, then))
