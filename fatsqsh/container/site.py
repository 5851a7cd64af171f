"""What a container gets from the host: the site's Enroot settings, mirrors and certificates."""

from __future__ import annotations

import os
import re
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from fatsqsh.core import context, process
from fatsqsh.core.causes import Cause
from fatsqsh.core.constants import HOST_MOUNT_DIR
from fatsqsh.core.context import hide_passwords
from fatsqsh.core.errors import Failure
from fatsqsh.core.job_setup import Mount
from fatsqsh.core.passed_variables import (
    CERTIFICATES,
    CHOOSE_PACKAGES,
    CONNECTION,
    PROXIES,
    passed_variables,
    replace_paths,
)
from fatsqsh.core.variables import Variable, default_user_directory, environ_d

# User names that mark a login's password as a token. The first is Docker's own convention.
IDENTITY_TOKEN = "<token>"  # long-lived; exchanged for an access token
ACCESS_TOKEN = "<access-token>"

_IN_ENROOT_CONF = (
    "SSL_CERT_FILE",
    "SSL_CERT_DIR",
    "http_proxy",
    "https_proxy",
    "all_proxy",
    "no_proxy",
)


def enroot_setting(name: str) -> str:
    """An Enroot option, read as Enroot does: from the environment, else the first file with it."""
    value = context.environ().get(name)
    if value:
        return value
    with suppress(OSError):
        for file in _configuration_files():
            match = re.search(rf"^\s*{name}[ \t=]+(.*)", file.read_text(), re.MULTILINE)
            if match:
                return _expand(match[1])
    return ""


def uses_login_shell() -> bool:
    return is_on(enroot_setting("ENROOT_LOGIN_SHELL") or "yes")


def site_variables() -> dict[str, str]:
    """What the files in the site's and the user's environ.d give every container."""
    variables = {}
    for directory in configuration_directories():
        variables.update(environ_d(directory))
    return variables


def configuration_directories() -> list[Path]:
    files = _configuration_files()
    site = enroot_setting("ENROOT_SYSCONF_PATH")
    if files and not site:
        site = str(files[0].parent)
    user = enroot_setting("ENROOT_CONFIG_PATH")
    if files and not user:
        user = default_user_directory()
    return [Path(path) for path in (site, user) if path and os.access(path, os.X_OK)]


def _configuration_files() -> list[Path]:
    program = process.which("enroot")
    if not program:
        return []
    # `enroot` is a shell script, into which its installation writes the main file's path.
    script = Path(program).read_text(errors="replace")
    match = re.search(r'^config::init "(.*)"', script, re.MULTILINE)
    main = "/etc/enroot/enroot.conf"
    if match:
        main = match[1]
    return [Path(main), *sorted(Path(f"{main}.d").glob("*.conf"))]


def _expand(value: str) -> str:
    """Enroot lets bash expand a value, which may hold variables and commands such as $(id -u)."""
    return process.capture(["bash"], context.environ(), f"echo {value}").stdout.strip()


def is_on(setting: str) -> bool:
    return setting.lower() not in ("", "n", "no", "f", "false")


def unshares_pids() -> bool:
    return is_on(enroot_setting("ENROOT_UNSHARE_PID"))


def network_variables() -> dict[str, str]:
    """The caller's proxies and certificates, and those that the site gives Enroot."""
    variables = {name: context.environ().get(name, "") for name in (*CERTIFICATES, *PROXIES)}
    for name in _IN_ENROOT_CONF:
        variables[name] = enroot_setting(name)
    for name in PROXIES:
        hide_passwords(variables[name])
    return {name: value for name, value in variables.items() if value}


def installer_variables(names: Collection[str], keyed: Sequence[Variable]) -> dict[str, str]:
    """The site's variables, overridden by the caller's. Of those in the key, its values count."""
    callers = {**context.environ(), **{variable.name: variable.value for variable in keyed}}
    return passed_variables(site_variables(), names) | passed_variables(callers, names)


def require_all_in_the_key(names: Collection[str], keyed: Sequence[Variable]) -> None:
    """A key does not read enroot.conf, and so misses a user's environ.d that only it names."""
    directory = enroot_setting("ENROOT_CONFIG_PATH")
    given = environ_d(Path(directory)) if directory else {}
    in_the_key = {variable.name for variable in keyed if variable.value}
    for name in {*CHOOSE_PACKAGES, *names}.difference(CONNECTION, in_the_key):
        if given.get(name):
            problem = f"{directory}/environ.d sets {name}, where the key cannot see it"
            raise Failure(Cause.RUNTIME, f"{problem}; export ENROOT_CONFIG_PATH={directory}")


def mount_variables(
    variables: Mapping[str, str], directory: str
) -> tuple[dict[str, str], list[Mount]]:
    """The variables, with each host path replaced by a mount under `directory`, and the mounts."""
    mounts: list[Mount] = []

    def mount(path: str) -> str:
        mounts.append(Mount(os.path.realpath(path), f"{directory}/host-{len(mounts)}"))
        return mounts[-1].target

    return replace_paths(variables, mount), mounts


def host_uv() -> list[Mount]:
    """uv is one self-contained file, so mounting it saves the container a download."""
    program = process.which("uv")
    if program is None:
        return []
    return [Mount(os.path.realpath(program), f"{HOST_MOUNT_DIR}/uv")]
