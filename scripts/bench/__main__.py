"""Runs the contenders in turn, and prints medians, spreads and ratios."""

import argparse
import json
import os
import shutil
import sys
import tempfile
from collections import defaultdict
from itertools import chain
from pathlib import Path
from typing import Any

from fatsqsh.runtime.workdir import file_system, remove_tree
from scripts.bench import inputs, results
from scripts.bench.builds import one_round
from scripts.bench.calls import calls
from scripts.bench.scaling import scaling
from scripts.bench.stage import HAS_ENROOT, Stage
from scripts.debian import BUILD
from scripts.server import serve


def main() -> None:
    parser = argparse.ArgumentParser(prog="make bench ARGS=", description=__doc__)
    parser.add_argument("--size", choices=("small", "large"), default="small")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument(
        "--dir",
        type=Path,
        default=BUILD / "bench",
        help="for the inputs, the images and the results",
    )
    parser.add_argument("--only", choices=("builds", "calls", "scaling"), action="append")
    arguments = parser.parse_args()
    directory, size, parts = (
        arguments.dir.resolve(),
        arguments.size,
        arguments.only or ["builds", "calls", "scaling"],
    )
    directory.mkdir(parents=True, exist_ok=True)
    if shutil.disk_usage(directory).free < inputs.GIGABYTES_NEEDED[size] * 10**9:
        sys.exit(
            f"the {size} size needs {inputs.GIGABYTES_NEEDED[size]} GB free in {directory}; choose another --dir"
        )
    site, base = inputs.make_site(directory), inputs.make_base(directory, size)
    cache, work = Path(tempfile.mkdtemp(dir=directory)), Path(tempfile.mkdtemp(dir="/var/tmp"))
    output = directory / f"results-{size}.json"
    samples: dict[str, list[float]] = defaultdict(list)
    packages: dict[str, set[str]] = {}
    setting = _setting(base, site, cache)
    try:
        with serve(site) as server:
            stage = Stage(size, base, server.url, cache, work)
            runs = {
                "builds": chain.from_iterable(
                    one_round(stage, packages) for _ in range(arguments.rounds)
                ),
                "calls": calls(stage),
                "scaling": scaling(stage, arguments.rounds),
            }
            for name, value in chain.from_iterable(runs[part] for part in parts):
                samples[name].append(value)
                print(f"{name}: {value:.3f}", file=sys.stderr)
                output.write_text(json.dumps({"setting": setting, "samples": samples}))
    finally:
        remove_tree(cache)
        remove_tree(work)
    for name, found in packages.items():
        if not found or found != packages["recipe"]:
            sys.exit(
                f"{name} and the recipe differ in these packages: {sorted(found ^ packages['recipe'])}"
            )
    setting["packages in every image"] = len(packages.get("recipe", ()))
    summary = {"setting": setting, **results.summarise(samples), "samples": samples}
    output.write_text(json.dumps(summary, indent=1) + "\n")
    if packages:
        title = f"Time to a ready image, {base.stat().st_size / 1e9:.1f} GB base (median of {arguments.rounds})"
        output.with_suffix(".svg").write_text(results.chart(summary, title))
    print(json.dumps(setting, indent=1))
    results.print_tables(summary)
    print(f"The same as JSON: {output}")


def _setting(base: Path, site: Path, cache: Path) -> dict[str, Any]:
    return {
        "recipes run with": "Enroot"
        if HAS_ENROOT
        else "unsquashfs, bubblewrap and mksquashfs (no Enroot here)",
        "user": "root" if os.geteuid() == 0 else "unprivileged",
        "cores": len(os.sched_getaffinity(0)),
        "file system": file_system(cache)[0],
        "base bytes": base.stat().st_size,
        "tarball bytes": (site / "first.tar.gz").stat().st_size,
        "requirements resolve to": len(list(site.glob("*.whl"))),
    }


main()
