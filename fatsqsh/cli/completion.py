"""Print a completion script for a shell.

Example:
  eval "$(fatsqsh completion bash)"
  fatsqsh completion zsh > ~/.zsh/completions/_fatsqsh
"""

from argparse import Namespace

import shtab

from fatsqsh.cli.main import COMMANDS, configure, module_of
from fatsqsh.cli.options import Parser

OPERANDS = "SHELL"
OPTIONS = ()


def add_arguments(parser: Parser) -> None:
    parser.add_argument("shell", choices=shtab.SUPPORTED_SHELLS)


def run(arguments: Namespace) -> int:
    parser = Parser(prog="fatsqsh")
    parser.add_argument("--version", action="store_true", help="print the version")
    commands = parser.add_subparsers()
    for name, text in COMMANDS.items():
        command = commands.add_parser(name, help=text)
        configure(command, module_of(name))
        for action in command._actions:
            if action.metavar in ("DIR", "FILE", "IMAGE", "URL|PATH"):
                action.__dict__["complete"] = (
                    shtab.DIRECTORY if action.metavar == "DIR" else shtab.FILE
                )
            elif "|" in (values := str(action.metavar)) and values.islower():
                action.choices = values.split("|")
    print(shtab.complete(parser, arguments.shell))
    return 0
