"""What a job waits for after its first instruction: cold storage, and the compiling of kernels."""

import json
import shutil
import time
from pathlib import Path

from scripts.bench.inputs import IMPORTED_FROM_THE_BASE
from scripts.bench.stage import BIN, FATSQSH, Command, Samples, Stage
from scripts.debian import BUILD, compiler_base
from tests.support.cluster import Cluster

SLOW_STORAGE: Command = [
    "unshare",
    "-Urm",
    BIN / "python",
    Path(__file__).with_name("slow_storage.py"),
]
_COMPILING = (
    "import torch; nn = torch.nn; "
    "model = nn.Sequential(nn.Linear(64, 64), nn.GELU(), nn.LayerNorm(64), nn.Softmax(-1)); "
    "torch.compile(model)(torch.ones(8, 64)).square().sum().backward()"
)


def timed_imports(stage: Stage) -> str:
    """A program that prints how many seconds its imports took."""
    imports = f"import {IMPORTED_FROM_THE_BASE[stage.size]}, pandas, transformers, pybullet"
    return f"import time; start = time.time(); {imports}; print(time.time() - start)"


def storage(stage: Stage, rounds: int) -> Samples:
    cache = stage.cache / "storage"
    request = [
        "--strict",
        "--layered",
        f"--cache-dir={cache}",
        f"--tarball={stage.url}/first.tar.gz",
    ]
    layers = json.loads(stage.run([FATSQSH, "build", "--format=json", *request]))["layers"]
    python = ["--", "python3", "-c", timed_imports(stage)]
    job: Command = [FATSQSH, "run", *request, *python]
    before = set(cache.glob("read-ahead/*"))
    stage.run(job)
    for _ in range(rounds):
        yield "imports, unpacked", float(stage.run([FATSQSH, "run", "--unpack", *request, *python]))
        stage.settle(seconds=3)
        yield "imports, warm mount", float(stage.run(job))
        for delay in ("2", "10"):
            for record in set(cache.glob("read-ahead/*")) - before:
                record.unlink()
            for turn in ("first", "second"):
                seconds = float(stage.run([*SLOW_STORAGE, f"--delay={delay}", *layers, "--", *job]))
                yield f"imports, {delay} ms, {turn} job", seconds
    shutil.rmtree(cache)


def kernels(stage: Stage, cluster: Cluster, rounds: int) -> Samples:
    """Times the whole of the second job's step, less that of a step which does nothing."""
    cache = stage.cache / "kernels"
    torch = stage.work / "torch"
    stage.run(["cp", "-r", BUILD / "torch", torch])
    stage.run([BIN / "python", "-m", "compileall", "-q", "-j0", "-x", "py312", torch])
    step: Command = [FATSQSH, "srun", "--strict", "--layered", f"--cache-dir={cache}"]
    step = [*step, f"--base={compiler_base()}", "--package=click", f"--container-mounts={torch}"]
    # Inductor's cache belongs to a commit, so the request needs a source.
    (stage.work / "note").touch()
    stage.run(["tar", "-cf", "note.tar", "note"])
    step = [*step, f"--tarball={stage.work}/note.tar"]
    program = f"env PYTHONPATH={torch} python3 -c '{_COMPILING}'"
    twice = f"for turn in 1 2; do date +%s.%N; {program}; done; date +%s.%N"
    first, second = sorted(set(cluster.run("sinfo", "-hNo", "%N").split()))
    for _ in range(rounds):
        shutil.rmtree(cache / "kernels", ignore_errors=True)
        for name, options in [("plain", []), ("with --kernel-cache", ["--kernel-cache"])]:
            times = stage.run([*step, *options, "-w", first, "--", "sh", "-ec", twice]).split()
            yield f"compile, first run, {name}", float(times[1]) - float(times[0])
            yield f"compile, second run, {name}", float(times[2]) - float(times[1])
        time.sleep(1)
        nothing = stage.time([*step, "-w", second, "--", "true"])
        time.sleep(1)
        whole = stage.time([*step, "--kernel-cache", "-w", second, "--", "sh", "-ec", program])
        yield "compile, second job", whole - nothing
    shutil.rmtree(cache)
    shutil.rmtree(torch)
