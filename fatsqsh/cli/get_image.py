"""`build`, `lookup`, `submit`, `key` and `install-script`."""

from typing import Annotated, Unpack

import typer

from fatsqsh import api
from fatsqsh.bake.read_request import request_from
from fatsqsh.cli.console import set_verbose
from fatsqsh.cli.output import check_format, print_result
from fatsqsh.cli.parameters import AnswerFormat, Format, Strict, Verbose
from fatsqsh.core import context
from fatsqsh.core.options import ImportOptions, LookupOptions, RequestOptions, SubmitOptions
from fatsqsh.core.values import read_flags_and_variables, read_options


def build_command(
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


def lookup_command(
    output: AnswerFormat = Format.SH, strict: Strict = False, **options: Unpack[LookupOptions]
) -> int:
    """Print the fat image if it is there, else the base.

    It never builds or waits for a builder. It asks for 2 s at most whether a URL
    or a tag has changed, unless --sha256 or --offline is given.

    Example:
      eval "$(fatsqsh lookup --base base.sqsh --tarball "$URL")"
    """
    check_format(output, options)
    result = api.lookup(listener=context.listener(), **options)
    return print_result(result, output, strict)


def submit_command(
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
    no_wait = read_flags_and_variables(SubmitOptions, options).no_wait
    return print_result(result, output, strict, with_job=no_wait)


def import_command(
    image: Annotated[str, typer.Argument(metavar="IMAGE", help="A registry image.")],
    strict: Strict = False,
    **options: Unpack[ImportOptions],
) -> int:
    """Print the path of a cached squashfs of a registry image.

    However many ask, it is downloaded once. If the cache fails, it prints the
    image's name, which pyxis then imports by itself.

    Example:
      srun --container-image="$(fatsqsh import registry.example.com/app:1)" ...
    """
    print(api.import_image(image, strict=strict, listener=context.listener(), **options))
    return 0


def key_command(strict: Strict = False, **options: Unpack[RequestOptions]) -> int:
    """Print the 16 hex digits of a request's key.

    It takes the options of build, so that one list of them serves both.

    Example:
      fatsqsh key --base base.sqsh --tarball "$URL" --recipe fatsqsh.toml
    """
    print(api.key(listener=context.listener(), **options))
    return 0


def install_script_command(strict: Strict = False, **options: Unpack[RequestOptions]) -> int:
    """Print the script that a job sources to get the recipe's [job-env].

    It installs nothing, and fails on any image but the request's.

    Example:
      fatsqsh install-script > start.sh
      srun --container-image="$FATSQSH_IMAGE" sh -c '. /ci/start.sh && pytest'
    """
    from fatsqsh.launch.script import job_script, require_short  # a hit does not load it

    request = request_from(read_options(RequestOptions, options))
    print(require_short(job_script(request)), end="")
    return 0
