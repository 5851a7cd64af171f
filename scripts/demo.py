"""The main job, on real packages: build, hit, a second commit, run, prune."""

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
from scripts.wheels import download, pack_commit

REQUIREMENTS = ["numpy", "pytest", "requests"]
console = Console(highlight=False, markup=False, soft_wrap=True)


def show(title: str, command: str, env: dict[str, str]) -> None:
    console.print(f"\n# {title}", style="bold")
    console.print(f"$ {command}", style="yellow")
    start = time.perf_counter()
    subprocess.run(["sh", "-ec", command], env=env, check=True)
    console.print(f"({time.perf_counter() - start:.2f} s)", style="bold green")


def make_site(directory: Path) -> Path:
    """What the server offers: the requirements' wheels, and the tarballs of two commits."""
    site = directory / "site"
    project = directory / "App"
    console.print("Downloading the demo's packages…")
    download(project, ["jinja2"], dependencies=False)
    download(site, [*REQUIREMENTS, "jinja2"])
    (project / "src").mkdir()
    (project / "src/requirements.txt").write_text("\n".join(REQUIREMENTS))
    for commit in ("one", "two"):
        pack_commit(project, commit, site / f"{commit}.tar.gz")
    return site


def show_commands(env: dict[str, str]) -> None:
    one = "--tarball $URL/one.tar.gz"
    two = "--tarball $URL/two.tar.gz"
    show("The first job of a commit builds its image", f"fatsqsh build {one}", env)
    show("Every other job finds it", f"fatsqsh lookup {one}", env)
    show("A new commit installs only its own wheel", f"fatsqsh build {two}", env)
    code = "import jinja2, numpy; print(jinja2.__version__, numpy.__version__)"
    show("Code runs in the image", f"fatsqsh run {two} -- python3 -c \\\n    '{code}'", env)

    eight_days_ago = time.time() - 8 * 86400
    for path in Path(env["FATSQSH_CACHE_DIR"]).rglob("*"):
        os.utime(path, (eight_days_ago, eight_days_ago))
    title = "With the files dated back eight days, only the second commit is asked for"
    show(title, f"fatsqsh lookup {two} >/dev/null; fatsqsh prune", env)


def main() -> None:
    with tempfile.TemporaryDirectory(prefix="demo-") as name:
        directory = Path(name)
        base = shutil.copy(debian_base(), directory / "base.sqsh")
        with serve(make_site(directory)) as server:
            env = {
                "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
                "TERM": os.environ.get("TERM", "dumb"),
                "LANG": "C.UTF-8",
                "URL": server.url,
                "PIP_INDEX_URL": f"{server.url}/simple/",
                "FATSQSH_BASE": str(base),
                "FATSQSH_CACHE_DIR": str(directory / "cache"),
                "FATSQSH_STRICT": "1",
            }
            show_commands(env)


if __name__ == "__main__":
    main()
