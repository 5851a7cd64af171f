"""Reads the site's Enroot settings, for the few that fatsqsh must follow itself."""

from __future__ import annotations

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
