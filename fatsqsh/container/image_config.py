"""An image's variables, directory and entry point, in the files where Enroot keeps them."""

from __future__ import annotations

import os
import re
import shlex
from collections.abc import Mapping
from typing import NamedTuple

from fatsqsh.squashfs.image import Image
from fatsqsh.squashfs.reader import read_file, read_node
from fatsqsh.squashfs.tree import FILE

DEFAULT_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
# Enroot replaces each ${NAME} in /etc/environment. This one is never set, and splits up any other.
NOTHING = "${FATSQSH_NOTHING}"

_QUOTED = re.compile(r"""["'](.*)["']\s*""")  # Enroot strips such a pair, and then another
_JOB_VARIABLES = re.compile(r"(?ms)^if false; then$.*?^fi$")  # see core/job_variables.py


class ImageConfig(NamedTuple):
    env: Mapping[str, str] = {}
    directory: str = "/"
    # These two are words that are quoted for a shell.
    entrypoint: str = ""
    command: str = ""
    # These two serve only a Dockerfile's RUN, and an import does not keep them.
    user: str = ""
    shell: tuple[str, ...] = ("/bin/sh", "-c")

    def environment_text(self) -> str:
        lines = []
        for name, value in self.env.items():
            value = value.replace("${", f"${NOTHING}{{")
            if _QUOTED.fullmatch(value) or value != value.strip():
                value = f'""{value}""'
            lines.append(f"{name}={value}\n")
        return "".join(lines)

    def rc_text(self) -> str:
        """The script that starts a container. pyxis overwrites rc.local to skip the entry point."""
        command = self.command if self.command or self.entrypoint else "/bin/sh"
        directory = shlex.quote(self.directory)
        lines = [
            f"mkdir -p {directory} 2>/dev/null",
            f"cd {directory} || exit",
            "[ ! -s /etc/rc.local ] || . /etc/rc.local",
            f'[ "$#" -gt 0 ] || set -- {command}',
            f'exec {self.entrypoint} "$@"',
        ]
        return "".join(f"{line}\n" for line in lines)


def read_config(image: Image) -> ImageConfig:
    """It reads the /etc/rc of Enroot's import, and ours."""
    env = {"PATH": DEFAULT_PATH}
    environment = _JOB_VARIABLES.sub("", _text_in(image, b"etc/environment"))
    for name, value in re.findall(r"(?m)^[ \t]*([A-Za-z_]\w*)=(.*)", environment):
        env[name] = _unquoted(_unquoted(value)).replace(NOTHING, "")
    config = ImageConfig(env)
    rc = _text_in(image, b"etc/rc")
    if directory := re.search(r"""(?m)^cd (?:"(/.*)"|'(/.*)'|(/\S*)) (?:&&|\|\|)""", rc):
        config = config._replace(directory=next(filter(None, directory.groups())))
    if exec_line := re.search(r'(?m)^\s*exec +(.*?) *"\$@"$', rc):
        entrypoint = exec_line[1]
        command = re.search(rf"(?:\|\| set --|\nelse\s+exec +{re.escape(entrypoint)}) *(.*)", rc)
        config = config._replace(entrypoint=entrypoint, command=command[1] if command else "")
    return config


def _unquoted(value: str) -> str:
    quoted = _QUOTED.fullmatch(value)
    return quoted[1] if quoted else value


def _text_in(image: Image, path: bytes) -> str:
    node = read_node(image, path)
    return os.fsdecode(read_file(image, node)) if node and node.kind == FILE else ""
