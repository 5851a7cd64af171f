"""Print the recipe as a shell script, to be sourced in a job's container.
It installs on the base image, and skips that on the fat one.

Example:
  fatsqsh install-script > install.sh
  srun --container-image="$FATSQSH_IMAGE" ... sh -c '. /ci/install.sh && pytest'
"""

from argparse import Namespace

from fatsqsh.cli.asking import REQUEST, request_from
from fatsqsh.runtime.script import install_script

OPTIONS = REQUEST


def run(arguments: Namespace) -> int:
    print(install_script(request_from(arguments)), end="")
    return 0
