"""An edit of one source file under a Dockerfile, beside the same recipe in TOML and buildah."""

import json
import os
import shutil
import sys
import time
from pathlib import Path

from fatsqsh.core.files import remove_tree
from scripts.bench.builds import ENROOT_DEFAULTS, FASTEST
from scripts.bench.packages import packages_in, require_same_packages
from scripts.bench.stage import FATSQSH, Command, Samples, Stage
from scripts.buildah import PROGRAM, Buildah

_BASE = "localhost/base"
_DOCKERFILE = f"""FROM {_BASE}
ARG PIP_INDEX_URL
WORKDIR /opt/src
COPY requirements.txt .
RUN python3 -m pip install --no-cache-dir --break-system-packages -r requirements.txt
COPY . .
"""
_RECIPE = '[install]\nrequirements = ["requirements.txt"]\n'
_EDITED = "sympy/abc.py"


def dockerfile(stage: Stage, site: Path, rounds: int) -> Samples:
    context = _make_context(stage, site)
    cache = stage.cache / "dockerfile"
    build: Command = [FATSQSH, "build", "--strict", "--format=json", "--cache-dir", cache]
    docker: Command = [*build, "--dockerfile", context / "Dockerfile"]
    toml: Command = [*build, "--source", context, "--recipe", context / "recipe.toml"]
    commands: dict[str, Command] = {
        "Dockerfile": [*docker, "--layered"],
        "TOML": [*toml, "--layered"],
        "Dockerfile, fat": docker,
        "TOML, fat": toml,
    }
    buildah = _buildah_with_the_base(stage)
    for turn in range(rounds + 1):  # the first turn only installs the requirements
        samples = []
        images = []
        for name, command in commands.items():
            _edit(context)
            stage.settle(seconds=2)
            start = time.perf_counter()
            answer = json.loads(stage.run(command))
            samples.append((f"edit: {name}", time.perf_counter() - start))
            if "layers" not in answer:
                images.append(Path(answer["image"]))
        if buildah:
            _edit(context)
            images.append(cache / "buildah.sqsh")
            samples += _with_buildah(stage, buildah, context, images[-1])
        _check_and_remove(stage, images)
        yield from samples if turn else ()
    for directory in (context, cache, stage.work / "buildah"):
        remove_tree(directory)


def _make_context(stage: Stage, site: Path) -> Path:
    context = stage.work / "context"
    context.mkdir()
    stage.run(["tar", "-xf", site / "first.tar.gz", "-C", context, "--strip=2", "App/src"])
    (context / "Dockerfile").write_text(_DOCKERFILE)
    (context / "recipe.toml").write_text(_RECIPE)
    return context


def _edit(context: Path) -> None:
    with (context / _EDITED).open("a") as file:
        file.write("# One more line.\n")


def _buildah_with_the_base(stage: Stage) -> Buildah | None:
    if os.geteuid() or not PROGRAM:
        print("leaving out buildah, which needs root and must be installed", file=sys.stderr)
        return None
    (stage.work / "buildah").mkdir()
    buildah = Buildah(stage.work / "buildah", driver="overlay")
    buildah.add_image(_BASE, stage.base)
    return buildah


def _with_buildah(stage: Stage, buildah: Buildah, context: Path, image: Path) -> Samples:
    """Each export's time includes the build's. Unlike fatsqsh's image, it is not synced."""
    stage.settle(seconds=2)
    start = time.perf_counter()
    buildah.build(context, "app", "--layers", f"--build-arg=PIP_INDEX_URL={stage.url}/simple/")
    yield "edit: buildah", time.perf_counter() - start
    with buildah.mounted("app") as root:
        built = time.perf_counter() - start
        for export, options in (("export", ENROOT_DEFAULTS), ("tuned export", FASTEST)):
            image.unlink(missing_ok=True)
            seconds = stage.time(["mksquashfs", root, image, "-all-root", *options.split()])
            yield f"edit: buildah and {export}", built + seconds


def _check_and_remove(stage: Stage, images: list[Path]) -> None:
    require_same_packages({image.name: packages_in(stage, image) for image in images})
    for image in images:
        image.unlink()
    shutil.rmtree(stage.cache / "dockerfile/held")
