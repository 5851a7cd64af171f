"""Which values of `--launcher` this node can use."""

from collections.abc import Sequence

from fatsqsh.ops.doctor.finding import Finding, State
from fatsqsh.ops.doctor.node import OVERLAY

_CHECK = "launchers"


def examine(of_the_node: Sequence[Finding], has_pyxis: bool) -> Finding:
    usable = []
    if has_pyxis:
        usable.append("pyxis")
    states = {finding.check: finding.state for finding in of_the_node}
    if State.FAILURE in states.values():
        detail = "; ".join([*usable, "not enroot"])
        return Finding(_CHECK, State.WARNING, detail, "fix the failures above")
    if states[OVERLAY] is not State.OK:
        detail = "; ".join([*usable, "enroot, which unpacks images here"])
        return Finding(_CHECK, State.WARNING, detail, "see the overlay check above")
    return Finding(_CHECK, State.OK, "; ".join([*usable, "enroot, which mounts images"]))
