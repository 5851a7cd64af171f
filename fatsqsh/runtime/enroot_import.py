"""Imports a registry image with `enroot import`."""

from __future__ import annotations

import re
import shutil
from pathlib import Path

from fatsqsh.guest.errors import Cause
from fatsqsh.guest.variables import passed_variables
from fatsqsh.model.references import DOCKER_HUB
from fatsqsh.runtime.mksquashfs import limits
from fatsqsh.runtime.protocol import Pull
from fatsqsh.runtime.registry_access import ACCESS_TOKEN, network_variables
from fatsqsh.runtime.site import enroot_setting
from fatsqsh.squashfs.options import LIKE_ENROOT
from fatsqsh.support import allocation, context, process


def pull(pull: Pull, output: Path, private: Path) -> None:
    """A further try with the same `private` finds the layers that are already there."""
    env = _import_environment(pull, private)
    _write_login(pull, private)
    uri = f"docker://{pull.image._replace(user='').for_pyxis()}"
    # `output` exists already, and Enroot refuses to overwrite a file.
    imported = private / "image.sqsh"
    imported.unlink(missing_ok=True)
    command = ["enroot", "import", "--arch", pull.arch, "-o", str(imported), uri]
    process.run(command, Cause.IMPORT, "enroot import", env)
    shutil.copyfile(imported, output)


def _write_login(pull: Pull, private: Path) -> None:
    credentials = private / ".credentials"
    curl_settings = private / ".curlrc"
    credentials.unlink(missing_ok=True)
    curl_settings.unlink(missing_ok=True)
    if not pull.login:
        return
    user, password = pull.login
    if user == ACCESS_TOKEN:
        # The registry then never asks Enroot to log in. curl keeps the header from other hosts.
        curl_settings.write_text(f"header = {_quoted(f'Authorization: Bearer {password}')}\n")
    else:
        credentials.write_text(_netrc(pull.image.host, user, password))


def _import_environment(pull: Pull, private: Path) -> dict[str, str]:
    env = passed_variables(context.environ(), ())
    for name, value in context.environ().items():
        if name.startswith("ENROOT_"):
            env[name] = value
    env |= network_variables()
    env |= private_paths(private)
    env |= {
        "HOME": str(private),
        "ENROOT_CONFIG_PATH": str(private),
        "ENROOT_MAX_PROCESSORS": str(allocation.cpus()),
        "ENROOT_SQUASH_OPTIONS": _squash_options(),
        "ENROOT_ALLOW_HTTP": "no",
    }
    if pull.plain_http:
        env["ENROOT_ALLOW_HTTP"] = "yes"
    return env


def _squash_options() -> str:
    """The site's options for mksquashfs, kept within this job's CPUs and memory."""
    options = enroot_setting("ENROOT_SQUASH_OPTIONS")
    if not options:
        options = " ".join([*LIKE_ENROOT, "-exit-on-error"])
    if "-mem" in options:
        return options
    return " ".join([options, *limits()])


def private_paths(private: Path) -> dict[str, str]:
    """A compute node may lack the caller's XDG_RUNTIME_DIR, and its home may be read-only."""
    variables = {}
    for kind in ("runtime", "cache", "data", "temp"):
        (private / kind).mkdir(exist_ok=True)
        variables[f"ENROOT_{kind.upper()}_PATH"] = str(private / kind)
    return variables


def _netrc(registry: str, user: str, password: str) -> str:
    """Enroot's credentials file, which it hands to curl."""
    host, _, _ = registry.partition(":")
    machines = [f"machine {host}"]
    if host == DOCKER_HUB:
        machines.append("machine auth.docker.io")
    # The token service needs the login too, and its host may not be the registry's.
    machines.append("default")
    login = f"login {user} password {_netrc_word(password)}"
    return "".join(f"{machine} {login}\n" for machine in machines)


def _netrc_word(text: str) -> str:
    """Quoted only where it must be, since curl before 7.84 reads no quotes.

    A leading $ needs them because Enroot would expand it.
    """
    if not re.search(r'\s|^[$"]', text):
        return text
    return _quoted(text)


def _quoted(text: str) -> str:
    escaped = text.replace("\\", "\\\\").replace('"', '\\"').replace("\n", "\\n")
    return f'"{escaped}"'
