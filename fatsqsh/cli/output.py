"""Standard output of `build`, `lookup` and `submit`: the result and nothing else."""

from __future__ import annotations

import json
import shlex
from collections.abc import Mapping
from dataclasses import asdict
from typing import TYPE_CHECKING

from fatsqsh.bake.read_request import settings_from
from fatsqsh.cli.console import say, say_failure
from fatsqsh.cli.parameters import Format
from fatsqsh.core import context
from fatsqsh.core.causes import Cause
from fatsqsh.core.errors import CannotBeLive, Failure, UsageError
from fatsqsh.core.options import CacheOptions, RequestOptions
from fatsqsh.core.values import read_flags_and_variables

if TYPE_CHECKING:
    from fatsqsh.api import Result
    from fatsqsh.core.request import Answer


def check_format(output: Format, options: RequestOptions) -> None:
    """Refuse a cache path that the format `output` cannot print, before anything is built."""
    if output is Format.ENV:
        values = read_flags_and_variables(CacheOptions, {"cache_dir": options.get("cache_dir")})
        _check_one_line(settings_from(values).cache_dir)


def print_result(result: Result, output: Format, strict: bool, with_job: bool = False) -> int:
    """Print the result in the format `output`, and return the exit status."""
    status = report_fallback(result, strict)
    job = {}
    if with_job:
        job = _job_fields(result.job_id)
    variables = result.variables()
    for name, value in job.items():
        variables[f"FATSQSH_{name.upper()}"] = value

    if output is Format.JSON:
        print(json.dumps({**_result_fields(result), **job, **_step_fields(result)}))
    elif output is Format.ENV:
        _check_one_line(result.image)
        for name, value in variables.items():
            print(f"{name}={value}")
    else:
        for name, value in variables.items():
            print(f"export {name}={shlex.quote(value)}")
        if status:
            print(f"(exit {status})")
    return status


def report_fallback(result: Result | Answer, strict: bool, for_job: bool = False) -> int:
    """Explain a fallback on standard error, and return the exit status.

    With `for_job`, we are about to start the job ourselves, which a failed recipe rules out.
    """
    context.listener().close()
    failure = result.failure
    if failure is None:
        return int(strict and not result.is_baked)
    if failure.cause is Cause.NOT_LIVE:
        raise CannotBeLive(str(failure))
    is_fatal = strict or (for_job and failure.is_of_the_recipe)
    if is_fatal:
        say_failure(failure, "error")
    else:
        say_failure(failure, "falling back" if for_job else "falling back to the base image")
    if failure.is_of_the_recipe or failure.cause is Cause.SECRET:
        say("fatsqsh: for a shell in the failed build, give `fatsqsh debug` the same request")
    return int(is_fatal)


def print_refusal(output: str, failure: Failure, status: int) -> None:
    """Print an error result, which clears any inherited variables and makes `eval` fail."""
    if output == Format.JSON:
        nothing = {"status": "error", "key": None, "image": None, "skip_install": False}
        print(json.dumps({**nothing, "reason": str(failure), "cause": failure.cause}))
    elif output == Format.ENV:
        print("FATSQSH_IMAGE=\nSKIP_INSTALL=0\nFATSQSH_KEY=\nFATSQSH_STATUS=error")
    else:
        print("unset FATSQSH_IMAGE FATSQSH_KEY FATSQSH_STATUS FATSQSH_JOB_ID FATSQSH_DEPENDENCY")
        print(f"export SKIP_INSTALL=0\n(exit {status})")


def _check_one_line(path: str) -> None:
    if "\n" in path:
        raise UsageError("--format env cannot hold a path with a line break; use sh or json")


def _job_fields(job_id: str | None) -> dict[str, str]:
    if not job_id:
        return {"job_id": "", "dependency": ""}
    return {"job_id": job_id, "dependency": f"afterany:{job_id}"}


def _result_fields(result: Result) -> Mapping[str, object]:
    fields = {
        "status": result.status,
        "key": result.key,
        "image": result.image,
        "skip_install": result.skip_install,
        "layers": list(result.layers) or None,
        "reason": result.reason,
        "cause": result.cause,
        "log": result.log,
        "replaced": [asdict(one) for one in result.replaced] or None,
    }
    return {name: value for name, value in fields.items() if value is not None}


def _step_fields(result: Result) -> Mapping[str, object]:
    try:
        step = result.step(with_secrets=False)
    except Failure:
        # The inputs cannot be read. The image is still an answer, so this is no error.
        return {"srun_args": None, "env": None, "command": None}
    return {"srun_args": step.options, "env": step.variables, "command": step.command}
