"""Picks the container runtime of this node."""

from fatsqsh.model.request import RuntimeName
from fatsqsh.runtime.bwrap import Bwrap
from fatsqsh.runtime.enroot import Enroot
from fatsqsh.runtime.protocol import Runtime
from fatsqsh.support import process
from fatsqsh.support.errors import NotInstalled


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
