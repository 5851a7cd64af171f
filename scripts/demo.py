"""What a team gains, on real packages: three commits of a checkout, a job's start, and prune.

`python -m scripts.demo --svg docs/demo.svg` also draws what it printed, for the README.
"""

import argparse
import html
import os
import shutil
import subprocess
import sys
import tempfile
import textwrap
import time
from pathlib import Path
from typing import Any

from rich.console import Console

from scripts.debian import debian_base
from scripts.server import serve
from scripts.wheels import download

REQUIREMENTS = ["numpy", "pytest", "requests"]
ADDED_REQUIREMENT = "six"
PROGRAM = "import numpy\nprint('NumPy', numpy.__version__)\n"
COLUMNS = 110  # of the picture
SVG_STYLES = {
    "bold": 'font-weight="bold"',
    "yellow": 'fill="#d29922"',
    "bold green": 'fill="#3fb950" font-weight="bold"',
    "none": 'fill="#adbac7"',
}
console = Console(highlight=False, markup=False, soft_wrap=True)


class Session:
    """Runs commands in the checkout, and keeps the lines that it shows, each with its style."""

    def __init__(self, checkout: Path, env: dict[str, str], capture: bool) -> None:
        self.checkout = checkout
        self.env = env
        self.capture = capture  # fatsqsh then prints as for a log, without progress bars
        self.lines: list[tuple[str, str]] = []

    def say(self, text: str, style: str = "none") -> None:
        console.print(text, style=style)
        self.lines += [(line, style) for line in text.split("\n")]

    def show(self, title: str, command: str) -> None:
        self.say(f"\n# {title}", "bold")
        self.say(f"$ {command}", "yellow")
        streams: dict[str, Any] = {}
        if self.capture:
            streams = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        start = time.perf_counter()
        done = subprocess.run(["sh", "-ec", command], cwd=self.checkout, env=self.env, **streams)
        if done.stdout:
            self.say(done.stdout.rstrip().replace(str(self.checkout.parent), "…"))
        done.check_returncode()
        self.say(f"({time.perf_counter() - start:.2f} s)", "bold green")


def draw(lines: list[tuple[str, str]]) -> str:
    """An SVG in the reader's own monospace font. Rich's export would load one from the web."""
    rows = [
        (part, style)
        for line, style in lines
        for part in textwrap.wrap(line, COLUMNS, subsequent_indent="    ") or [""]
    ]
    size = f'width="{COLUMNS * 8 + 32}" height="{len(rows) * 17 + 16}"'
    texts = [
        f'<text x="16" y="{number * 17 + 11}" xml:space="preserve" {SVG_STYLES[style]}>'
        f"{html.escape(text, quote=False)}</text>"
        for number, (text, style) in enumerate(rows)
        if text
    ]
    font = 'font-family="monospace" font-size="13" fill="#e6edf3"'
    top = f'<svg xmlns="http://www.w3.org/2000/svg" {size} {font}>'
    return "\n".join([top, f'<rect {size} rx="8" fill="#0d1117"/>', *texts, "</svg>\n"])


def make_checkout(checkout: Path) -> Path:
    checkout.mkdir()
    (checkout / "requirements.txt").write_text("\n".join(REQUIREMENTS) + "\n")
    (checkout / "fatsqsh.toml").write_text('base = "../base.sqsh"\n')
    (checkout / "train.py").write_text(PROGRAM)
    return checkout


def date_back(cache: Path, days: int) -> None:
    then = time.time() - days * 86400
    for path in cache.rglob("*"):
        os.utime(path, (then, then))


def show_commands(session: Session) -> None:
    request = "--layered"
    build = f"fatsqsh build {request} >/dev/null"
    session.show("The first job installs the requirements", build)

    command = f"echo 'print(\"trained\")' >>train.py\n  {build}"
    session.show("A new commit stores only its own files", command)

    command = f"echo {ADDED_REQUIREMENT} >>requirements.txt\n  {build}"
    session.show("One more requirement costs one package", command)

    title = "The three commits share the base and the first install"
    session.show(title, "fatsqsh list")

    command = "fatsqsh enter -- python3 train.py"
    session.show("A job mounts the layers, and unpacks nothing", command)

    date_back(Path(session.env["FATSQSH_CACHE_DIR"]), days=8)
    title = "With the files dated back eight days, only the last commit is asked for"
    session.show(title, f"fatsqsh lookup {request} >/dev/null; fatsqsh prune")


def main() -> None:
    parser = argparse.ArgumentParser(description="Show fatsqsh at work.")
    parser.add_argument("--svg", type=Path, help="also draw the output in this file")
    picture = parser.parse_args().svg
    with tempfile.TemporaryDirectory(prefix="demo-") as name:
        directory = Path(name)
        shutil.copy(debian_base(), directory / "base.sqsh")
        checkout = make_checkout(directory / "app")
        console.print("Downloading the demo's packages…")
        download(directory / "site", [*REQUIREMENTS, ADDED_REQUIREMENT])
        with serve(directory / "site") as server:
            env = {
                "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
                "TERM": os.environ.get("TERM", "dumb"),
                "LANG": "C.UTF-8",
                "PIP_INDEX_URL": f"{server.url}/simple/",
                "HOME": str(directory),
                "FATSQSH_CACHE_DIR": str(directory / "cache"),
                "FATSQSH_STRICT": "1",
            }
            session = Session(checkout, env, capture=bool(picture))
            show_commands(session)
    if picture:
        picture.write_text(draw(session.lines))


if __name__ == "__main__":
    main()
