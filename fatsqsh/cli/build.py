"""Print the fat image, building it if nobody has. Falls back to the base.

Example:
  eval "$(fatsqsh build --base registry.example.com/pytorch:25.06 \\
      --tarball "$URL" --cache-dir /scratch/fat)"
"""

from argparse import Namespace

from fatsqsh.cli import answer
from fatsqsh.resolve.ensure import ensure

OPTIONS = answer.OPTIONS


def run(arguments: Namespace) -> int:
    return answer.answer(arguments, ensure)
