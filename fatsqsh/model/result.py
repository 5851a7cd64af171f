"""The answer to a request."""

from collections.abc import Sequence
from enum import StrEnum
from typing import NamedTuple

from fatsqsh.guest.replacement import Replacement
from fatsqsh.support.errors import Failure


class Status(StrEnum):
    HIT = "hit"
    BUILT = "built"
    MISS = "miss"
    FALLBACK = "fallback"


class Answer(NamedTuple):
    status: Status
    key: str
    image: str
    failure: Failure | None = None
    job: str = ""  # the builder that `submit --no-wait` left running
    replaced: Sequence[Replacement] = ()  # packages of the base
    slot: str = ""  # the name under which the cache keeps `image`, if it lies there
    snapshot_slot: str = ""  # likewise of the checkout's snapshot, which a fallback needs

    @property
    def slots(self) -> list[str]:
        """What prune must spare until the job has started."""
        return [slot for slot in (self.slot, self.snapshot_slot) if slot]

    @property
    def skip_install(self) -> bool:
        return self.status in (Status.HIT, Status.BUILT)

    def variables(self) -> dict[str, str]:
        return {
            "FATSQSH_IMAGE": self.image,
            "SKIP_INSTALL": str(int(self.skip_install)),
            "FATSQSH_KEY": self.key,
            "FATSQSH_STATUS": self.status,
        }
