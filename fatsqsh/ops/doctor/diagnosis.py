"""Runs every check."""

from typing import NamedTuple

from fatsqsh.model.request import Settings
from fatsqsh.ops.doctor import cache, node, pyxis
from fatsqsh.ops.doctor.finding import Finding, State


class Diagnosis(NamedTuple):
    findings: list[Finding]

    @property
    def can_build(self) -> bool:
        return all(finding.state != State.FAILURE for finding in self.findings)


def diagnose(settings: Settings) -> Diagnosis:
    return Diagnosis([*node.examine(settings), *cache.examine(settings), pyxis.examine()])
