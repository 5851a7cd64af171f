"""How `prune` and `rm` speak of what they removed or spared."""

from collections import Counter
from collections.abc import Sequence

from fatsqsh.cache.layout import STACK_PREFIX, Kind
from fatsqsh.cli.tables import counted
from fatsqsh.ops.pruning import Outcome
from fatsqsh.support.records import JsonObject
from fatsqsh.support.units import show_size, show_time

_NOUNS = {Kind.LAYER: "layer", Kind.SNAPSHOT: "snapshot"}


def fields_of(outcome: Outcome) -> JsonObject:
    return {
        "kind": outcome.kind,
        "name": outcome.name,
        "size": outcome.size,
        "last_use": show_time(outcome.last_use),
        "reason": outcome.explanation,
        "replaced": outcome.replaced,
    }


def noun_of(outcome: Outcome) -> str:
    if outcome.replaced:
        return "replaced image"
    if outcome.name.startswith(STACK_PREFIX):
        return "layered image"
    return _NOUNS.get(outcome.kind, outcome.kind)


def short_name(outcome: Outcome) -> str:
    """The key in its name. The whole name is in the JSON."""
    if outcome.kind in (Kind.LOG, Kind.LEFTOVER):
        return outcome.name
    name = outcome.name.removeprefix("held/").removeprefix(STACK_PREFIX)
    return name.removeprefix(f"{outcome.kind}-")[:16]


def sum_up(outcomes: Sequence[Outcome]) -> str:
    """Such as "2 images, 40 logs (3.1 GiB)"."""
    counts = Counter(map(noun_of, outcomes))
    things = ", ".join(counted(number, noun) for noun, number in counts.items())
    return f"{things} ({show_size(sum(outcome.size for outcome in outcomes))})"
