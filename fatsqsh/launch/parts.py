"""Carries a text of any length in the environment, where Linux allows a variable 128 KiB."""

import os

_LONGEST_VALUE = 120_000  # bytes
_PART_LENGTH = _LONGEST_VALUE // 4  # a character takes up to four bytes


def fits_one_variable(text: str) -> bool:
    return len(os.fsencode(text)) <= _LONGEST_VALUE


def in_parts(name: str, text: str) -> dict[str, str]:
    """The variables NAME_1, NAME_2 and so on."""
    starts = range(0, len(text), _PART_LENGTH)
    return {
        f"{name}_{number}": text[start : start + _PART_LENGTH]
        for number, start in enumerate(starts, 1)
    }


def joined(parts: dict[str, str]) -> str:
    """A shell word for the whole text. It stops the shell if a part has not arrived."""
    expansions = "".join(f"${{{name}:?}}" for name in parts)
    return f'"{expansions}"'
