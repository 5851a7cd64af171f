"""Runs the contenders in turn, and prints medians, spreads and ratios."""

import argparse
import compileall
import json
import os
import shutil
import sys
import tempfile
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path

import fatsqsh
from fatsqsh.core.files import file_system, remove_tree
from scripts.bench import inputs, results
from scripts.bench.beside_a_venv import builds_beside_a_venv
from scripts.bench.builds import one_round
from scripts.bench.calls import calls
from scripts.bench.checkouts import branches, checkouts
from scripts.bench.dockerfile import dockerfile
from scripts.bench.first_work import kernels, storage
from scripts.bench.launchers import launchers
from scripts.bench.layered import layered_round
from scripts.bench.node_cache import node_cache
from scripts.bench.scaling import scaling
from scripts.bench.slurm import on_a_cluster
from scripts.bench.stage import HAS_ENROOT, Samples, Stage
from scripts.debian import BUILD
from scripts.server import serve
from tests.support.cluster import missing

PARTS = """builds layers venv node launchers kernels storage calls checkouts branches dockerfile
    scaling""".split()  # noqa: SIM905
Setting = dict[str, str | int]  # labelled facts about the machine and the inputs, for the reader


def main() -> None:
    arguments = _parse_arguments()
    directory = arguments.dir.resolve()
    directory.mkdir(parents=True, exist_ok=True)
    _check_space(directory, arguments.size)
    # As `pip install` would. The user whom the benchmark becomes cannot write here.
    compileall.compile_dir(Path(fatsqsh.__file__).parent, quiet=1)
    site = inputs.make_site(directory)
    base = inputs.make_base(directory, arguments.size)
    cache = Path(tempfile.mkdtemp(dir=directory))
    work = Path(tempfile.mkdtemp(dir="/var/tmp"))
    output = directory / f"results-{arguments.size}.json"
    samples: dict[str, list[float]] = defaultdict(list)
    setting = _setting(base, site, cache)
    try:
        with serve(site) as server:
            stage = Stage(arguments.size, base, server.url, cache, work)
            parts = arguments.only or PARTS
            for name, value in _measure(stage, site, parts, arguments.rounds):
                samples[name].append(value)
                print(f"{name}: {value:.3f}", file=sys.stderr)
                # A run is long, so one that is interrupted keeps what it has measured.
                output.write_text(json.dumps({"setting": setting, "samples": samples}))
    finally:
        remove_tree(cache)
        remove_tree(work)

    summary = results.summarise(samples)
    document = {"setting": setting, **asdict(summary), "samples": samples}
    output.write_text(json.dumps(document, indent=1) + "\n")
    print(json.dumps(setting, indent=1))
    results.print_tables(summary)
    print(f"The same as JSON: {output}")


def _parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="make bench ARGS=", description=__doc__)
    parser.add_argument("--size", choices=("small", "large"), default="small")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument(
        "--dir",
        type=Path,
        default=BUILD / "bench",
        help="for the inputs, the images and the results",
    )
    parser.add_argument("--only", choices=PARTS, action="append")
    return parser.parse_args()


def _check_space(directory: Path, size: str) -> None:
    needed = inputs.GIGABYTES_NEEDED[size]
    if shutil.disk_usage(directory).free < needed * 10**9:
        sys.exit(f"the {size} size needs {needed} GB free in {directory}; choose another --dir")


def _measure(stage: Stage, site: Path, parts: Sequence[str], rounds: int) -> Samples:
    if why := missing():
        print(f"leaving out the node cache, the launchers and the kernels: {why}", file=sys.stderr)
        yield from _as_a_user(stage, parts, rounds)
    else:
        with on_a_cluster(stage, site) as (as_user, cluster):
            yield from _as_a_user(as_user, parts, rounds)
            if "node" in parts:
                yield from node_cache(as_user, cluster, rounds)
            if "launchers" in parts:
                yield from launchers(as_user, cluster, rounds)
            if "kernels" in parts:
                yield from kernels(as_user, cluster, rounds)
    if "storage" in parts:
        yield from storage(stage, rounds)
    if "branches" in parts:
        yield from branches(stage)
    if "checkouts" in parts:
        yield from checkouts(stage, rounds)
    if "dockerfile" in parts:
        yield from dockerfile(stage, site, rounds)
    if "scaling" in parts:
        yield from scaling(stage, rounds)


def _as_a_user(stage: Stage, parts: Sequence[str], rounds: int) -> Samples:
    for _ in range(rounds):
        if "builds" in parts:
            yield from one_round(stage)
        if "layers" in parts:
            yield from layered_round(stage)
    if "venv" in parts:
        yield from builds_beside_a_venv(stage, rounds)
    if "calls" in parts:
        yield from calls(stage)


def _setting(base: Path, site: Path, cache: Path) -> Setting:
    tools = "unsquashfs, bubblewrap and mksquashfs (no Enroot here)"
    if HAS_ENROOT:
        tools = "Enroot"
    return {
        "recipes run with": tools,
        "user": "root" if os.geteuid() == 0 and missing() else "unprivileged",
        "cores": len(os.sched_getaffinity(0)),
        "file system": file_system(cache)[0],
        "base bytes": base.stat().st_size,
        "tarball bytes": (site / "first.tar.gz").stat().st_size,
        "wheels on the index": len(list(site.glob("*.whl"))),
    }


main()
