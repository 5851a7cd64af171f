"""What --layered costs in time and space: for a commit, a changed requirement and a large wheel."""

import json
import os
import shutil
from collections.abc import Generator
from pathlib import Path

from fatsqsh.cache.layers import WHOLE_COMMIT
from fatsqsh.core.files import remove_tree
from scripts.bench.builds import measured_build
from scripts.bench.inputs import SOURCE_PACKAGE
from scripts.bench.stage import BIN, FATSQSH, Sample, Samples, Stage

_CHANGES = ("added", "changed", "removed")


def layered_round(stage: Stage) -> Samples:
    first = yield from _build(stage, "layered: first build", "first")
    dependencies = _of_steps(first)
    yield "size of the dependency layer", _megabytes(dependencies)
    yield "size of a whole commit", _megabytes(first[-2:])

    second = yield from _build(stage, "layered: new commit", "second")
    yield "size of the next commit", _megabytes([one for one in second if one not in first])

    for change in _CHANGES:
        layers = yield from _build(stage, f"layered: requirement {change}", change)
        added = [layer for layer in _of_steps(layers) if layer not in first]
        yield f"size for a requirement {change}", _megabytes(added)

    expired = ("--deps-max-age=1s", "--tarball-id=next-day")
    layers = yield from _build(stage, "layered: expired layer", "second", *expired)
    if _of_steps(layers) != dependencies:
        raise SystemExit("an expired layer was built again, though nothing had moved")

    if not _source_builds(stage, "source"):
        raise SystemExit(f"the log does not show {SOURCE_PACKAGE} being built")
    yield "builds of a source package beside a change", _source_builds(stage, "neighbour")

    shutil.rmtree(stage.cache / "layered")
    yield from _large_wheels(stage)


def _large_wheels(stage: Stage) -> Samples:
    yield "untar and unzip", _untar_and_unzip(stage)
    for installer in ("uv", "pip"):
        recipe = f'[install]\nwheel-deps = false\ninstaller = "{installer}"\n'
        (stage.work / "wheel.toml").write_text(recipe)
        option = "--recipe=wheel.toml"
        whole = yield from _build(stage, f"large wheel, {installer}", "large", option)
        later = yield from _build(stage, f"next large wheel, {installer}", "large-next", option)
        yield "size of the large wheel", _megabytes(whole[1:])
        yield "size of the next large wheel", _megabytes([one for one in later if one not in whole])
        shutil.rmtree(stage.cache / "layered")


def _of_steps(layers: list[Path]) -> list[Path]:
    return [layer for layer in layers[1:-1] if WHOLE_COMMIT not in layer.name]


def _build(
    stage: Stage, name: str, commit: str, *options: str
) -> Generator[Sample, None, list[Path]]:
    """Yields the time and the memory of one build, and returns its layers."""
    request = [*_request(stage, commit), *options]
    stage.settle(seconds=3)
    yield from measured_build(stage, name, request)
    answer = json.loads(stage.run([FATSQSH, "lookup", "--format", "json", *request]))
    return [Path(layer) for layer in answer["layers"]]


def _request(stage: Stage, commit: str) -> list[str]:
    cache = str(stage.cache / "layered")
    return ["--layered", "--cache-dir", cache, "--tarball", f"{stage.url}/{commit}.tar.gz"]


def _source_builds(stage: Stage, commit: str) -> int:
    """Build a commit, and count how often pip builds the source package for it."""
    build = [FATSQSH, "build", "--strict", "--format", "json", *_request(stage, commit)]
    key = json.loads(stage.run(build))["key"]
    log = stage.run([FATSQSH, "show", key, "--log", "--cache-dir", stage.cache / "layered"])
    return log.count(f"Created wheel for {SOURCE_PACKAGE}")


def _untar_and_unzip(stage: Stage) -> float:
    """The least that any tool has to do with the large wheel, once its tarball is on the node."""
    stage.run(["curl", "-fsS", "-O", f"{stage.url}/large.tar.gz"])
    script = 'tar -xzf large.tar.gz && "$0" -m zipfile -e App/*.whl App/unzipped'
    stage.settle(seconds=3)
    seconds = stage.time(["sh", "-c", script, BIN / "python"])
    remove_tree(stage.work / "App")
    (stage.work / "large.tar.gz").unlink()
    return seconds


def _megabytes(files: list[Path]) -> float:
    return sum(map(os.path.getsize, files)) / 1e6
