"""Starts the command, and turns every exception into a message and an exit status."""

from __future__ import annotations

import io
import os
import signal
import sys
from contextlib import suppress
from itertools import pairwise, takewhile
from typing import NoReturn

import typer

from fatsqsh.cli.app import COMMANDS, HELP_ALL, application
from fatsqsh.cli.console import choose_listener, say, say_failure
from fatsqsh.cli.output import print_refusal
from fatsqsh.core import context
from fatsqsh.core.causes import Cause
from fatsqsh.core.errors import CannotBeLive, Failure, Interrupted, UsageError

# These commands' output goes to `eval`, which drops the exit status, so errors are printed as code.
_EVALUATED_COMMANDS = ("build", "lookup", "submit", "install-script")


def main() -> NoReturn:
    _restart_in_utf8()
    _prepare_process()
    with context.using(context.Context(choose_listener())):
        status = _run_reporting_errors(sys.argv[1:])
    try:
        sys.stdout.flush()
    except OSError as error:
        if not isinstance(error, BrokenPipeError):
            say(f"fatsqsh: error: cannot write the result: {error.strerror}")
        status = status or 1
    # A normal exit would flush and close files that a hung thread is still using.
    os._exit(status)


def _restart_in_utf8() -> None:
    """A recipe's text is UTF-8, and becomes paths, arguments and variables whatever the locale."""
    if sys.getfilesystemencoding() != "utf-8":
        os.execv(sys.executable, [sys.executable, "-X", "utf8", *sys.orig_argv[1:]])


def _prepare_process() -> None:
    """Process-wide settings, which the command line may change but the API must not."""
    for name in ("stdout", "stderr"):
        if getattr(sys, name) is None:  # closed by the caller
            setattr(sys, name, open(os.devnull, "w"))  # noqa: SIM115
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="surrogateescape")
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, _interrupt)
    # By default, each system call of a download waits 5 ms behind a thread that computes.
    sys.setswitchinterval(0.0002)


def _interrupt(number: int, _: object) -> None:
    raise Interrupted(number)


def _run_reporting_errors(words: list[str]) -> int:
    if not words:
        _run_reporting_errors(["--help"])
        return 2
    try:
        return _invoke(words)
    except typer.Exit as done:
        return done.exit_code
    except BrokenPipeError:
        return 128 + signal.SIGPIPE
    except typer.TyperException as error:
        failure = Failure(Cause.USAGE, _with_advice(error.format_message(), words[0]))
        status = 2
    except CannotBeLive as error:
        failure = Failure(Cause.NOT_LIVE, f"{error.LEAD}{error}")
        status = 2
    except UsageError as error:
        failure = Failure(Cause.USAGE, str(error))
        status = 2
    except Interrupted as error:
        failure = Failure(Cause.SIGNAL, str(error))
        status = error.status
    except Exception as error:
        failure = Failure.of(error)
        status = 1
    context.listener().close()
    say_failure(failure, "error")
    if _may_be_evaluated(words[0]):
        with suppress(OSError):
            print_refusal(_format_in(words), failure, status)
    return status


def _invoke(words: list[str]) -> int:
    if words[0] == "help":
        words = ["--help"]
    names = list(COMMANDS)
    if words[0] in COMMANDS:
        names = [words[0]]
    ours = list(takewhile(lambda word: word != "--", words))
    program = application(names, shows_tuning=HELP_ALL in ours)
    if HELP_ALL in ours:
        words = [*words[:1], "--help"] if words[0] in COMMANDS else ["--help"]
    # Calling `program` itself would let typer print the errors and choose the exit statuses.
    with program.make_context("fatsqsh", list(words)) as call:
        status: int = program.invoke(call)
    return status


def _with_advice(message: str, command: str) -> str:
    if command in COMMANDS:
        return f"{message.removesuffix('.')}; see `fatsqsh {command} --help`"
    return f"{message} See `fatsqsh --help`."


def _may_be_evaluated(command: str) -> bool:
    if command in COMMANDS:
        return command in _EVALUATED_COMMANDS
    # An unknown command may be a misspelt `build` inside `eval "$(...)"`.
    return not sys.stdout.isatty()


def _format_in(words: list[str]) -> str:
    """The last --format, found without typer because the arguments may be invalid."""
    found = "sh"
    for previous, word in pairwise(words):
        if previous == "--format":
            found = word
        elif word.startswith("--format="):
            found = word.removeprefix("--format=")
    return found
