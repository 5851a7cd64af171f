"""`fatsqsh lookup`"""

from typing import Unpack

from fatsqsh import api
from fatsqsh.cli.output import check_format, print_result
from fatsqsh.cli.parameters import AnswerFormat, Format, Strict
from fatsqsh.model.options import RequestOptions
from fatsqsh.support import context


def command(
    output: AnswerFormat = Format.SH, strict: Strict = False, **options: Unpack[RequestOptions]
) -> int:
    """Print the fat image if it is there, else the base.

    It never builds, waits, locks or uses the network.

    Example:
      eval "$(fatsqsh lookup --base base.sqsh --tarball "$URL")"
    """
    check_format(output, options)
    result = api.lookup(listener=context.listener(), **options)
    return print_result(result, output, strict)
