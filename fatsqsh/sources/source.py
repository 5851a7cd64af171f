"""What the rest of fatsqsh needs from a base or a source, wherever it comes from."""

from __future__ import annotations

from pathlib import Path
from typing import NamedTuple, Protocol

from fatsqsh.core.manifest import Validators
from fatsqsh.core.records import Json


class Fetched(NamedTuple):
    path: Path
    content_id: Json  # changes whenever the content may have; for a tarball, the SHA-256
    validators: Validators = Validators()


class Source(Protocol):
    def change_since(self, validators: Validators) -> str:
        """Describe what has changed since a build saw `validators`, or return "".

        Offline, no server is contacted and only changes recorded earlier count.
        """

    def fetch(self, work: Path) -> Fetched:
        """Make the content available as a file on this node, in `work` if it has no other place."""

    def require_unchanged(self) -> None:
        """Raise a Failure if what was fetched is no longer what the key stands for."""
