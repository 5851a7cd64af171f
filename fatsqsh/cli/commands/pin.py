"""`fatsqsh pin`"""

from typing import Unpack

from fatsqsh.cli.opening import open_cache
from fatsqsh.cli.parameters import Format, Keys, TableFormat
from fatsqsh.cli.tables import print_json
from fatsqsh.model.options import CacheOptions
from fatsqsh.ops.keeping import set_pins


def command(keys: Keys, output: TableFormat = Format.TABLE, **options: Unpack[CacheOptions]) -> int:
    """Keep an image whatever its age and the cache's budget.

    The pin holds until `fatsqsh unpin`.

    Example:
      fatsqsh pin 3f9c
    """
    whole_keys = set_pins(open_cache(options), keys, pinned=True)
    if output is Format.JSON:
        print_json({"keys": whole_keys, "pinned": True})
    else:
        print(f"Pinned {', '.join(whole_keys)}.")
    return 0
