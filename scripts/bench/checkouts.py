"""A checkout of 20,000 files: its key, an edit under --live, and what a commit stores."""

import json
import os
import shutil
import time
from pathlib import Path
from random import Random

from scripts.bench.stage import FATSQSH, Command, Samples, Stage

FILES = 20_000
TURNS = 15


def checkouts(stage: Stage, rounds: int) -> Samples:
    checkout = stage.work / "checkout"
    _make_checkout(stage, checkout)
    commands: dict[str, Command] = {
        "git status": ["git", "-C", checkout, "status", "--porcelain"],
        "key, start-up": [FATSQSH, "key", "--tarball", f"{stage.url}/first.tar.gz"],
        "key, 20,000 files": [FATSQSH, "key", "--source", checkout],
    }
    for turn in range(TURNS + 1):
        for name, command in commands.items():
            seconds = stage.time(command)
            if turn > 0:  # the first turn only warms the page cache
                yield name, seconds
    (checkout / "recipe.toml").write_text('[install]\nfinish = ["true"]\n')
    for _ in range(rounds):
        yield from _commits(stage, checkout)
    (checkout / "recipe.toml").unlink()
    yield from _edits(stage, checkout)
    shutil.rmtree(checkout)


def _commits(stage: Stage, checkout: Path) -> Samples:
    cache = stage.cache / "checkout"
    request: Command = ["--source", checkout, "--recipe", checkout / "recipe.toml"]
    used = 0
    for name in ("checkout", "next checkout"):
        (checkout / "package1/module50.py").write_text(f"value = {name!r}\n")
        build: Command = [FATSQSH, "build", "--strict", "--layered", "--cache-dir", cache, *request]
        yield name, stage.time(build)
        earlier, used = used, int(stage.run(["du", "-sB1", cache]).split()[0])
        yield f"size of the {name}", (used - earlier) / 1e6
    shutil.rmtree(cache)


def _edits(stage: Stage, checkout: Path) -> Samples:
    cache = stage.cache / "live"
    (checkout / "requirements.txt").write_text("click\n")
    run: Command = [FATSQSH, "run", "--strict", "--layered", "--live", "--source", checkout]
    run = [*run, "--cache-dir", cache, "--", "true"]
    stage.run(run)
    for turn in range(TURNS):
        yield "live: hit", stage.time(run)
        (checkout / "package0/module0.py").write_text(f"value = {turn}\n")
        yield "live: edit", stage.time(run)
    shutil.rmtree(cache)


def branches(stage: Stage) -> Samples:
    """200 commits on 20 branches, each of which changes its own tenth of the files."""
    cache = stage.cache / "branches"
    tree = stage.work / "branches"
    tree.mkdir()
    (stage.work / "branches.toml").write_text('[install]\nfinish = ["true"]\n')
    build: Command = [FATSQSH, "build", "--strict", "--layered", "--format=json"]
    build = [*build, "--cache-dir", cache, "--source", tree, "--recipe=branches.toml"]
    for commit in range(200):
        branch = commit % 20
        for number in range(100):
            version = f"{commit} " if number % 10 == branch % 10 else ""
            (tree / str(number)).write_bytes(Random(f"{version}{number}").randbytes(10_000))
        depth = len(json.loads(stage.run(build))["layers"])
        if commit in (1, 199):
            yield f"layers of commit {commit + 1}", depth
    shutil.rmtree(cache)
    shutil.rmtree(tree)


def _make_checkout(stage: Stage, checkout: Path) -> None:
    """With one file changed and one new, as during a day's work."""
    # git reads a file that is as young as its index, which few in a real checkout are.
    earlier = time.time() - 3600
    for number in range(FILES):
        path = checkout / f"package{number // 50}" / f"module{number}.py"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f"value = {number}\n" * 500)
        os.utime(path, (earlier, earlier))
    git: Command = ["git", "-C", checkout, "-c", "user.name=Bench", "-c", "user.email=bench"]
    stage.run([*git, "init"])
    # This puts the objects in one pack, as a clone has them.
    stage.run([*git, "-c", "core.bigFileThreshold=1", "add", "--all"])
    stage.run([*git, "-c", "gc.auto=0", "commit", "--quiet", "--message=first"])
    (checkout / "package0/module0.py").write_text("value = None\n")
    (checkout / "new.py").write_text("")
