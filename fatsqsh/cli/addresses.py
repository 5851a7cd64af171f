"""Shortens URLs and paths for a table, to the parts that tell them apart."""

import re
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

_LONG_HASH = r"([0-9a-f]{8})[0-9a-f]{12,}"
_LONGEST_COMMON_NAME = 8  # a longer one that every row has is not worth its room


class _Parts(NamedTuple):
    directories: list[str]
    name: str  # of a directory, with its slash
    query: list[str]


def short_addresses(addresses: Sequence[str]) -> list[str]:
    """The last part of each, with whatever differs among those that have the same last part."""
    namesakes: defaultdict[str, dict[str, _Parts]] = defaultdict(dict)
    for address in addresses:
        parts = _split(address)
        namesakes[parts.name][address] = parts
    short = {}
    for group in namesakes.values():
        directories = _differing([parts.directories for parts in group.values()])
        queries = _differing([parts.query for parts in group.values()])
        for number, (address, parts) in enumerate(group.items()):
            name = parts.name
            if len(namesakes) == 1 and directories[number] and len(name) > _LONGEST_COMMON_NAME:
                name = "..."
            short[address] = _join(_Parts(directories[number], name, queries[number]))
    abbreviated = {address: re.sub(_LONG_HASH, r"\1", text) for address, text in short.items()}
    if len(set(abbreviated.values())) == len(set(short.values())):
        short = abbreviated
    return [short[address] for address in addresses]


def _split(address: str) -> _Parts:
    path, _, query = address.partition("?")
    *directories, name = re.split(r"/(?=.)", path)
    return _Parts(directories, name, query.split("&"))


def _join(parts: _Parts) -> str:
    path = "/".join([*parts.directories, parts.name])
    if any(parts.query):
        return f"{path}?{'&'.join(parts.query)}"
    return path


def _differing(rows: list[list[str]]) -> list[list[str]]:
    """Each row, without the words that every row has in the same place."""
    columns = zip(*rows, strict=False)
    common = {place for place, words in enumerate(columns) if len(set(words)) == 1}
    differing = []
    for row in rows:
        differing.append([word for place, word in enumerate(row) if place not in common])
    return differing
