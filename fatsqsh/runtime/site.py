"""Reads the site's Enroot settings, for the few that fatsqsh must follow itself."""

from __future__ import annotations

import re
from contextlib import suppress
from pathlib import Path

from fatsqsh.support import context, process


def enroot_setting(name: str) -> str:
    """As Enroot has it: from the environment, else from the first configuration file that sets it."""
    if value := context.environ().get(name):
        return value
    if not (program := process.which("enroot")):
        return ""
    with suppress(OSError):
        match = re.search(
            r'^config::init "(.*)"', Path(program).read_text(errors="replace"), re.MULTILINE
        )
        main = match[1] if match else "/etc/enroot/enroot.conf"
        for file in [Path(main), *sorted(Path(f"{main}.d").glob("*.conf"))]:
            if match := re.search(rf"^\s*{name}[ \t=]+(.*)", file.read_text(), re.MULTILINE):
                return process.capture(
                    ["bash"], context.environ(), f"echo {match[1]}"
                ).stdout.strip()
    return ""


def is_on(setting: str) -> bool:
    return setting.lower() not in ("", "n", "no", "f", "false")
