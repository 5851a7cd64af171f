"""The shell script that a job sources in its container: it checks the image, and sets [job-env]."""

from __future__ import annotations

import re
from collections.abc import Mapping
from pathlib import Path
from shlex import quote

from fatsqsh.core.constants import (
    BAKED_SOURCE,
    MARKER,
    UNMOUNTED_MARK,
    UV_ENVIRONMENT,
    is_under_tmp,
)
from fatsqsh.core.errors import UsageError
from fatsqsh.core.process import fits_one_variable
from fatsqsh.core.recipe import PLACEHOLDER, PLACEHOLDERS
from fatsqsh.core.request import Request

# An image sets PYTHONNOUSERSITE itself. The script does too, for a stored image that lacks it.
_SCRIPT = """\
# The job script of fatsqsh key {key}. Source it in the job's container.
fatsqsh_start() {{
    if ! {{ [ -r {marker} ] && read -r fatsqsh_marker <{marker} && [ "$fatsqsh_marker" = {key} ]; }}
    then
        echo 'fatsqsh: this container does not hold the image {key}, and this script installs' \\
            'nothing; start the job with `fatsqsh srun` or `fatsqsh enter`, or run your own' \\
            'install where SKIP_INSTALL is 0' >&2
        return 1
    fi
    unset fatsqsh_marker
    export PYTHONNOUSERSITE="${{PYTHONNOUSERSITE-1}}"
{lines}}}
fatsqsh_start
"""

_LIVE = """\
    if [ -e {mark} ]; then
        printf '%s\\n' {problem} >&2
        return 1
    fi
"""
# With these variables, `uv run` uses the baked packages, and neither makes nor changes a .venv.
_FOR_UV = f"""\
    if [ -d {UV_ENVIRONMENT} ]; then
        export UV_PROJECT_ENVIRONMENT="${{UV_PROJECT_ENVIRONMENT:-{UV_ENVIRONMENT}}}"
        export UV_NO_SYNC="${{UV_NO_SYNC:-1}}" UV_PYTHON_DOWNLOADS="${{UV_PYTHON_DOWNLOADS:-never}}"
    fi
"""
# A site's TMPDIR is a directory of the host, which a job cannot make in a read-only image.
_FOR_TMPDIR = '    [ -w "${TMPDIR:-/tmp}" ] || export TMPDIR=/tmp\n'


def job_script(request: Request, home: str = "") -> str:
    """Shell text that fails on any image but the request's."""
    job = request.job
    lines = _for_hidden_source(request) + _for_live_checkout(request)
    if request.is_live or (job and (request.installed_checkout or request.has_tarball)):
        lines += _FOR_UV
    if home:
        lines += f"    export HOME={quote(home)}\n"
    if job:
        lines += _FOR_TMPDIR
    lines += _exports(request.recipe.job_env)
    for name, value in job.variables.items() if job else ():
        lines += f"    export {name}={quote(value)}\n"
    return _SCRIPT.format(key=request.key, marker=MARKER, lines=lines)


def require_short(script: str) -> str:
    if not fits_one_variable(script):
        limit = "a job's script must fit one variable of 120 kB"
        raise UsageError(f"[job-env] or --env is too long: {limit}")
    return script


def guest_program(name: str) -> str:
    """Shell words that run a module of guest/ on the image's Python."""
    text = (Path(__file__).parents[1] / "guest" / name).read_text()
    return f"python3 -I -S -B -c {quote(text)}"


def _for_hidden_source(request: Request) -> str:
    source_dir = request.recipe.install.source_dir
    if not is_under_tmp(source_dir):
        return ""
    return f"    {guest_program('show_source.py')} {BAKED_SOURCE} {quote(source_dir)} || return\n"


def _for_live_checkout(request: Request) -> str:
    if not request.is_live:
        return ""
    source_dir = request.recipe.install.source_dir
    problem = f"fatsqsh: this image is for --live; mount the checkout over {source_dir}"
    return _LIVE.format(mark=quote(f"{source_dir}/{UNMOUNTED_MARK}"), problem=quote(problem))


def _exports(job_env: Mapping[str, str]) -> str:
    """Set the variables of [job-env], and make the directories that are for one job or rank."""
    lines = []
    for name, value in job_env.items():
        lines.append(f"export {name}={_shell_word(value)}")
        if not (PLACEHOLDER.search(value) and value.startswith("/") and ":" not in value):
            continue
        if name.endswith("FILE") or re.search(r"\.[A-Za-z]\w*$", value):
            lines.append(f'mkdir -p "${{{name}%/*}}/" || :')
        else:
            lines.append(f'mkdir -p "${name}/" || :')
    return "".join(f"    {line}\n" for line in lines)


def _shell_word(value: str) -> str:
    """Quote `value` for the shell, so that only its placeholders are expanded."""
    word = ""
    for index, piece in enumerate(PLACEHOLDER.split(value)):
        is_placeholder = index % 2 == 1
        word += f'"{PLACEHOLDERS[piece]}"' if is_placeholder else quote(piece)
    return word
