"""The command line of `run`, `srun` and the like, which ends with `-- CMD...`."""

from typing import Any

import typer
from typer.core import TyperCommand

_COMMAND = "fatsqsh.command"


class WrappingCommand(TyperCommand):
    """Keeps the words after `--` apart. Typer would mix them with the options meant for srun."""

    needs_command = True

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        end = len(args)
        if "--" in args:
            end = args.index("--")
        ctx.meta[_COMMAND] = args[end + 1 :]
        # -h is not declared, because typer would then find it inside srun's own -pshared.
        ours = [{"-h": "--help"}.get(word, word) for word in args[:end]]
        left_over = super().parse_args(ctx, ours)
        if self.needs_command and not ctx.meta[_COMMAND]:
            ctx.fail("no command given; put it after --")
        return left_over


class MayWrapCommand(WrappingCommand):
    needs_command = False


def wrapped_command(call: typer.Context) -> list[str]:
    words: list[str] = call.meta[_COMMAND]
    return words
