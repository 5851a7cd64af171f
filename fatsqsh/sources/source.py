"""What the rest of fatsqsh needs from a base or a tarball, wherever it comes from."""

from __future__ import annotations

from typing import Protocol

from fatsqsh.runtime.protocol import Mount


class Source(Protocol):
    def for_fallback(self, mounts: list[Mount]) -> dict[str, str]:
        """The variables by which a job that has no fat image finds it. Adds what to mount."""
