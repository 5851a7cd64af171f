"""Finds out which namespaces this node allows."""

from __future__ import annotations

from typing import NamedTuple

from fatsqsh.runtime.protocol import Runtime
from fatsqsh.support import process

_OWN_PIDS = ["unshare", "--pid", "--fork", "--kill-child", "--mount-proc"]


class Namespaces(NamedTuple):
    """Words to put before a command. Each list is empty where the node refuses."""

    as_root: list[str]
    own_pids: list[str]  # after `as_root`: daemons that a recipe starts then end with the build
    refusal: str  # why there is no user namespace, or empty


def probe_namespaces(runtime: Runtime) -> Namespaces:
    as_root = runtime.namespace()
    for own_pids in (_OWN_PIDS, []):
        trial = process.capture([*as_root, *own_pids, "true"])
        if trial.returncode == 0:
            return Namespaces(as_root, own_pids, refusal="")
    refusal = trial.stderr.strip() or f"{as_root[0]} failed"
    return Namespaces(as_root=[], own_pids=[], refusal=refusal)
