"""How inputs become names. Any change here orphans every cache: tests/data/keys.json guards it."""

import hashlib
import json
from typing import Any

FORMAT = 1
LAYERED_FORMAT = 2  # of a layered entry's files. Its key is that of the fat image


def digest(document: Any) -> str:
    """The first 16 hex digits of the SHA-256 of canonical JSON."""
    canonical = json.dumps(document, sort_keys=True, separators=(",", ":"))
    return hashlib.sha256(canonical.encode()).hexdigest()[:16]
