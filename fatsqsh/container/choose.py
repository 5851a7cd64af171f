"""Picks the container runtime of this node."""

from fatsqsh.container.bwrap import Bwrap
from fatsqsh.container.enroot import Enroot
from fatsqsh.container.runtime import Runtime
from fatsqsh.core import process
from fatsqsh.core.errors import NotInstalled
from fatsqsh.core.request import RuntimeName


def choose_runtime(name: RuntimeName) -> Runtime:
    if name == RuntimeName.AUTO:
        name = _installed_runtime()
    process.require(name)
    if name == RuntimeName.ENROOT:
        return Enroot()
    return Bwrap()


def _installed_runtime() -> RuntimeName:
    for name in (RuntimeName.ENROOT, RuntimeName.BWRAP):
        if process.which(name):
            return name
    raise NotInstalled("neither enroot nor bwrap is installed", fix="install Enroot or bubblewrap")
