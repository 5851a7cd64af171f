"""The contenders for making one image."""

import json
import os
import shlex
import shutil
from collections.abc import Generator
from pathlib import Path

from fatsqsh.core.files import remove_tree
from scripts.bench.inputs import IMPORTED_FROM_THE_BASE
from scripts.bench.packages import packages_in, require_same_packages
from scripts.bench.stage import BIN, FATSQSH, HAS_ENROOT, Command, Sample, Samples, Stage

ENROOT_DEFAULTS = "-comp lzo -noD"
FASTEST = "-noI -noD -noF -noX -no-duplicates -no-exports -b 1M"

_INSTALL = """
mkdir -p /opt/src && tar -xzf /mnt/app.tar.gz -C /opt/src && cd /opt/src/App
{installer} --break-system-packages -r src/requirements.txt
{installer} --break-system-packages --force-reinstall --no-deps *.whl
rm *.whl
"""
_PIP = "python3 -m pip install --no-cache-dir --index-url {index}"
_UV = "/mnt/uv pip install --system --no-cache --compile-bytecode --index-url {index}"

_WITH_ENROOT = """
enroot create --name recipe {base}
enroot start --rw --root --mount "$PWD/mounted:/mnt" recipe sh -e /mnt/install.sh
ENROOT_SQUASH_OPTIONS='{options}' enroot export --output {image} recipe
"""
_WITHOUT_ENROOT = """
unsquashfs -user-xattrs -d data/recipe {base}
bwrap --unshare-user --uid 0 --gid 0 --bind data/recipe / --dev /dev --bind /proc /proc \\
    --tmpfs /tmp --bind mounted /mnt --setenv PATH /usr/bin --setenv HOME /root \\
    sh -e /mnt/install.sh
mksquashfs data/recipe {image} -all-root {options}
"""
_START_WITHOUT_ENROOT = """
mkdir -p mnt
squashfuse "$0" mnt
bwrap --bind mnt / --dev /dev --bind /proc /proc "$@"
umount mnt
"""

# Writes the peak memory of fatsqsh's own process, which `time` would mix up with its children's.
_MEASURED = """
import os, pathlib, resource
from fatsqsh.cli.main import main

def record_and_exit(status, real_exit=os._exit):
    pathlib.Path("peak").write_text(str(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss))
    real_exit(status)

os._exit = record_and_exit
main()
"""


def one_round(stage: Stage) -> Samples:
    """Each contender once. Ends the benchmark unless all their images have the same packages.

    Images are removed as early as they can be, so that at most two take space at a time.
    """
    packages: dict[str, set[str]] = {}

    def finish(name: str, image: Path) -> None:
        packages[name] = packages_in(stage, image)
        image.unlink()

    stage.settle()
    copy = stage.cache / "copy.sqsh"
    yield "floor", stage.time(["sh", "-c", 'cp "$0" "$1" && sync "$1"', stage.base, copy])
    copy.unlink()

    yield "tuned recipe", _recipe(stage, _UV, FASTEST)
    finish("tuned recipe", stage.cache / "recipe.sqsh")

    (stage.work / "with-uv.toml").write_text('[install]\ninstaller = "uv"\n')
    for name, commit, options in [
        ("first build, uv", "first", ["--recipe", "with-uv.toml"]),
        ("new commit, uv", "second", ["--recipe", "with-uv.toml"]),
        ("first build", "first", []),
    ]:
        image = yield from _build(stage, name, commit, options)
        finish(name, image)
        shutil.rmtree(stage.cache / "fat/held")
        if name == "new commit, uv":
            shutil.rmtree(stage.cache / "fat")

    yield "recipe", _recipe(stage, _PIP, ENROOT_DEFAULTS)
    grafted = yield from _build(stage, "new commit", "second", [])
    yield from _starts(stage, {"grafted": grafted, "repacked": stage.cache / "recipe.sqsh"})
    finish("recipe", stage.cache / "recipe.sqsh")
    finish("new commit", grafted)
    shutil.rmtree(stage.cache / "fat")
    require_same_packages(packages)
    yield "packages in every image", len(packages["recipe"])


def _build(
    stage: Stage, name: str, commit: str, options: list[str]
) -> Generator[Sample, None, Path]:
    """Yields the time and the memory of one build, and returns its image."""
    tarball = f"{stage.url}/{commit}.tar.gz"
    request = ["--cache-dir", str(stage.cache / "fat"), "--tarball", tarball, *options]
    stage.settle()
    yield from measured_build(stage, name, request)
    answer = json.loads(stage.run([FATSQSH, "lookup", "--format", "json", *request]))
    return Path(answer["image"])


def measured_build(stage: Stage, name: str, request: list[str]) -> Samples:
    build: Command = [BIN / "python", "-c", _MEASURED, "build", "--strict", "--method", "graft"]
    yield name, stage.time([*build, *request])
    yield "memory of fatsqsh", int((stage.work / "peak").read_text()) / 1024


def _recipe(stage: Stage, installer: str, squash_options: str) -> float:
    """Seconds up to the end of the export. The image is not synced, and clean-up is not counted."""
    mounted = stage.work / "mounted"
    root = stage.work / "data/recipe"
    mounted.mkdir(exist_ok=True)
    root.parent.mkdir(exist_ok=True)
    shutil.copy(BIN / "uv", mounted)
    (mounted / "install.sh").write_text(
        _INSTALL.format(installer=installer.format(index=f"{stage.url}/simple/"))
    )
    template = _WITH_ENROOT if HAS_ENROOT else _WITHOUT_ENROOT
    script = f"curl -fsS -o mounted/app.tar.gz {stage.url}/first.tar.gz\n"
    script += template.format(
        base=shlex.quote(str(stage.base)),
        image=shlex.quote(str(stage.cache / "recipe.sqsh")),
        options=squash_options,
    )
    stage.settle()
    seconds = stage.time(["sh", "-ec", script])
    remove_tree(root)
    return seconds


def _starts(stage: Stage, images: dict[str, Path]) -> Samples:
    """Mount each image and import the base's largest package, in turn."""
    python = ["python3", "-c", f"import {IMPORTED_FROM_THE_BASE[stage.size]}"]
    os.sync()
    for turn in range(6):
        for name, image in images.items():
            command: Command = ["enroot", "start", image, *python]
            if not HAS_ENROOT:
                command = ["unshare", "-Urm", "sh", "-ec", _START_WITHOUT_ENROOT, image, *python]
            seconds = stage.time(command)
            if turn > 0:  # the first turn only warms the page cache
                yield f"start, {name}", seconds
