"""Show what went into an image: inputs, digests, step times and packages.

Example:
  fatsqsh show 3f9c
  fatsqsh show 3f9c --log
"""

from argparse import Namespace

from fatsqsh.cli import tables
from fatsqsh.cli.asking import cache_from
from fatsqsh.cli.console import say
from fatsqsh.cli.options import Option, Parser
from fatsqsh.model.manifest import TarballValidators
from fatsqsh.ops.compare import flatten, show
from fatsqsh.ops.describing import Description, Log, describe, read_log
from fatsqsh.support.records import JsonObject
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
    if arguments.log:
        return _print_log(read_log(cache, arguments.key), arguments.format)
    description = describe(cache, arguments.key)
    manifest = description.manifest
    if not description.stored:
        path = cache.manifest(description.key)
        say(f"fatsqsh: {path} is gone or cannot be read; the image works without it")
    if arguments.format == "json":
        tables.print_json(description.as_json())
        return 0
    tables.print_table(
        ("", ""),
        [(name, show(value)) for name, value in _facts(description).items() if value is not None],
    )
    steps = [(name, f"{seconds:.1f}") for name, seconds in (manifest.steps or {}).items()]
    packages = [(name, show(version)) for name, version in (manifest.packages or {}).items()]
    for headings, rows in ((("STEP", "SECONDS"), steps), (("PACKAGE", "VERSION"), packages)):
        if rows:
            print()
            tables.print_table(headings, rows, right=("SECONDS",))
    return 0


def _facts(description: Description) -> JsonObject:
    manifest = description.manifest
    tarball = manifest.validators.tarball or TarballValidators()
    layer = manifest.layer
    return {
        "key": description.key,
        "image": str(description.image),
        "size": show_size(description.size),
        **flatten(manifest.inputs or {}),
        "base digest": manifest.validators.base,
        "tarball sha256": manifest.tarball_sha256,
        "tarball etag": tarball.etag,
        "built": manifest.built,
        "host": manifest.host,
        "job": manifest.job,
        "runtime": manifest.runtime,
        "method": manifest.method,
        "method-reason": manifest.method_reason,
        "layer": layer and f"{layer.name} ({'reused' if layer.reused else 'built'})",
        "seconds": manifest.seconds,
        "fatsqsh": manifest.fatsqsh,
    }


def _print_log(log: Log, output_format: str) -> int:
    if output_format == "json":
        tables.print_json({"key": log.key, "path": str(log.path), "log": log.text})
    else:
        print(log.text, end="")
    return 0
