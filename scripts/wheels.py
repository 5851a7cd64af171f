"""Real packages for the Debian base, and tarballs of them."""

import shutil
import subprocess
import sys
from collections.abc import Iterable
from pathlib import Path

from scripts.debian import PYTHON


def download(directory: Path, requirements: Iterable[str], dependencies: bool = True) -> list[Path]:
    """Wheels for the base's Python, from the index that pip is set up to use."""
    options = ["--quiet", "--only-binary=:all:", "--python-version", PYTHON]
    if not dependencies:
        options.append("--no-deps")
    subprocess.run(
        [sys.executable, "-m", "pip", "download", *options, "-d", directory, *requirements],
        check=True,
    )
    return sorted(directory.glob("*.whl"))


def download_source(directory: Path, name: str) -> None:
    options = ["--quiet", "--no-deps", f"--no-binary={name}"]
    subprocess.run(
        [sys.executable, "-m", "pip", "download", *options, "-d", directory, name], check=True
    )


def pack_commit(project: Path, commit: str, tarball: Path) -> None:
    (project / "src/COMMIT").write_text(commit + "\n")
    gzip = "pigz -1" if shutil.which("pigz") else "gzip -1"
    subprocess.run(
        ["tar", "-I", gzip, "-cf", tarball, "-C", project.parent, project.name], check=True
    )
