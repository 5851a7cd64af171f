"""What a team gains, on real packages: three commits of a checkout, a job's start, and prune."""

import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from rich.console import Console

from scripts.debian import debian_base
from scripts.server import serve
from scripts.wheels import download

REQUIREMENTS = ["numpy", "pytest", "requests"]
ADDED_REQUIREMENT = "six"
PROGRAM = "import numpy\nprint('NumPy', numpy.__version__)\n"
console = Console(highlight=False, markup=False, soft_wrap=True)


def show(title: str, command: str, checkout: Path, env: dict[str, str]) -> None:
    console.print(f"\n# {title}", style="bold")
    console.print(f"$ {command}", style="yellow")
    start = time.perf_counter()
    subprocess.run(["sh", "-ec", command], cwd=checkout, env=env, check=True)
    console.print(f"({time.perf_counter() - start:.2f} s)", style="bold green")


def make_checkout(checkout: Path) -> Path:
    checkout.mkdir()
    (checkout / "requirements.txt").write_text("\n".join(REQUIREMENTS) + "\n")
    (checkout / "train.py").write_text(PROGRAM)
    return checkout


def date_back(cache: Path, days: int) -> None:
    then = time.time() - days * 86400
    for path in cache.rglob("*"):
        os.utime(path, (then, then))


def show_commands(checkout: Path, env: dict[str, str]) -> None:
    request = "--source . --layered"
    build = f"fatsqsh build {request} >/dev/null"
    show("The first job installs the requirements", build, checkout, env)

    command = f"echo 'print(\"trained\")' >>train.py\n  {build}"
    show("A new commit stores only its own files", command, checkout, env)

    command = f"echo {ADDED_REQUIREMENT} >>requirements.txt\n  {build}"
    show("One more requirement costs one package", command, checkout, env)

    title = "The three commits share the base and the first install"
    show(title, "fatsqsh list", checkout, env)

    command = f"fatsqsh enter {request} -- python3 train.py"
    show("A job mounts the layers, and unpacks nothing", command, checkout, env)

    date_back(Path(env["FATSQSH_CACHE_DIR"]), days=8)
    title = "With the files dated back eight days, only the last commit is asked for"
    show(title, f"fatsqsh lookup {request} >/dev/null; fatsqsh prune", checkout, env)


def main() -> None:
    with tempfile.TemporaryDirectory(prefix="demo-") as name:
        directory = Path(name)
        base = shutil.copy(debian_base(), directory / "base.sqsh")
        checkout = make_checkout(directory / "app")
        console.print("Downloading the demo's packages…")
        download(directory / "site", [*REQUIREMENTS, ADDED_REQUIREMENT])
        with serve(directory / "site") as server:
            env = {
                "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
                "TERM": os.environ.get("TERM", "dumb"),
                "LANG": "C.UTF-8",
                "PIP_INDEX_URL": f"{server.url}/simple/",
                "FATSQSH_BASE": str(base),
                "FATSQSH_CACHE_DIR": str(directory / "cache"),
                "FATSQSH_STRICT": "1",
            }
            show_commands(checkout, env)


if __name__ == "__main__":
    main()
