"""Standard output of `build`, `lookup` and `submit`: the result and nothing else."""

from __future__ import annotations

import json
import os
import shlex
from argparse import Namespace
from collections.abc import Callable

from fatsqsh.cli.asking import REQUEST, request_from
from fatsqsh.cli.console import say_failure
from fatsqsh.cli.options import output_format
from fatsqsh.model.references import is_local_base, parse_base
from fatsqsh.model.request import Request
from fatsqsh.model.result import Result, Status
from fatsqsh.resolve.lookup import base_name
from fatsqsh.support import context
from fatsqsh.support.errors import Failure, UsageError

OPTIONS = (*REQUEST, output_format("sh", "env", "json"))


def answer(arguments: Namespace, ask: Callable[[Request], Result], with_job: bool = False) -> int:
    try:
        request = request_from(arguments)
    except Failure as failure:  # the inputs' file system hangs, so there is not even a key
        name = arguments.base.strip()
        base = os.path.abspath(name) if is_local_base(name) else base_name(parse_base(name))
        result = Result(Status.FALLBACK, "", base, failure)
    else:
        if arguments.format == "env" and "\n" in request.settings.cache_dir + base_name(
            request.base
        ):
            raise UsageError("--format env cannot hold a path with a line break; use sh or json")
        result = ask(request)
    status = tell(result, arguments.strict)
    job = (
        {"job_id": result.job, "dependency": f"afterany:{result.job}" if result.job else ""}
        if with_job
        else {}
    )
    variables = result.variables() | {
        f"FATSQSH_{name.upper()}": value for name, value in job.items()
    }
    if arguments.format == "json":
        document = {"status": result.status, "key": result.key, "image": result.image}
        print(
            json.dumps(
                document | {"skip_install": result.skip_install} | _reason(result.failure) | job
            )
        )
    elif arguments.format == "env":
        print("\n".join(f"{name}={value}" for name, value in variables.items()))
    else:
        print("\n".join(f"export {name}={shlex.quote(value)}" for name, value in variables.items()))
        if status:
            print(f"(exit {status})")
    return status


def tell(result: Result, strict: bool) -> int:
    """Explain a fallback on standard error, and return the exit status."""
    context.listener().close()
    if result.failure:
        say_failure(result.failure, "falling back to the base image")
    return int(strict and not result.skip_install)


def print_refusal(output_format: str, reason: str, status: int) -> None:
    """There is no image. Nothing that the caller inherited may survive, and `eval` must fail."""
    if output_format == "json":
        print(
            json.dumps(
                {
                    "status": "error",
                    "key": None,
                    "image": None,
                    "skip_install": False,
                    "reason": reason,
                }
            )
        )
    elif output_format == "env":
        print("FATSQSH_IMAGE=\nSKIP_INSTALL=0\nFATSQSH_KEY=\nFATSQSH_STATUS=error")
    else:
        print("unset FATSQSH_IMAGE FATSQSH_KEY FATSQSH_STATUS FATSQSH_JOB_ID FATSQSH_DEPENDENCY")
        print(f"export SKIP_INSTALL=0\n(exit {status})")


def _reason(failure: Failure | None) -> dict[str, str]:
    if not failure:
        return {}
    return {"reason": str(failure), "cause": failure.cause} | (
        {"log": failure.log} if failure.log else {}
    )
