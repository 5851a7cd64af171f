"""How much of a build is shown, in a log and on a terminal alike. Its own log has everything."""

from fatsqsh.support.listener import Listener, Outcome

SLOW_SECONDS = 5

# The steps that no recipe asks for, and that usually take a moment.
_INTERNAL_STEPS = frozenset(
    {
        "unpack tarball",
        "unpack checkout",
        "unzip wheels",
        "source",
        "copy base",
        "copy dependencies",
        "copy changes",
        "search for secrets",
        "pack dependencies",
        "pack",
        "checksum",
        "graft",
        "publish",
    }
)


class Display(Listener):
    verbose = False

    def matters(self, step: str, outcome: Outcome, seconds: float) -> bool:
        """Whether the end of a step deserves a line."""
        if self.verbose or step not in _INTERNAL_STEPS:
            return True
        return outcome is Outcome.FAILED or seconds >= SLOW_SECONDS

    def printed(self, line: str) -> None:
        if self.verbose:
            self.relay(f"  | {line}")
