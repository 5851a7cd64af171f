"""`fatsqsh unpin`"""

from typing import Unpack

from fatsqsh.cli.opening import open_cache
from fatsqsh.cli.parameters import Format, Keys, TableFormat
from fatsqsh.cli.tables import print_json
from fatsqsh.model.options import CacheOptions
from fatsqsh.ops.keeping import set_pins


def command(keys: Keys, output: TableFormat = Format.TABLE, **options: Unpack[CacheOptions]) -> int:
    """Let prune have a pinned image again.

    The image itself may be gone already.

    Example:
      fatsqsh unpin 3f9c
    """
    whole_keys = set_pins(open_cache(options), keys, pinned=False)
    if output is Format.JSON:
        print_json({"keys": whole_keys, "pinned": False})
    else:
        print(f"Unpinned {', '.join(whole_keys)}.")
    return 0
