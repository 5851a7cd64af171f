"""`fatsqsh show`"""

from typing import Annotated, Unpack

from fatsqsh.cli.console import say
from fatsqsh.cli.opening import open_cache
from fatsqsh.cli.parameters import Format, Key, TableFormat, switch
from fatsqsh.cli.tables import print_json, print_table
from fatsqsh.model.manifest import LayerUse, TarballValidators
from fatsqsh.model.options import CacheOptions
from fatsqsh.ops.compare import flatten, show
from fatsqsh.ops.describing import Description, Log, describe, read_log
from fatsqsh.support.records import JsonObject
from fatsqsh.support.units import show_size


def command(
    key: Key,
    log: Annotated[bool, switch("log", "Print the last build's log, even if it failed.")] = False,
    output: TableFormat = Format.TABLE,
    **options: Unpack[CacheOptions],
) -> int:
    """Show what went into an image.

    That is its inputs, digests, step times and packages.

    Example:
      fatsqsh show 3f9c
      fatsqsh show 3f9c --log
    """
    cache = open_cache(options)
    if log:
        _print_log(read_log(cache, key), output)
        return 0
    description = describe(cache, key)
    if not description.stored:
        path = description.image.with_suffix(".json")
        say(f"fatsqsh: {path} is gone or cannot be read; the image works without it")
    if output is Format.JSON:
        print_json(description.as_json())
    else:
        _print_tables(description)
    return 0


def _print_log(log: Log, output: Format) -> None:
    if output is Format.JSON:
        print_json({"key": log.key, "path": str(log.path), "log": log.text})
    else:
        print(log.text, end="")


def _print_tables(description: Description) -> None:
    facts = _facts(description).items()
    print_table(("", ""), [(name, show(value)) for name, value in facts if value is not None])
    manifest = description.manifest
    if manifest.steps:
        print()
        steps = [(name, f"{seconds:.1f}") for name, seconds in manifest.steps.items()]
        print_table(("STEP", "SECONDS"), steps, right=("SECONDS",))
    if manifest.layers:
        print()
        layers = [(layer.step, layer.name, _origin(layer)) for layer in manifest.layers]
        print_table(("LAYER OF", "NAME", "WAS"), layers)
    if manifest.replaced:
        print()
        print_table(("REPLACED", "IN THE BASE", "IN THE IMAGE"), manifest.replaced)
    if manifest.packages:
        print()
        packages = [(name, show(version)) for name, version in manifest.packages.items()]
        print_table(("PACKAGE", "VERSION"), packages)


def _origin(layer: LayerUse) -> str:
    if layer.reused:
        return "reused"
    return "built"


def _facts(description: Description) -> JsonObject:
    manifest = description.manifest
    tarball = manifest.validators.tarball or TarballValidators()
    layer = None
    if manifest.layer:
        layer = f"{manifest.layer.name} ({_origin(manifest.layer)})"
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
        "layer": layer,
        "seconds": manifest.seconds,
        "fatsqsh": manifest.fatsqsh,
    }
