"""Let prune have a pinned image again.

Example:
  fatsqsh unpin 3f9c
"""

from argparse import Namespace

from fatsqsh.cli import pin

OPERANDS, OPTIONS, add_arguments = pin.OPERANDS, pin.OPTIONS, pin.add_arguments


def run(arguments: Namespace) -> int:
    return pin.run(arguments, pinned=False)
