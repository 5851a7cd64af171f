"""Turns a request into the program that installs it, for the build and for a job's shell alike."""

import json
import re
from importlib.resources import files
from shlex import quote
from typing import Any

from fatsqsh.guest.common import MARKER, is_hidden
from fatsqsh.model.recipe import PLACEHOLDER, PLACEHOLDERS
from fatsqsh.model.request import Request

_MODULES = (
    "errors",
    "common",
    "variables",
    "compressed",
    "unpack",
    "requirements",
    "plan",
    "packages",
    "install",
)
_IMPORT = re.compile(
    r"^from (fatsqsh\.guest\.\w+|__future__) import (\([^)]*\)|.*)\n", re.MULTILINE
)


def build_program() -> str:
    return _program("build_main()", "build")


def order(request: Request) -> dict[str, Any]:
    """What the guest program needs to know. It never includes the tarball's address."""
    return {
        "key": request.key,
        "recipe": request.recipe.install,
        "sha256": request.sha256,
        "max_size": request.settings.max_unpacked_size,
        "max_members": request.settings.max_members,
    }


def install_script(request: Request) -> str:
    """Shell text to source in the job's container. Its status is that of the install."""
    program = _program(f"job_main(json.loads({json.dumps(order(request))!r}))", "download", "job")
    # A source tree under /tmp has to be copied in even when nothing is installed.
    needed = (
        "true" if is_hidden(request.recipe.install["source-dir"]) else '[ "$fatsqsh_baked" = 0 ]'
    )
    job_env = "".join(_export(name, value) for name, value in request.recipe.job_env.items())
    return f"""\
# The install script of fatsqsh key {request.key}. Source it in the job's container.
fatsqsh_install() {{
    fatsqsh_baked=0
    if [ "${{SKIP_INSTALL:-0}}" = 1 ] && [ -r {MARKER} ] && read -r fatsqsh_marker <{MARKER} &&
        [ "$fatsqsh_marker" = {request.key} ]; then
        fatsqsh_baked=1
    fi
    if {needed}; then
        if ! command -v python3 >/dev/null; then
            echo 'fatsqsh: the image has no python3 on its PATH; use a base with Python 3.8 or later' >&2
            return 1
        fi
        FATSQSH_TARBALL="${{FATSQSH_TARBALL:-}}" python3 -I -B - "$fatsqsh_baked" >&2 <<'FATSQSH_PYTHON' || return 1
{program}FATSQSH_PYTHON
    fi
    unset fatsqsh_baked fatsqsh_marker
{job_env}}}
fatsqsh_install
"""


def _program(call: str, *modules: str) -> str:
    """The guest package as one file."""
    sources = [
        files("fatsqsh.guest").joinpath(f"{name}.py").read_text("utf-8")
        for name in (*_MODULES, *modules)
    ]
    return "\n".join(
        [
            "from __future__ import annotations",
            *(_IMPORT.sub("", text) for text in sources),
            call,
            "",
        ]
    )


def _export(name: str, value: str) -> str:
    """Set one variable of [job-env], and make the directory that it names for this job or rank."""
    pieces = PLACEHOLDER.split(value)
    word = "".join(
        f'"{PLACEHOLDERS[piece]}"' if index % 2 else quote(piece)
        for index, piece in enumerate(pieces)
    )
    line = f"    export {name}={word}\n"
    if len(pieces) > 1 and value.startswith("/") and ":" not in value:
        is_file = name.endswith("FILE") or re.search(r"\.[A-Za-z]\w*$", value)
        line += f'    mkdir -p "${{{name}{"%/*" if is_file else ""}}}/" || :\n'
    return line
