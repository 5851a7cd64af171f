"""Show the inputs and packages in which two images differ.

Example:
  fatsqsh diff 3f9c 81d0
"""

from argparse import Namespace
from typing import Any

from fatsqsh.cache.catalog import full_key, manifest_of
from fatsqsh.cache.layout import Cache
from fatsqsh.cli import tables
from fatsqsh.cli.asking import cache_from
from fatsqsh.cli.options import Parser
from fatsqsh.guest.errors import Cause
from fatsqsh.ops.compare import differences, input_differences
from fatsqsh.support.errors import Failure

OPERANDS = "KEY KEY"
OPTIONS = tables.OPTIONS


def add_arguments(parser: Parser) -> None:
    parser.add_argument("keys", metavar="KEY", nargs=2, help="a unique prefix is enough")


def run(arguments: Namespace) -> int:
    cache = cache_from(arguments)
    keys = [full_key(cache, text) for text in arguments.keys]
    old, new = (_manifest(cache, key) for key in keys)
    parts = {
        "input": input_differences(old["inputs"], new["inputs"])
        + differences(_digests(old), _digests(new)),
        "package": differences(old["packages"], new["packages"]),
    }
    if arguments.format == "json":
        lists = {
            f"{name}s": [difference._asdict() for difference in part]
            for name, part in parts.items()
        }
        tables.print_json({"old": keys[0], "new": keys[1]} | lists)
        return 0
    for name, part in parts.items():
        tables.print_table((name.upper(), *keys), [difference.shown() for difference in part])
        print("" if part else f"The {name}s are the same.\n", end="\n" if name == "input" else "")
    return 0


def _manifest(cache: Cache, key: str) -> dict[str, Any]:
    manifest = manifest_of(cache, key)
    if not {"inputs", "packages"} <= manifest.keys():
        raise Failure(
            Cause.MISSING,
            f"{cache.manifest(key)} is gone or damaged; `fatsqsh build --refresh` writes it again",
        )
    return manifest


def _digests(manifest: dict[str, Any]) -> dict[str, Any]:
    return {
        "base digest": manifest.get("validators", {}).get("base"),
        "tarball sha256": manifest.get("tarball-sha256"),
    }
