"""Show what went into an image: inputs, digests, step times and packages.

Example:
  fatsqsh show 3f9c
  fatsqsh show 3f9c --log
"""

from argparse import Namespace
from typing import Any

from fatsqsh.cache.catalog import full_key, manifest_of
from fatsqsh.cache.layout import Cache, modified
from fatsqsh.cli import tables
from fatsqsh.cli.asking import cache_from
from fatsqsh.cli.console import say
from fatsqsh.cli.options import Option, Parser
from fatsqsh.guest.errors import Cause
from fatsqsh.ops.compare import flatten, show
from fatsqsh.support.errors import Failure
from fatsqsh.support.units import show_size

OPERANDS = "KEY"
OPTIONS = (
    *tables.OPTIONS,
    Option("log", "", "print the log of the last build, also of one that failed"),
)


def add_arguments(parser: Parser) -> None:
    parser.add_argument("key", metavar="KEY", help="a unique prefix is enough")


def run(arguments: Namespace) -> int:
    cache = cache_from(arguments)
    key = full_key(cache, arguments.key, logs_too=arguments.log)
    if arguments.log:
        return _print_log(cache, key, arguments.format)
    path, manifest = cache.image(key).path, manifest_of(cache, key)
    if not manifest:
        say(f"fatsqsh: {cache.manifest(key)} is gone or cannot be read; the image works without it")
    document = manifest | {"key": key, "image": str(path), "size": path.stat().st_size}
    if arguments.format == "json":
        tables.print_json(document)
        return 0
    tables.print_table(
        ("", ""),
        [(name, show(value)) for name, value in _facts(document).items() if value is not None],
    )
    steps = [(name, f"{seconds:.1f}") for name, seconds in manifest.get("steps", {}).items()]
    packages = [(name, show(version)) for name, version in manifest.get("packages", {}).items()]
    for headings, rows in ((("STEP", "SECONDS"), steps), (("PACKAGE", "VERSION"), packages)):
        if rows:
            print()
            tables.print_table(headings, rows, right=("SECONDS",))
    return 0


def _facts(manifest: dict[str, Any]) -> dict[str, Any]:
    validators, layer = manifest.get("validators", {}), manifest.get("layer")
    return {
        **{name: manifest[name] for name in ("key", "image")},
        "size": show_size(manifest["size"]),
        **flatten(manifest.get("inputs", {})),
        "base digest": validators.get("base"),
        "tarball sha256": manifest.get("tarball-sha256"),
        "tarball etag": flatten(validators).get("tarball etag"),
        **{
            name: manifest.get(name)
            for name in ("built", "host", "job", "runtime", "method", "method-reason")
        },
        "layer": layer and f"{layer.get('name')} ({'reused' if layer.get('reused') else 'built'})",
        **{name: manifest.get(name) for name in ("seconds", "fatsqsh")},
    }


def _print_log(cache: Cache, key: str, output_format: str) -> int:
    logs = [
        log
        for log in (cache.root / "logs").glob(f"{key}.*log")
        if not log.name.endswith(".sbatch.log")
    ]
    if not logs:
        raise Failure(
            Cause.MISSING,
            f"the log of {key} has been purged; `fatsqsh build --refresh` writes a new one",
        )
    log = max(logs, key=modified)
    text = log.read_text("utf-8", "replace")
    if output_format == "json":
        tables.print_json({"key": key, "path": str(log), "log": text})
    else:
        print(text, end="")
    return 0
