"""The shell script that a job sources in its container: it installs unless the image is baked."""

from __future__ import annotations

import base64
import re
from collections.abc import Mapping
from functools import cache
from shlex import quote
from typing import TYPE_CHECKING

from fatsqsh.core.recipe import PLACEHOLDER, PLACEHOLDERS
from fatsqsh.core.request import Request
from fatsqsh.portable.constants import (
    MARKER,
    UNMOUNTED_MARK,
    UV_ENVIRONMENT,
    WRITABLE_FLAGS,
    is_hidden,
)

if TYPE_CHECKING:
    from fatsqsh.portable.exchange import JobCheckout


# An image sets PYTHONNOUSERSITE itself. The script does too, for a stored image that lacks it.
_SCRIPT = """\
# The install script of fatsqsh key {key}. Source it in the job's container.
fatsqsh_install() {{
    fatsqsh_baked=0
    if [ -r {marker} ] && read -r fatsqsh_marker <{marker} &&
        [ "$fatsqsh_marker" = {key} ]; then
        fatsqsh_baked=1
    fi
    if {condition}; then
{install}
    fi
    unset fatsqsh_baked fatsqsh_marker
    export PYTHONNOUSERSITE="${{PYTHONNOUSERSITE-1}}"
{job_env}}}
fatsqsh_install
"""
_NOT_BAKED = '[ "$fatsqsh_baked" = 0 ]'

_INSTALL = """\
        if ! command -v python3 >/dev/null; then
            echo 'fatsqsh: the image has no python3 on its PATH; it needs Python 3.8 or later' >&2
            return 1
        fi
        if [ "$fatsqsh_baked" = 0 ] && [ ! -w / ]; then
            echo "fatsqsh: cannot install: the container's root is read-only; pass {flags}" >&2
            return 1
        fi
        fatsqsh_guest() {{
            FATSQSH_TARBALL="${{FATSQSH_TARBALL:-}}" \\
                python3 -I -S -B -X utf8 - "$fatsqsh_baked" 3>&1 >&2 <<'FATSQSH_PYTHON'
import base64, pickle, sys, tempfile, zipfile
try:
    import bz2
except ImportError:
    sys.exit("fatsqsh: the image's python3 has no bz2 module; use a base whose Python has it")
def decode(text):
    return bz2.decompress(base64.b85decode("".join(text.split())))
parts = decode('''
{archive}''').split(bytes(1))
file = tempfile.TemporaryFile()
with zipfile.ZipFile(file, "w") as modules:
    for name, text in zip(parts[::2], parts[1::2]):
        modules.writestr(name.decode(), text)
file.seek(0)
archive = file.read()
sys.path.insert(0, "/proc/self/fd/%d" % file.fileno())
from fatsqsh.guest.job import main
main(pickle.loads(decode('''
{request}''')), archive, is_baked=sys.argv[1] == "1")
FATSQSH_PYTHON
        }}
        fatsqsh_changes=$(fatsqsh_guest) || return 1
        eval "$fatsqsh_changes"
        unset -f fatsqsh_guest
        unset fatsqsh_changes"""

# With these variables, `uv run` uses the baked packages, and neither makes nor changes a .venv.
_LIVE = """\
    if [ -e {mark} ]; then
        printf '%s\\n' {problem} >&2
        return 1
    fi
    export UV_PROJECT_ENVIRONMENT="${{UV_PROJECT_ENVIRONMENT:-{environment}}}"
    export UV_NO_SYNC="${{UV_NO_SYNC:-1}}" UV_PYTHON_DOWNLOADS="${{UV_PYTHON_DOWNLOADS:-never}}"
"""
_WRONG_IMAGE = """\
        echo 'fatsqsh: this container does not hold the image that fatsqsh answered with' >&2
        return 1"""


def install_script(request: Request, checkout: JobCheckout | None = None) -> str:
    """Shell text for any image, baked or not. Its status is that of the install."""
    condition = _NOT_BAKED
    if is_hidden(request.recipe.install.source_dir):
        # A source tree under /tmp has to be put in place even when nothing is installed.
        condition = "true"
    return _script(request, condition, _install(request, checkout))


def job_script(request: Request, baked: bool, checkout: JobCheckout | None = None) -> str:
    """The install script for a known image. For a baked image it is only a few lines."""
    if baked and not is_hidden(request.recipe.install.source_dir):
        return _script(request, _NOT_BAKED, _WRONG_IMAGE)
    return install_script(request, checkout)


def _script(request: Request, condition: str, install: str) -> str:
    return _SCRIPT.format(
        key=request.key,
        marker=MARKER,
        condition=condition,
        install=install,
        job_env=_for_live_checkout(request) + _exports(request.recipe.job_env),
    )


def _for_live_checkout(request: Request) -> str:
    if not request.is_live:
        return ""
    source_dir = request.recipe.install.source_dir
    problem = f"fatsqsh: this image is for --live; mount the checkout over {source_dir}"
    return _LIVE.format(
        mark=quote(f"{source_dir}/{UNMOUNTED_MARK}"),
        problem=quote(problem),
        environment=UV_ENVIRONMENT,
    )


def _install(request: Request, checkout: JobCheckout | None) -> str:
    # Imported late, so that a cache hit does not pay for loading these modules.
    from fatsqsh.container.seccomp import pretend_filter
    from fatsqsh.container.site import uses_login_shell
    from fatsqsh.portable.exchange import JobRequest, dump_request

    job_request = JobRequest(
        key=request.key,
        install=request.recipe.install,
        sha256=request.sha256,
        max_unpacked_size=request.settings.max_unpacked_size,
        max_members=request.settings.max_members,
        login_shell=uses_login_shell(),
        has_tarball=request.tarball is not None,
        checkout=checkout,
        seccomp_filter=pretend_filter(request.arch),
    )
    return _INSTALL.format(
        flags=WRITABLE_FLAGS,
        archive=encoded_guest(),
        request=_encode(dump_request(job_request)),
    )


@cache
def encoded_guest() -> str:
    """The guest's code as the script carries it. It is the same for every request."""
    from fatsqsh.container.guest_archive import job_modules, shrink

    return _encode(shrink(job_modules()))


def _encode(data: bytes) -> str:
    """Compress to Base85, which is compact and has no quote or backslash to escape."""
    import bz2  # imported late, so that a cache hit does not pay for loading it

    text = base64.b85encode(bz2.compress(data)).decode()
    return "\n".join(text[start : start + 1000] for start in range(0, len(text), 1000))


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
