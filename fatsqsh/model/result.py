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
    # Of a layered entry: the base and the layers on it. `image` is then the base alone.
    layers: Sequence[str] = ()

    @property
    def slots(self) -> list[str]:
        """What prune must spare until the job has started."""
        return [slot for slot in (self.slot, self.snapshot_slot) if slot]

    @property
    def is_baked(self) -> bool:
        return self.status in (Status.HIT, Status.BUILT)

    @property
    def skip_install(self) -> bool:
        """Whether `image` has everything installed."""
        return self.is_baked and not self.layers

    def stacked(self) -> "Answer":
        """As it is for a job whose root is the whole stack."""
        if not self.layers:
            return self
        return self._replace(image=self.layers[-1], layers=())

    def variables(self) -> dict[str, str]:
        return {
            "FATSQSH_IMAGE": self.image,
            "SKIP_INSTALL": str(int(self.skip_install)),
            "FATSQSH_KEY": self.key,
            "FATSQSH_STATUS": self.status,
        }
