"""What the rest of fatsqsh needs from a base or a source, wherever it comes from."""

from __future__ import annotations

from pathlib import Path
from typing import NamedTuple, Protocol

from fatsqsh.model.manifest import Validators
from fatsqsh.runtime.protocol import Mount
from fatsqsh.support.records import Json


class Fetched(NamedTuple):
    path: Path
    content_id: Json  # differs whenever the content may. Of a tarball, its SHA-256
    validators: Validators = Validators()


class Source(Protocol):
    def change_since(self, validators: Validators) -> str:
        """Its freshness: what has changed under its name, in words. Nothing if nothing is known."""

    def fetch(self, work: Path, use_cache: bool = True) -> Fetched:
        """Make it a file on this node, in the directory `work` if it has no other place."""

    def require_unchanged(self) -> None:
        """Raise a Failure if what was fetched is no longer what the key stands for."""

    def for_fallback(self, mounts: list[Mount]) -> dict[str, str]:
        """The variables by which a job that has no fat image finds it. Adds what to mount."""
