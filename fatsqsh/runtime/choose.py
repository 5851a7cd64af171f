"""Picks the container runtime of this node."""

from fatsqsh.guest.errors import Cause
from fatsqsh.runtime.bwrap import Bwrap
from fatsqsh.runtime.enroot import Enroot
from fatsqsh.runtime.protocol import Runtime
from fatsqsh.support import process
from fatsqsh.support.errors import Failure


def choose_runtime(name: str) -> Runtime:
    if name == "auto":
        name = "enroot" if process.which("enroot") else "bwrap"
        if not process.which(name):
            raise Failure(
                Cause.RUNTIME, "neither enroot nor bwrap is installed; install Enroot or bubblewrap"
            )
    process.require(name)
    return Enroot() if name == "enroot" else Bwrap()
