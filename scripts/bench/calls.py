"""The commands that run often: lookup, a hit, and prune, on caches of 10 and of 10,000 entries."""

import json
import os
import shutil
import time
from pathlib import Path

from scripts.bench.builds import Samples
from scripts.bench.stage import BIN, FATSQSH, Command, Stage

TURNS = 15


def calls(stage: Stage) -> Samples:
    url = ["--tarball", f"{stage.url}/first.tar.gz"]
    pinned = [
        *url,
        "--sha256",
        stage.run(["sh", "-c", f"curl -fsS {url[1]} | sha256sum"]).split()[0],
    ]
    few, many, empty = (stage.cache / name for name in ("few", "many", "empty"))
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
    commands: dict[str, Command] = {
        "import typer": [BIN / "python", "-c", "import typer"],
        "lookup": [FATSQSH, "lookup", "--strict", "--cache-dir", few, *pinned],
        "lookup, 10,000 entries": [FATSQSH, "lookup", "--strict", "--cache-dir", many, *pinned],
        "hit": [FATSQSH, "build", "--strict", "--cache-dir", few, *pinned],
        "hit, 10,000 entries": [FATSQSH, "build", "--strict", "--cache-dir", many, *pinned],
        "ls -l": ["ls", "-l", many],
        "prune, start-up": [FATSQSH, "prune", "--dry-run", "--cache-dir", empty],
        "prune, a seventh old": [FATSQSH, "prune", "--dry-run", "--cache-dir", many],
        "prune, all old": [
            FATSQSH,
            "prune",
            "--dry-run",
            "--older-than",
            "1h",
            "--cache-dir",
            many,
        ],
    }
    os.sync()
    for turn in range(TURNS + 1):
        for name, command in commands.items():
            seconds = stage.time(command)
            if turn:
                yield name, seconds
    stage.run(
        ["env", "SLURM_JOB_ID=1", "strace", "-f", "-e", "%file", "-o", "trace", *commands["lookup"]]
    )
    lines = (stage.work / "trace").read_text().splitlines()
    yield (
        "path calls of a lookup",
        sum(f'"{few}' in line and "execve" not in line for line in lines),
    )
    for cache in (few, many, empty):
        shutil.rmtree(cache)


def _fill(stage: Stage, cache: Path, count: int, manifest: Path) -> None:
    """Entries with all the files of a real one and a tiny image, last used up to a little over 8 days ago."""
    (stage.work / "nothing").mkdir(exist_ok=True)
    stage.run(["mksquashfs", "nothing", "tiny.sqsh", "-noappend", "-quiet"])
    for directory in ("used", "held", "logs"):
        (cache / directory).mkdir(exist_ok=True)
    for number in range(count):
        key = os.urandom(8).hex()
        image, mark = cache / f"fat-{key}.sqsh", cache / "used" / key
        shutil.copyfile(stage.work / "tiny.sqsh", image)
        shutil.copyfile(manifest, image.with_suffix(".json"))
        os.link(image, cache / "held" / f"{key}.0")
        (cache / "logs" / f"{key}.log").touch()
        mark.touch()
        then = time.time() - 7200 - number / count * 86400 * 8.1
        for file in (image, mark):
            os.utime(file, (then, then))
