"""Check that this node can build images and share the cache. Each finding
comes with its fix. Exits with 1 if a build could not work.

Example:
  srun --partition=cpu fatsqsh doctor --cache-dir /scratch/fat
"""

from argparse import Namespace

from fatsqsh.cli import tables
from fatsqsh.cli.asking import NODE, settings_from
from fatsqsh.ops.doctor.diagnosis import diagnose

OPTIONS = (*tables.OPTIONS, *NODE)


def run(arguments: Namespace) -> int:
    diagnosis = diagnose(settings_from(arguments))
    findings = diagnosis.findings
    can_build = diagnosis.can_build
    if arguments.format == "json":
        tables.print_json(
            {"can_build": can_build, "findings": [finding._asdict() for finding in findings]}
        )
    else:
        rows = []
        for finding in findings:
            rows += [finding[:3], *([("", "fix", finding.fix)] if finding.fix else [])]
        tables.print_table(("CHECK", "STATE", "FINDING"), rows)
        print("This node can build." if can_build else "A build could not work on this node.")
    return int(not can_build)
