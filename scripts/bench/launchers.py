"""How long a job step waits for its container on a hit, and how long it holds its allocation."""

import shutil
import time
from contextlib import AbstractContextManager, nullcontext

from scripts.bench.inputs import IMPORTED_FROM_THE_BASE
from scripts.bench.stage import FATSQSH, Command, Samples, Stage
from tests.support.cluster import PYXIS, Cluster

_STEP = "date +%s.%N; python3 -c 'import {module}, pandas, transformers, pybullet'; date +%s.%N"
_LAYERED = ["--layered", "--launcher=enroot"]
_FAT = ["--launcher=pyxis"]


def launchers(stage: Stage, cluster: Cluster, rounds: int) -> Samples:
    cache = stage.cache / "launchers"
    request = ["--strict", "--cache-dir", str(cache), "--tarball", f"{stage.url}/first.tar.gz"]
    stage.run([FATSQSH, "build", "--layered", *request])
    # Through `enter` first: once the key has a fat image, which is the later build, it takes that.
    for turn in range(rounds + 1):
        samples = list(_step(stage, cluster, "enter", [*_LAYERED, *request]))
        if turn > 0:  # the first turn only warms the page cache
            yield from samples
            yield "16 tasks start", _sixteen_tasks(stage, [*_LAYERED, *request])
    if PYXIS:
        stage.run([FATSQSH, "build", *request])
        for _ in range(rounds):
            for name, setting in _settings_of_pyxis(cluster):
                stage.settle(seconds=3)
                with setting:
                    yield from _step(stage, cluster, name, [*_FAT, *request])
    shutil.rmtree(cache)


def _settings_of_pyxis(cluster: Cluster) -> list[tuple[str, AbstractContextManager[None]]]:
    return [
        ("pyxis mounting", cluster.pyxis_options("use_squashfuse=1")),
        ("pyxis", nullcontext()),
    ]


def _step(stage: Stage, cluster: Cluster, name: str, options: list[str]) -> Samples:
    script = _STEP.format(module=IMPORTED_FROM_THE_BASE[stage.size])
    began = time.time()
    output = stage.run([FATSQSH, "srun", *options, "--", "sh", "-ec", script])
    while cluster.run("squeue", "--noheader"):
        time.sleep(0.05)
    ended = time.time()
    first_instruction, imported = map(float, output.split()[-2:])
    yield f"{name}: start", first_instruction - began
    yield f"{name}: imports", imported - first_instruction
    yield f"{name}: allocation held", ended - began


def _sixteen_tasks(stage: Stage, options: list[str]) -> float:
    """Seconds until the last of them has begun."""
    tasks = ["--nodes=1", "--ntasks=16", "--overcommit"]
    command: Command = [FATSQSH, "srun", *options, *tasks, "--", "date", "+%s.%N"]
    began = time.time()
    return max(map(float, stage.run(command).split())) - began
