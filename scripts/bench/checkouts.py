"""`key` for a checkout of 20,000 files, beside `git status` and the start-up of any `key`."""

import os
import shutil
import time
from pathlib import Path

from scripts.bench.stage import FATSQSH, Command, Samples, Stage

FILES = 20_000
TURNS = 15


def checkouts(stage: Stage) -> Samples:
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
    shutil.rmtree(checkout)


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
