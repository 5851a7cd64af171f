"""The answer to a request."""

from typing import NamedTuple

from fatsqsh.support.errors import Failure


class Result(NamedTuple):
    status: str  # hit, built, miss or fallback
    key: str
    image: str
    failure: Failure | None = None
    job: str = ""  # the builder that `submit --no-wait` left running

    @property
    def skip_install(self) -> bool:
        return self.status in ("hit", "built")

    def variables(self) -> dict[str, str]:
        return {
            "FATSQSH_IMAGE": self.image,
            "SKIP_INSTALL": str(int(self.skip_install)),
            "FATSQSH_KEY": self.key,
            "FATSQSH_STATUS": self.status,
        }
