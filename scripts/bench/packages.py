"""Checks that the contenders have installed the same packages, so that their times compare."""

import re
import sys
from collections.abc import Mapping
from pathlib import Path

from packaging.utils import canonicalize_name

from scripts.bench.stage import Stage


def packages_in(stage: Stage, image: Path) -> set[str]:
    return packages_among(stage.run(["unsquashfs", "-l", image]))


def packages_among(listing: str) -> set[str]:
    """`listing` has a path on each line."""
    found = re.findall(
        r"(?:site|dist)-packages/([^/\n-]+)-([^/\n]+)\.dist-info$", listing, re.MULTILINE
    )
    return {f"{canonicalize_name(name)}=={version}" for name, version in found}


def require_same_packages(packages: Mapping[str, set[str]]) -> None:
    """`packages` has each contender's, by its name. Ends the benchmark if they differ."""
    (first, expected), *others = packages.items()
    if not expected:
        sys.exit(f"found no package in {first}")
    for name, found in others:
        if found != expected:
            sys.exit(f"{name} and {first} differ in these packages: {sorted(found ^ expected)}")
