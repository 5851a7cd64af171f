"""`fatsqsh debug`"""

import shlex
from typing import Unpack

import typer

from fatsqsh.bake.read_request import request_from
from fatsqsh.cli.console import say, say_failure, set_verbose
from fatsqsh.cli.parameters import MayWrapCommand, Verbose, wrapped_command
from fatsqsh.cli.tables import printable
from fatsqsh.core import context
from fatsqsh.core.causes import FailedCommand
from fatsqsh.core.errors import Failure
from fatsqsh.core.options import RequestOptions
from fatsqsh.core.values import read_options
from fatsqsh.ops.debugging import debug, is_built

DEBUG_SETTINGS = {"cls": MayWrapCommand, "options_metavar": "[OPTIONS] [-- CMD...]"}

_USE_RUN_HINT = "fatsqsh: for a shell in the finished image, use `fatsqsh run -- bash`"


def debug_command(
    call: typer.Context, verbose: Verbose = False, **options: Unpack[RequestOptions]
) -> int:
    """Open a shell, or run CMD, where a build fails.

    It has the failed step's files, directory and variables. Cached steps are
    not repeated, and nothing is published. The exit status is CMD's, or 1 if
    no step fails.

    Example:
      fatsqsh debug --base base.sqsh --tarball app.tar.gz
      fatsqsh debug -- cat build/config.log
    """
    set_verbose(verbose)
    request = request_from(read_options(RequestOptions, options))
    if is_built(request):
        say(f"fatsqsh: nothing to debug: {request.key} is built; --refresh builds anew")
        say(_USE_RUN_HINT)
        return 1
    try:
        status = debug(request, wrapped_command(call), _announce_debug_shell)
    except Failure as failure:
        context.listener().close()
        say_failure(failure, "error")
        say("fatsqsh: that was not within a step, so there is no shell to open")
        return 1
    if status is None:
        say("fatsqsh: nothing to debug: every step succeeds here, and nothing was published")
        say("fatsqsh: to try a failed build again, use `fatsqsh build --retry-after 0`")
        say(_USE_RUN_HINT)
        return 1
    return status


def _announce_debug_shell(failure: Failure, failed_command: FailedCommand) -> None:
    context.listener().close()
    say_failure(failure, "the build failed")
    say("fatsqsh: entering the build as it stands; nothing done here is kept")
    say(f"  directory: {printable(failed_command.directory)}")
    if failed_command.command:
        say(f"  command:   {printable(shlex.join(failed_command.command))}")
