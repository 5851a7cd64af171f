"""`fatsqsh install-script`"""

from typing import Unpack

from fatsqsh.cache.layout import Cache
from fatsqsh.cache.marks import find
from fatsqsh.cli.parameters import Strict
from fatsqsh.model.options import RequestOptions
from fatsqsh.model.request import Request
from fatsqsh.resolve.request import request_from
from fatsqsh.runtime.script import install_script
from fatsqsh.sources.checkout import job_checkout
from fatsqsh.support.errors import Failure
from fatsqsh.support.option import read_options


def command(strict: Strict = False, **options: Unpack[RequestOptions]) -> int:
    """Print the recipe as a script for a job to source.

    It installs on the base image, and skips that on the fat one.

    Example:
      fatsqsh install-script > install.sh
      srun --container-image="$FATSQSH_IMAGE" sh -c '. /ci/install.sh && pytest'
    """
    request = request_from(read_options(RequestOptions, options))
    is_hit = request.checkout is not None and _is_cached(request)
    checkout = job_checkout(request, is_mounted=False, is_hit=is_hit)
    print(install_script(request, checkout), end="")
    return 0


def _is_cached(request: Request) -> bool:
    try:
        return find(Cache.of(request.settings), request.key) is not None
    except (Failure, OSError):
        return False
