"""How long a job step waits for its container on a hit, and how long it holds its allocation."""

import json
import shutil
import time
from contextlib import AbstractContextManager, nullcontext

from fatsqsh.core.files import remove_tree
from scripts.bench.inputs import IMPORTED_FROM_THE_BASE
from scripts.bench.stage import FATSQSH, Command, Samples, Stage
from scripts.debian import debian_base
from tests.support.cluster import PYXIS, Cluster
from tests.support.registry import LOGIN, registry_server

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
        with cluster.enroot_file("hooks.d/00-fatsqsh.sh", stage.run([FATSQSH, "hook"])):
            stub = _image(stage, "--launcher=hook", *request)
            for _ in range(3 * rounds):
                yield "plain pyxis: stub", _plain_start(stage, cluster, stub)
            yield from _imports(stage, cluster, rounds)
        fat = _image(stage, *request)
        for _ in range(rounds):
            stage.settle(seconds=3)
            yield "plain pyxis: fat image", _plain_start(stage, cluster, fat)
        for _ in range(rounds):
            for name, setting in _settings_of_pyxis(cluster):
                stage.settle(seconds=3)
                with setting:
                    yield from _step(stage, cluster, name, [*_FAT, *request])
    shutil.rmtree(cache)


def _image(stage: Stage, *request: str) -> str:
    return str(json.loads(stage.run([FATSQSH, "build", "--format=json", *request]))["image"])


def _plain_start(stage: Stage, cluster: Cluster, image: str, *variables: str) -> float:
    command = ["env", *variables, "srun", f"--container-image={image}", "date", "+%s.%N"]
    began = time.time()
    seconds = float(stage.run(command)) - began
    _wait_for_jobs(cluster)
    return seconds


def _imports(stage: Stage, cluster: Cluster, rounds: int) -> Samples:
    """The image is plain Debian: to push and import the large base would need 30 GB more."""
    (stage.work / "config").mkdir(exist_ok=True)
    login = "machine 127.0.0.1 login {} password {}\n".format(*LOGIN)
    (stage.work / "config/.credentials").write_text(login)
    variables = [f"ENROOT_CONFIG_PATH={stage.work}/config", "FATSQSH_LAUNCHER=hook"]
    with (
        cluster.on_its_network(registry_server(stage.work / "registry", debian_base())) as registry,
        cluster.pyxis_options(f"importer={FATSQSH}-importer"),
        cluster.enroot_file("enroot.conf.d/http.conf", "ENROOT_ALLOW_HTTP yes\n"),
    ):
        image = cluster.call_on_its_network(lambda: registry.push("debian:1")).replace("/", "#", 1)
        imports = (
            f"for job in $(seq 16); do {FATSQSH} import --strict docker://{image} & done; wait"
        )
        stage.run(["env", *variables, "ENROOT_ALLOW_HTTP=y", "sh", "-c", imports])
        fetched = registry.blobs_fetched()
        yield "downloads by 16 imports", registry.layers_fetched()
        for _ in range(3 * rounds):
            yield "plain pyxis: importer", _plain_start(stage, cluster, image, *variables)
        yield "downloads by the importer", len(registry.blobs_fetched()) - len(fetched)
    remove_tree(stage.work / "registry")


def _wait_for_jobs(cluster: Cluster) -> None:
    while cluster.run("squeue", "--noheader"):
        time.sleep(0.05)


def _settings_of_pyxis(cluster: Cluster) -> list[tuple[str, AbstractContextManager[None]]]:
    return [
        ("pyxis mounting", cluster.pyxis_options("use_squashfuse=1")),
        ("pyxis", nullcontext()),
    ]


def _step(stage: Stage, cluster: Cluster, name: str, options: list[str]) -> Samples:
    script = _STEP.format(module=IMPORTED_FROM_THE_BASE[stage.size])
    began = time.time()
    output = stage.run([FATSQSH, "srun", *options, "--", "sh", "-ec", script])
    _wait_for_jobs(cluster)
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
