"""What a word of `rm`, `pin` or `show` names: a key, by a prefix or a pin, or else an import."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager, suppress

from fatsqsh.cache.bases import imports_named
from fatsqsh.cache.catalog import full_key, is_like_a_key
from fatsqsh.cache.directory import Cache
from fatsqsh.cache.parts import Part, in_each_part, parts_of
from fatsqsh.cache.pins import all_pins, find_pin, is_pin_name
from fatsqsh.core.causes import Cause
from fatsqsh.core.errors import Failure, UsageError
from fatsqsh.core.references import RegistryImage, parse_base


def import_named(cache: Cache, word: str) -> RegistryImage | None:
    """None if `word` is to be taken for a key or a pin's name."""
    if is_like_a_key(word) or find_pin(cache, word):
        return None
    try:
        image = parse_base(word)
    except UsageError:
        return None
    if not isinstance(image, RegistryImage):
        return None
    if imports_named(cache, image) or any(pin.image == str(image) for pin in all_pins(cache)):
        return image
    if is_pin_name(word):
        return None
    raise Failure(Cause.MISSING, f"{cache.directory} has no import of {image}; see `fatsqsh list`")


def parts_with(cache: Cache, word: str) -> list[Part]:
    """The parts that know the word. If none does, the caller's own, which will say so."""
    if parts_of(cache) == [Part(cache)]:
        return [Part(cache)]

    def knows(part: Cache) -> bool:
        with suppress(Failure, UsageError):
            return bool(import_named(part, word) or full_key(part, word, logs_too=True))
        return False

    knowing = [part for part, is_known in in_each_part(cache, knows).items() if is_known]
    return knowing or [Part(cache)]


@contextmanager
def acting_on(cache: Cache, word: str) -> Iterator[Cache]:
    """The first part that knows the word. For all but root, that is the cache itself."""
    with parts_with(cache, word)[0].acting() as part:
        yield part
