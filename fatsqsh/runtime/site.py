"""Reads the site's Enroot settings, for the few that fatsqsh must follow itself."""

from __future__ import annotations

import os
import re
from contextlib import suppress
from pathlib import Path

from fatsqsh.support import context, process


def enroot_setting(name: str) -> str:
    """As Enroot has it: from the environment, else from the first file that sets it."""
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
    for directory in _configuration_directories():
        for file in sorted(directory.glob("environ.d/*.env")):
            with suppress(OSError):
                variables.update(_read_variables(file))
    return variables


def _configuration_directories() -> list[Path]:
    environ = context.environ()
    files = _configuration_files()
    site = enroot_setting("ENROOT_SYSCONF_PATH")
    if files and not site:
        site = str(files[0].parent)
    user = enroot_setting("ENROOT_CONFIG_PATH")
    if files and not user:
        home = environ.get("XDG_CONFIG_HOME") or f"{environ.get('HOME', '')}/.config"
        user = f"{home}/enroot"
    return [Path(path) for path in (site, user) if path and os.access(path, os.X_OK)]


def _read_variables(file: Path) -> dict[str, str]:
    """Enroot replaces ${NAME} by the caller's value, and strips one pair of quotes."""
    text = os.fsdecode(file.read_bytes())
    text = re.sub(r"\$\{(\w+)\}", lambda match: context.environ().get(match[1], ""), text)
    variables = {}
    for name, value in re.findall(r"^[ \t]*(\w+)=(.*)", text, re.MULTILINE):
        variables[name] = re.sub(r"""^["'](.*)["']\s*$""", r"\1", value)
    return variables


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
