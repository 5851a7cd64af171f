"""A user's other choice: a venv on the node's disk. What builds cost beside one."""

import shutil
from pathlib import Path

from fatsqsh.core.files import remove_tree
from scripts.bench.inputs import ADDED, REQUIREMENTS
from scripts.bench.packages import packages_among, require_same_packages
from scripts.bench.stage import BIN, FATSQSH, Command, Samples, Stage
from scripts.debian import PYTHON
from tests.support.node_cache import wait_for_unpackers

_IN_THE_IMAGE = f"/usr/local/lib/python{PYTHON}/dist-packages"


class Venv:
    """It starts with the base's packages, so that it has the same to install as a build."""

    def __init__(self, stage: Stage) -> None:
        self._stage = stage
        self.path = stage.work / "venv"
        self.python = self.path / "bin/python"
        self._site = self.path / f"lib/python{PYTHON}/site-packages"
        remove_tree(self.path)
        stage.run([BIN / "uv", "venv", "--no-cache", f"--python={PYTHON}", self.path])
        stage.run(["unsquashfs", "-d", self.path / "base", stage.base, _IN_THE_IMAGE])
        stage.run(["sh", "-c", 'mv "$0"/* "$1"', f"{self.path}/base{_IN_THE_IMAGE}", self._site])

    def install(self, *requirements: str | Path) -> float:
        options = ["--no-cache", "--compile-bytecode", f"--index-url={self._stage.url}/simple/"]
        install: Command = [BIN / "uv", "pip", "install", f"--python={self.python}", *options]
        return self._stage.time([*install, *requirements])

    def require_same_packages(self, run: Command) -> None:
        """`run` starts a command in the image."""
        in_image = self._stage.run([*run, "--", "find", _IN_THE_IMAGE, "-maxdepth", "1"])
        in_venv = self._stage.run(["find", self._site, "-maxdepth", "1"])
        require_same_packages(
            {"the image": packages_among(in_image), "the venv": packages_among(in_venv)}
        )


def builds_beside_a_venv(stage: Stage, rounds: int) -> Samples:
    """The builder has the base in its node cache, and neither it nor uv has kept a download."""
    for turn in range(rounds):
        venv = Venv(stage)
        stage.settle(seconds=3)
        yield "venv: first install", venv.install(*REQUIREMENTS)
        yield "venv: one more", venv.install(ADDED)
        for installer in ("uv", "pip"):
            yield from _builds(stage, stage.work / f"project-{installer}-{turn}", installer, venv)
    remove_tree(stage.work / "venv")


def _builds(stage: Stage, project: Path, installer: str, venv: Venv) -> Samples:
    cache, node_cache = stage.cache / "venv", stage.work / "builder"
    request = ["--strict", f"--cache-dir={cache}", f"--node-cache={node_cache}"]
    project.mkdir()
    (project / "fatsqsh.toml").write_text(f'[install]\ninstaller = "{installer}"\n')
    (project / "requirements.txt").write_text("\n".join(REQUIREMENTS))
    stage.run([FATSQSH, "run", *request, f"--package={ADDED}", "--unpack", "--", "true"])
    shutil.rmtree(cache)  # that build was only to give the node the base
    request += [f"--source={project}", "--layered", "--live"]
    run = [FATSQSH, "run", *request]
    stage.settle(seconds=3)
    yield f"warm builder: first build, {installer}", stage.time([FATSQSH, "build", *request])
    stage.run([*run, "--unpack", "--", "true"])
    wait_for_unpackers(node_cache)
    stage.settle(seconds=3)
    for _ in range(3):
        yield "warm builder: hit of run", stage.time([*run, "--", "true"])
    (project / "requirements.txt").write_text("\n".join([*REQUIREMENTS, ADDED]))
    yield f"warm builder: one more, {installer}", stage.time([FATSQSH, "build", *request])
    venv.require_same_packages(run)
    shutil.rmtree(cache)
    shutil.rmtree(project)
    remove_tree(node_cache)
