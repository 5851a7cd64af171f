"""Finds the command, and turns every exception into a message and an exit status."""

from __future__ import annotations

import io
import os
import signal
import sys
from contextlib import suppress
from importlib import import_module
from types import ModuleType
from typing import NoReturn

from fatsqsh.cli.console import choose_listener, say, say_failure
from fatsqsh.cli.options import Parser, resolve
from fatsqsh.guest.errors import Cause
from fatsqsh.support import context
from fatsqsh.support.errors import Failure, Interrupted, UsageError
from fatsqsh.support.version import __version__

COMMANDS = {
    "build": "print the fat image, building it if nobody has",
    "lookup": "print the fat image if it is there, else the base",
    "run": "build, then run a command in the image on this machine",
    "srun": "the same as a Slurm job step, through pyxis",
    "submit": "build in a CPU-only Slurm job, and follow its log",
    "install-script": "print the recipe as a script for a job's container",
    "key": "print the key of a request",
    "list": "show the images, and the builds in progress",
    "show": "show what went into an image",
    "diff": "compare the inputs and packages of two images",
    "explain": "say why a request misses",
    "stats": "count hits, misses and fallbacks, and the time saved",
    "verify": "check that the images are whole",
    "prune": "remove what is old or over the budget",
    "pin": "keep an image whatever its age",
    "unpin": "let prune have a pinned image again",
    "lease": "keep an image while a Slurm job is pending or running",
    "doctor": "check that this node can build and share",
    "completion": "print a completion script for bash, zsh or tcsh",
}
# What these print is given to `eval`, which drops the exit status.
_EVALUATED = ("build", "lookup", "submit", "install-script")


def main() -> NoReturn:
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
    with context.using(context.Context(choose_listener())):
        status = _guarded(sys.argv[1:])
    try:
        sys.stdout.flush()
    except OSError as error:
        if not isinstance(error, BrokenPipeError):
            say(f"fatsqsh: error: cannot write the result: {error.strerror}")
        status = status or 1
    # A normal exit would flush and close files that a hung thread is still using.
    os._exit(status)


def module_of(command: str) -> ModuleType:
    """It has OPTIONS and run(arguments), its docstring is the help, and it may have add_arguments(parser)."""
    return import_module(f"fatsqsh.cli.{command.replace('-', '_')}")


def configure(parser: Parser, module: ModuleType) -> None:
    parser.description, _, example = (module.__doc__ or "").partition("\nExample")
    parser.epilog = (
        f"Example{example}\nMost options are also variables: --cache-dir is FATSQSH_CACHE_DIR."
    )
    getattr(module, "add_arguments", lambda parser: None)(parser)
    parser.add_options(module.OPTIONS)


def _dispatch(words: list[str]) -> int:
    command, *rest = words or ["--help"]
    if command in ("-h", "--help", "help", "--version"):
        print(f"fatsqsh {__version__}" if command == "--version" else _overview())
        return 0 if words else 2
    if command not in COMMANDS:
        raise UsageError(
            f"unknown command {command!r}{_suggestion(command, list(COMMANDS))}; see `fatsqsh --help`"
        )
    module = module_of(command)
    parser = Parser(
        prog=f"fatsqsh {command}", usage=f"%(prog)s [options] {getattr(module, 'OPERANDS', '')}"
    )
    configure(parser, module)
    operands: list[str] = []
    if "CMD" in getattr(module, "OPERANDS", "") and "--" in rest:
        rest, operands = rest[: rest.index("--")], rest[rest.index("--") + 1 :]
    while "--sbatch-arg" in rest[:-1]:  # its value is an option, which argparse takes only after =
        index = rest.index("--sbatch-arg")
        rest[index : index + 2] = [f"--sbatch-arg={rest[index + 1]}"]
    arguments, unknown = parser.parse_known_args(rest)
    if "CMD" in getattr(module, "OPERANDS", "") and not operands:
        parser.error("no command given; put it after --")
    if unknown and command != "srun":
        flag = unknown[0].partition("=")[0]
        parser.error(
            f"unknown argument {flag}{_suggestion(flag, [f'--{option.name}' for option in module.OPTIONS])}"
        )
    arguments.command, arguments.unknown = operands, unknown
    resolve(arguments, module.OPTIONS)
    status: int = module.run(arguments)
    return status


def _guarded(words: list[str]) -> int:
    try:
        return _dispatch(words)
    except SystemExit:  # argparse has printed the help
        return 0
    except BrokenPipeError:
        return 128 + signal.SIGPIPE
    except UsageError as error:
        failure, status = Failure(Cause.USAGE, str(error)), 2
    except Interrupted as error:
        failure, status = Failure(Cause.SIGNAL, str(error)), error.status
    except Exception as error:
        failure, status = Failure.of(error), 1
    context.listener().close()
    say_failure(failure, "error")
    if words[0] in _EVALUATED or (words[0] not in COMMANDS and not sys.stdout.isatty()):
        from fatsqsh.cli.answer import print_refusal

        with suppress(OSError):
            print_refusal(_format_in(words), str(failure), status)
    return status


def _interrupt(number: int, _: object) -> None:
    raise Interrupted(number)


def _format_in(words: list[str]) -> str:
    """The call may be too wrong to parse."""
    split = [
        piece
        for word in words
        for piece in (word.split("=", 1) if word.startswith("--format=") else [word])
    ]
    return next(
        (
            split[index + 1]
            for index in reversed(range(len(split) - 1))
            if split[index] == "--format"
        ),
        "sh",
    )


def _suggestion(word: str, known: list[str]) -> str:
    from difflib import get_close_matches

    return "".join(f" (did you mean {match}?)" for match in get_close_matches(word, known, 1, 0.75))


def _overview() -> str:
    commands = "\n".join(f"  {name:<16}{text}" for name, text in COMMANDS.items())
    return (
        "usage: fatsqsh COMMAND [options]\n\nA cache of ready-to-run Enroot images for Slurm clusters.\n\n"
        f"{commands}\n\n`fatsqsh COMMAND --help` has the options and an example; `fatsqsh --version` the version."
    )
