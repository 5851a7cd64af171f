"""What `--source` names: a directory's files, as they were when the call began."""

from __future__ import annotations

from collections.abc import Mapping
from types import MappingProxyType
from typing import NamedTuple

# The kinds of file, in git's spelling.
PLAIN = "100644"
EXECUTABLE = "100755"
LINK = "120000"


class Checkout(NamedTuple):
    path: str
    content: str  # a hash of `files`, and all that counts in the key
    # For each name, its kind and its id as a git blob, such as "100644 e69de29…".
    # None for a builder job, which is told the content and reads only the snapshot.
    files: Mapping[str, str] | None = None
    # Of the files that were read. One that has only grown since, like a log, is cut to this.
    sizes: Mapping[str, int] = MappingProxyType({})

    def __str__(self) -> str:
        return f"the checkout {self.path}"

    def __repr__(self) -> str:
        return f"Checkout({self.path!r}, {self.content!r})"
