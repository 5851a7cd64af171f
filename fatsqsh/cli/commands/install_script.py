"""`fatsqsh install-script`"""

from typing import Unpack

from fatsqsh.cli.parameters import Strict
from fatsqsh.model.options import RequestOptions
from fatsqsh.resolve.request import request_from
from fatsqsh.runtime.script import install_script
from fatsqsh.support.option import read_options


def command(strict: Strict = False, **options: Unpack[RequestOptions]) -> int:
    """Print the recipe as a script for a job to source.

    It installs on the base image, and skips that on the fat one.

    Example:
      fatsqsh install-script > install.sh
      srun --container-image="$FATSQSH_IMAGE" sh -c '. /ci/install.sh && pytest'
    """
    request = request_from(read_options(RequestOptions, options))
    print(install_script(request), end="")
    return 0
