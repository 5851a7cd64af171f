"""`fatsqsh diff`"""

from collections.abc import Sequence
from typing import Unpack

from fatsqsh.cli.opening import open_cache
from fatsqsh.cli.parameters import Format, Key, TableFormat
from fatsqsh.cli.tables import Row, print_json, print_table
from fatsqsh.model.options import CacheOptions
from fatsqsh.ops.compare import Difference
from fatsqsh.ops.describing import compare_images


def command(
    old: Key, new: Key, output: TableFormat = Format.TABLE, **options: Unpack[CacheOptions]
) -> int:
    """Compare the inputs and packages of two images.

    The first key is the old image, and the second the new one.

    Example:
      fatsqsh diff 3f9c 81d0
    """
    comparison = compare_images(open_cache(options), old, new)
    if output is Format.JSON:
        print_json(
            {
                "old": comparison.old,
                "new": comparison.new,
                "inputs": [difference._asdict() for difference in comparison.inputs],
                "packages": [difference._asdict() for difference in comparison.packages],
            }
        )
        return 0
    keys = (comparison.old, comparison.new)
    _print_differences("input", keys, comparison.inputs)
    print()
    _print_differences("package", keys, comparison.packages)
    return 0


def _print_differences(noun: str, keys: Row, differences: Sequence[Difference]) -> None:
    if differences:
        print_table((noun.upper(), *keys), [difference.shown() for difference in differences])
    else:
        print(f"The {noun}s are the same.")
