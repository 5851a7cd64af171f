"""Learns from the installer which packages a step's requirements come to."""

from __future__ import annotations

import hashlib
import io
import json
import re
import sys
from contextlib import redirect_stdout, suppress
from pathlib import Path
from typing import Any, NamedTuple

from packaging.utils import canonicalize_name
from packaging.version import InvalidVersion, Version

from fatsqsh.guest.common import HOST_MOUNT_DIR
from fatsqsh.guest.installing.dependencies import InstallRequirements, plan_calls
from fatsqsh.guest.installing.installer import Installer
from fatsqsh.guest.resolved import Resolved
from fatsqsh.guest.workspace import Workspace

PIP_CACHE = f"{HOST_MOUNT_DIR}/pip-cache"

_FIRST_PIP_THAT_REPORTS = Version("22.2")
_ADDED_BY_UV = re.compile(r"^ [+~] ([\w.-]+)(?:==(\S+))?(.*)$", re.MULTILINE)
# These change what is chosen, and no more. Any other option may change where or how it is put.
_CHOOSING_OPTION = re.compile(
    r"--(pre|no-deps|no-index|(extra-)?index-url|trusted-host|(only|no|prefer)-binary"
    r"|no-build-isolation|no-cache-dir|config-settings|upgrade|upgrade-strategy)(=.*)?|-[iCU]"
)


class Resolve(NamedTuple):
    """Installs nothing. Where the installer cannot say, `workspace.resolved` stays None."""

    requirements: InstallRequirements

    def perform(self, workspace: Workspace) -> None:
        _use_kept_wheels(workspace)
        if _can_tell(self.requirements, workspace):
            workspace.resolved = run_and_tell(self.requirements, workspace, "--dry-run")


class InstallAndTell(NamedTuple):
    """The step itself, which also tells what it installed if the installer can."""

    requirements: InstallRequirements

    def perform(self, workspace: Workspace) -> None:
        _use_kept_wheels(workspace)
        if _can_tell(self.requirements, workspace):
            workspace.resolved = run_and_tell(self.requirements, workspace)
        else:
            self.requirements.perform(workspace)


def _use_kept_wheels(workspace: Workspace) -> None:
    workspace.env.pop("PIP_NO_CACHE_DIR", None)
    workspace.env["PIP_CACHE_DIR"] = PIP_CACHE


def _can_tell(requirements: InstallRequirements, workspace: Workspace) -> bool:
    options = [word for word in requirements.args if word.startswith("-")]
    if not all(map(_CHOOSING_OPTION.fullmatch, options)):
        return False
    has_hashes = any(entry.directive.has_hash for entry in requirements.entries())
    if has_hashes and (requirements.wanted or len(plan_calls(requirements.groups)) > 1):
        return False
    installer = Installer(workspace)
    if installer.uv:
        # A dry run of uv checks no hashes, and does not say which packages it would compile.
        settings = " ".join([*options, *workspace.env]).lower().replace("_", "-")
        return not has_hashes and "no-build-isolation" not in settings
    pip = installer.python.distributions().get("pip")
    with suppress(InvalidVersion):
        return pip is not None and Version(pip.version) >= _FIRST_PIP_THAT_REPORTS
    return False


def run_and_tell(
    requirements: InstallRequirements, workspace: Workspace, *options: str
) -> list[Resolved] | None:
    """The packages that the installer adds. None if its account cannot be read."""
    requirements = requirements._replace(args=requirements.args + options)
    if Installer(workspace).uv:
        return _told_by_uv(requirements, workspace)
    report = workspace.scratch / "report.json"
    requirements._replace(args=(*requirements.args, "--report", str(report))).perform(workspace)
    try:
        return sorted(map(_from_pip, json.loads(report.read_text("utf-8"))["install"]))
    except (OSError, ValueError, KeyError):
        return None


def _from_pip(item: Any) -> Resolved:
    origin = item["download_info"]
    file_name = Path(origin["url"].partition("?")[0]).name
    digest = origin.get("archive_info", {}).get("hash")
    commit = origin.get("vcs_info", {}).get("commit_id")
    identity = json.dumps([file_name, digest, commit, item["is_direct"]])
    return Resolved(
        name=canonicalize_name(item["metadata"]["name"]),
        version=item["metadata"]["version"],
        file=hashlib.sha256(identity.encode()).hexdigest()[:12],
        is_requested=item["requested"],
        is_plain_wheel=file_name.endswith(".whl") and not item["is_direct"],
    )


def _told_by_uv(requirements: InstallRequirements, workspace: Workspace) -> list[Resolved] | None:
    """uv has no report, but lists its changes as it ends."""
    output = _Tee()
    with redirect_stdout(io.TextIOWrapper(output, "utf-8", write_through=True)):
        requirements.perform(workspace)
        text = output.getvalue().decode(errors="replace")
    packages = []
    for name, version, origin in _ADDED_BY_UV.findall(text):
        if origin.strip():  # a dry run gives no version for a URL
            packages.append(Resolved(canonicalize_name(name), is_plain_wheel=False))
        else:
            packages.append(Resolved(canonicalize_name(name), version))
    return sorted(packages) or None  # a quiet uv lists nothing


class _Tee(io.BytesIO):
    def __init__(self) -> None:
        super().__init__()
        self._output = sys.stdout.buffer

    def write(self, data: Any) -> int:
        self._output.write(data)
        self._output.flush()
        return super().write(data)
