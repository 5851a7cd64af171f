"""Print the fat image if it is there, else the base.
It never builds, waits, locks or uses the network.

Example:
  eval "$(fatsqsh lookup --base base.sqsh --tarball "$URL")"
"""

from argparse import Namespace

from fatsqsh.cli import answer
from fatsqsh.resolve.lookup import lookup

OPTIONS = answer.OPTIONS


def run(arguments: Namespace) -> int:
    return answer.answer(arguments, lookup)
