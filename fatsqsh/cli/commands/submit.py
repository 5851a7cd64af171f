"""`fatsqsh submit`"""

from typing import Unpack

from fatsqsh import api
from fatsqsh.cli.output import check_format, print_result
from fatsqsh.cli.parameters import AnswerFormat, Format, Strict
from fatsqsh.model.options import SubmitOptions
from fatsqsh.support import context
from fatsqsh.support.option import read_options


def command(
    output: AnswerFormat = Format.SH, strict: Strict = False, **options: Unpack[SubmitOptions]
) -> int:
    """Build in a CPU-only Slurm job, and follow its log.

    There is one job for a key, however many ask. The output is that of build.

    Example:
      eval "$(fatsqsh submit --partition cpu --no-wait)"
      sbatch --dependency="$FATSQSH_DEPENDENCY" --gpus=8 test.sbatch
    """
    check_format(output, options)
    result = api.submit(listener=context.listener(), **options)
    no_wait = read_options(SubmitOptions, options).no_wait
    return print_result(result, output, strict, with_job=no_wait)
