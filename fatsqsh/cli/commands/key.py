"""`fatsqsh key`"""

from typing import Unpack

from fatsqsh import api
from fatsqsh.cli.parameters import Strict
from fatsqsh.model.options import RequestOptions
from fatsqsh.support import context


def command(strict: Strict = False, **options: Unpack[RequestOptions]) -> int:
    """Print the 16 hex digits of a request's key.

    It takes the options of build, so that one list of them serves both.

    Example:
      fatsqsh key --base base.sqsh --tarball "$URL" --recipe fatsqsh.toml
    """
    print(api.key(listener=context.listener(), **options))
    return 0
