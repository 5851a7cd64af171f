"""A package that the installer chose for a step."""

from typing import NamedTuple


class Resolved(NamedTuple):
    name: str
    version: str = ""
    file: str = ""  # tells two files of one version apart, where the installer says which it took
    is_requested: bool = True  # a line names it, and not only another package
    is_plain_wheel: bool = True  # an index has it, ready to install
