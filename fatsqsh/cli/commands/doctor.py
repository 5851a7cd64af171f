"""`fatsqsh doctor`"""

from typing import Unpack

from fatsqsh.cli.parameters import Format, TableFormat
from fatsqsh.cli.tables import Row, print_json, print_table
from fatsqsh.model.options import NodeOptions
from fatsqsh.ops.doctor.diagnosis import diagnose
from fatsqsh.resolve.request import settings_from
from fatsqsh.support.option import read_options


def command(output: TableFormat = Format.TABLE, **options: Unpack[NodeOptions]) -> int:
    """Check that this node can build images and share the cache.

    Each finding comes with its fix. It exits with 1 if a build could not work.

    Example:
      srun --partition=cpu fatsqsh doctor --cache-dir /scratch/fat
    """
    diagnosis = diagnose(settings_from(read_options(NodeOptions, options)))
    if output is Format.JSON:
        findings = [finding._asdict() for finding in diagnosis.findings]
        print_json({"can_build": diagnosis.can_build, "findings": findings})
        return int(not diagnosis.can_build)

    rows: list[Row] = []
    for finding in diagnosis.findings:
        rows.append((finding.check, finding.state, finding.detail))
        if finding.fix:
            rows.append(("", "fix", finding.fix))
    print_table(("CHECK", "STATE", "FINDING"), rows)
    if not diagnosis.can_build:
        print("A build could not work on this node.")
        return 1
    print("This node can build.")
    return 0
