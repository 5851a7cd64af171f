"""`fatsqsh build`"""

from typing import Unpack

from fatsqsh import api
from fatsqsh.cli.console import set_verbose
from fatsqsh.cli.output import check_format, print_result
from fatsqsh.cli.parameters import AnswerFormat, Format, Strict, Verbose
from fatsqsh.model.options import RequestOptions
from fatsqsh.support import context


def command(
    output: AnswerFormat = Format.SH,
    strict: Strict = False,
    verbose: Verbose = False,
    **options: Unpack[RequestOptions],
) -> int:
    """Print the fat image, building it if nobody has.

    Whatever goes wrong, it prints the base.

    Example:
      eval "$(fatsqsh build --base registry.example.com/pytorch:25.06 \\
          --tarball "$URL" --cache-dir /scratch/fat)"
    """
    check_format(output, options)
    set_verbose(verbose)
    result = api.build(listener=context.listener(), **options)
    return print_result(result, output, strict)
