"""What every measurement shares: the inputs, the environment, and a stopwatch."""

import os
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from shutil import which

Command = Sequence[str | Path]
Sample = tuple[str, float]  # the name of a case, and one measurement of it
Samples = Iterator[Sample]

BIN = Path(sys.executable).parent
FATSQSH = str(BIN / "fatsqsh")
HAS_ENROOT = bool(which("enroot"))


@dataclass
class Stage:
    size: str
    base: Path
    url: str  # of the server with the tarballs and the index
    cache: Path  # every contender writes its image here
    work: Path  # and unpacks or installs here
    prefix: Command = ()  # the words before each command, which make it another user's

    @property
    def env(self) -> dict[str, str]:
        enroot = {
            f"ENROOT_{kind}_PATH": str(self.work / kind.lower())
            for kind in ("DATA", "RUNTIME", "CACHE")
        }
        return enroot | {
            "PATH": f"{BIN}:{os.environ['PATH']}",
            "HOME": str(self.work),
            "PIP_INDEX_URL": f"{self.url}/simple/",
            "FATSQSH_BASE": str(self.base),
            "FATSQSH_CACHE_DIR": str(self.cache),
            "FATSQSH_WORK_DIR": str(self.work),
        }

    def run(self, command: Command) -> str:
        done = subprocess.run(
            [*self.prefix, *command], env=self.env, cwd=self.work, capture_output=True, text=True
        )
        if done.returncode:
            sys.exit(f"{command} failed:\n{done.stdout[-2000:]}{done.stderr[-2000:]}")
        return done.stdout

    def time(self, command: Command) -> float:
        start = time.perf_counter()
        self.run(command)
        return time.perf_counter() - start

    def settle(self, seconds: float | None = None) -> None:
        """Give each contender the same start: no pending writes, and the base in the page cache."""
        for _ in range(300):  # a build's files are removed after its answer
            if not any(self.work.glob("fatsqsh-*.*")):
                break
            time.sleep(0.1)
        os.sync()
        # A virtual disk may go on writing after it has answered, at about 400 MB a second.
        time.sleep(seconds or self.base.stat().st_size / 4e8)
        with open(self.base, "rb", buffering=0) as file:
            buffer = bytearray(1 << 20)
            while file.readinto(buffer):
                pass
