"""Runs every check."""

from typing import NamedTuple

from fatsqsh.model.request import Settings
from fatsqsh.ops.doctor import cache, launchers, node, pyxis
from fatsqsh.ops.doctor.finding import Finding, State


class Diagnosis(NamedTuple):
    findings: list[Finding]

    @property
    def can_build(self) -> bool:
        return all(finding.state != State.FAILURE for finding in self.findings)


def diagnose(settings: Settings) -> Diagnosis:
    of_the_node = list(node.examine(settings))
    of_the_cache = cache.examine(settings)
    of_pyxis, has_pyxis = pyxis.examine()
    of_launchers = launchers.examine(of_the_node, has_pyxis)
    return Diagnosis([*of_the_node, *of_the_cache, of_pyxis, of_launchers])
