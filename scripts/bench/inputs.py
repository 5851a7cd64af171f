"""Makes the benchmark's inputs from real packages. They are kept between runs."""

import shutil
import subprocess
import sys
import time
import zipfile
from pathlib import Path

from scripts.debian import debian_base
from scripts.wheels import download, download_source, pack_commit

IN_THE_BASE = {
    "small": ["numpy", "scipy", "sympy", "networkx", "opencv-python-headless"],
    "large": ["torch", "numpy"],
}
IMPORTED_FROM_THE_BASE = {"small": "scipy.stats", "large": "torch"}
GIGABYTES_NEEDED = {"small": 8, "large": 28}

WHEEL = "pybullet"  # about 100 MB of native code, Python and data
LARGE_WHEEL = "tensorflow-cpu"  # it unpacks to more than 1 GB
SOURCE_TREE = "sympy"  # about 1,500 files
REQUIREMENTS = """
aiohttp boto3 click coverage datasets fastapi httpx jinja2 jsonschema matplotlib mypy openai pandas
pillow protobuf psutil pydantic pytest pytest-asyncio pytest-cov pytest-timeout pytest-xdist pyyaml
pyzmq rich scikit-learn sentencepiece tokenizers tqdm transformers uvicorn
""".split()  # noqa: SIM905
ADDED = "einops"  # 66 kB
CHANGED = "tqdm<4.67"
REMOVED = "pytest-timeout"
SOURCE_PACKAGE = "docopt"  # the base has no compiler, so it is one that needs none
_COMMITS = {
    "first": REQUIREMENTS,
    "second": REQUIREMENTS,
    "added": [*REQUIREMENTS, ADDED],
    "changed": [*REQUIREMENTS, CHANGED],
    "removed": [name for name in REQUIREMENTS if name != REMOVED],
    "source": [SOURCE_PACKAGE, "click", "tqdm"],
    "neighbour": [SOURCE_PACKAGE, "click", CHANGED],
}


def make_base(directory: Path, size: str) -> Path:
    base = directory / f"base-{size}.sqsh"
    if base.exists():
        return base
    print(f"making {base}", file=sys.stderr)
    work = directory / "making"
    shutil.rmtree(work, ignore_errors=True)
    download(work / "wheels", IN_THE_BASE[size])
    subprocess.run(
        ["unsquashfs", "-quiet", "-no-progress", "-d", work / "root", debian_base()], check=True
    )
    container = ["bwrap", "--unshare-user", "--uid", "0", "--gid", "0", "--clearenv"]
    mounts = ["--bind", f"{work}/root", "/", "--dev", "/dev", "--bind", f"{work}/wheels", "/mnt"]
    pip = ["/usr/bin/python3", "-m", "pip", "install", "-q", "--no-cache-dir"]
    options = ["--break-system-packages", "--no-index", "--find-links", "/mnt"]
    subprocess.run([*container, *mounts, *pip, *options, *IN_THE_BASE[size]], check=True)
    shutil.rmtree(work / "wheels")
    as_enroot = ["-all-root", "-comp", "lzo", "-noD", "-quiet", "-no-progress"]
    subprocess.run(["mksquashfs", work / "root", work / "base.sqsh", *as_enroot], check=True)
    (work / "base.sqsh").rename(base)
    shutil.rmtree(work)
    return base


def make_site(directory: Path) -> Path:
    """What the server offers: the requirements' wheels, and a tarball for each commit."""
    site = directory / "site"
    work = directory / "making"
    if all((site / f"{commit}.tar.gz").exists() for commit in [*_COMMITS, "large", "large-next"]):
        return site
    print(f"making {site}", file=sys.stderr)
    shutil.rmtree(work, ignore_errors=True)
    download(site, REQUIREMENTS)
    download(site, [ADDED, CHANGED], dependencies=False)
    download_source(site, SOURCE_PACKAGE)
    download(work / "App", [WHEEL], dependencies=False)
    (wheel,) = download(work / "source", [SOURCE_TREE], dependencies=False)
    with zipfile.ZipFile(wheel) as source:
        source.extractall(work / "App/src")
    for commit, requirements in _COMMITS.items():
        (work / "App/src/requirements.txt").write_text("\n".join(requirements) + "\n")
        pack_commit(work / "App", commit, site / f"{commit}.tar.gz")
    (wheel,) = download(work / "large/App", [LARGE_WHEEL], dependencies=False)
    (work / "large/App/src").mkdir()
    pack_commit(work / "large/App", "large", site / "large.tar.gz")
    _change_python_files(wheel)
    pack_commit(work / "large/App", "large-next", site / "large-next.tar.gz")
    shutil.rmtree(work)
    return site


def _change_python_files(wheel: Path) -> None:
    """As the next commit's wheel: five Python files differ, and every file has a new time."""
    earlier = wheel.rename(wheel.with_suffix(".earlier"))
    with zipfile.ZipFile(earlier) as source, zipfile.ZipFile(wheel, "w") as target:
        modules = [name for name in source.namelist() if name.endswith(".py")]
        changed = modules[:: len(modules) // 5][:5]
        for member in source.infolist():
            data = source.read(member)
            if member.filename in changed:
                data += b"\n# changed\n"
            member.date_time = time.localtime()[:6]
            target.writestr(member, data)
    earlier.unlink()
