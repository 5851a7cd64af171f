"""What a builder job is told of a request, because only its caller could read it."""

from __future__ import annotations

import json
from itertools import count, takewhile
from typing import NamedTuple

from fatsqsh.model.recipe import Additions
from fatsqsh.support import context
from fatsqsh.support.records import from_json, parse_json, to_json

# Its parts are the variables of this name that end in _1, _2 and so on.
VARIABLE = "FATSQSH_BUILDER_REQUEST"


class HandedOver(NamedTuple):
    content: str = ""  # of the checkout, if its snapshot is in the cache
    additions: Additions = Additions()

    def dumps(self) -> str:
        return json.dumps(to_json(self))


def handed_over() -> HandedOver | None:
    """None outside a builder job."""
    parts = (context.environ().get(f"{VARIABLE}_{number}", "") for number in count(1))
    text = "".join(takewhile(bool, parts))
    if not text:
        return None
    return from_json(HandedOver, parse_json(text))
