"""Jobs on nodes with a node cache: their imports, and what they ask of shared storage."""

import json
import os
import shutil
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

from fatsqsh.core.files import remove_tree
from scripts.bench.beside_a_venv import Venv
from scripts.bench.first_work import SLOW_STORAGE, timed_imports
from scripts.bench.inputs import REQUIREMENTS
from scripts.bench.stage import FATSQSH, Command, Samples, Stage
from tests.support.cluster import PYXIS, Cluster
from tests.support.node_cache import wait_for_unpackers

NODES = 32
# The simulated storage: its delay for each read, and its throughput for all nodes together.
_SLOW = ["--delay=2", "--megabytes-per-second=100"]
_TURNS = 3  # in each round, for what takes seconds


def node_cache(stage: Stage, cluster: Cluster, rounds: int) -> Samples:
    jobs = _Jobs(stage)
    yield from jobs.imports(cluster, rounds)
    for _ in range(rounds):
        yield from jobs.many_nodes()
    for _ in range(rounds):
        yield from jobs.cold_node()
        yield from jobs.new_commit()
    shutil.rmtree(jobs.cache)
    remove_tree(jobs.node_cache)


class _Jobs:
    def __init__(self, stage: Stage) -> None:
        self.stage = stage
        self.cache = stage.cache / "node"
        self.node_cache = stage.work / "node"
        self.with_trees = f"--node-cache={self.node_cache}"
        self.request = self._request("first")
        self.layers = self._build(self.request)
        self.next_layers = self._build(self._request("second"))
        self.program = ["-c", timed_imports(stage)]

    def _request(self, commit: str) -> list[str]:
        tarball = f"--tarball={self.stage.url}/{commit}.tar.gz"
        return ["--strict", "--layered", f"--cache-dir={self.cache}", tarball]

    def _build(self, request: list[str]) -> list[str]:
        answer = json.loads(self.stage.run([FATSQSH, "build", "--format=json", *request]))
        return list(answer["layers"])

    def _warm(self) -> None:
        self.stage.run([FATSQSH, "run", *self.request, self.with_trees, "--unpack", "--", "true"])

    def _cool(self) -> None:
        wait_for_unpackers(self.node_cache)
        remove_tree(self.node_cache)
        self.stage.settle(seconds=3)

    def imports(self, cluster: Cluster, rounds: int) -> Samples:
        """Each contender is a step of a Slurm job, and times its own imports."""
        stage = self.stage
        venv = Venv(stage)
        stage.run(["sh", "-c", f"curl -fsS {stage.url}/first.tar.gz | tar -xz -C {venv.path}"])
        venv.install(*REQUIREMENTS, *venv.path.glob("App/*.whl"))
        venv.require_same_packages([FATSQSH, "run", *self.request])
        self._warm()
        enter = [FATSQSH, "srun", "--launcher=enroot", *self.request]
        contenders: dict[str, Command] = {
            "venv": ["srun", venv.python],
            "enter, mounted": [*enter, "--", "python3"],
            "enter, warm node": [*enter, self.with_trees, "--", "python3"],
        }
        with ExitStack() as site:
            if PYXIS:
                hook = stage.run([FATSQSH, "hook"])
                site.enter_context(cluster.enroot_file("hooks.d/00-fatsqsh.sh", hook))
                build = [FATSQSH, "build", "--format=json", "--launcher=hook", *self.request]
                stub = f"--container-image={json.loads(stage.run(build))['image']}"
                variable = f"FATSQSH_NODE_CACHE={self.node_cache}"
                contenders["hook, warm node"] = ["env", variable, "srun", stub, "python3"]
            stage.settle(seconds=3)
            for turn in range(rounds * _TURNS + 1):
                for name, python in contenders.items():
                    began = time.perf_counter()
                    seconds = float(stage.run([*python, *self.program]))
                    whole = time.perf_counter() - began
                    if turn > 0:  # the first turn only warms the page cache
                        yield f"imports: {name}", seconds
                        yield f"whole step: {name}", whole
                    time.sleep(0.5)  # for the container's clean-up
        remove_tree(venv.path)

    def many_nodes(self) -> Samples:
        """A node is a mount of its own of the storage, with nothing in its page cache.

        All nodes have this machine's CPUs, so the storage's share shows against an unbounded one.
        They share the same trees too, which they only read.
        """
        job = [FATSQSH, "run", *self.request]
        program = ["--", "python3", "-c", "import pandas"]
        self._warm()
        for name, options in (("warm", [self.with_trees]), ("mounted", [])):
            for nodes in (1, NODES):
                for storage, bounds in (("slow", _SLOW), ("fast", [])):
                    command = [*self._on_storage(bounds, self.layers), *job, *options, *program]
                    began = time.perf_counter()
                    with ThreadPoolExecutor(nodes) as pool:
                        list(pool.map(self.stage.run, [command] * nodes))
                    yield f"{nodes} nodes, {name}, {storage} storage", time.perf_counter() - began
                    if nodes == NODES and bounds:
                        yield f"size read by {NODES} nodes, {name}", self._read().total() / 1e6

    def cold_node(self) -> Samples:
        job = [FATSQSH, "run", *self.request]
        program = ["--", "python3", *self.program]
        for _ in range(_TURNS):
            for storage in ("local", "2 ms"):
                for name, options in (("no node cache", []), ("cold node", [self.with_trees])):
                    slow = (
                        self._on_storage(["--delay=2"], self.layers) if storage != "local" else []
                    )
                    self._cool()
                    seconds = self.stage.time([*slow, *job, *options, *program])
                    yield f"first job, {storage}: {name}", seconds

    def new_commit(self) -> Samples:
        self._cool()
        began = time.perf_counter()
        self._warm()
        yield "warming a node", time.perf_counter() - began
        commit = self.next_layers[-1]
        for name, options in (("mounted", []), ("warm node", [self.with_trees])):
            job = [FATSQSH, "run", *self._request("second"), *options, "--", "python3"]
            self.stage.run([*self._on_storage([], self.next_layers), *job, *self.program])
            read = self._read()
            yield f"size read for a new commit, {name}", read.total() / 1e6
        yield "size read of the images below it", (read.total() - read[commit]) / 1e6
        yield "size of its layer", os.path.getsize(commit) / 1e6

    def _on_storage(self, bounds: list[str], images: list[str]) -> Command:
        """The words before a command that sees the images on the simulated storage."""
        self._traffic.write_text("")
        return [*SLOW_STORAGE, *bounds, f"--traffic={self._traffic}", *images, "--"]

    @property
    def _traffic(self) -> Path:
        return self.stage.cache / "traffic"

    def _read(self) -> Counter[str]:
        """The bytes of each image that the storage has served since `_on_storage`."""
        served: Counter[str] = Counter()
        for line in self._traffic.read_text().splitlines():
            _, size, image = line.split(" ", 2)
            served[image] += int(size)
        return served
