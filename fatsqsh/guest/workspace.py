"""The state that steps share: the source tree, scratch space, the environment and the results."""

from __future__ import annotations

import os
import re
from contextlib import suppress
from pathlib import Path
from typing import Mapping

from fatsqsh.core.build_records import Resolved
from fatsqsh.core.constants import DOWNLOADS, MOUNTED_TREE, NEVER_PASSED, UV_DOWNLOADS
from fatsqsh.core.install import Install
from fatsqsh.core.passed_variables import CERTIFICATES, INSTALLER_SETTINGS, move_passwords_to_netrc
from fatsqsh.guest.wheels import Wheel


class Workspace:
    def __init__(
        self, install: Install, scratch: Path, passed: Mapping[str, str], workers: int
    ) -> None:
        self.install = install
        self.tree = Path(MOUNTED_TREE)
        self.scratch = scratch
        self.workers = workers
        self.is_commit_step = False  # the running step is of Stage.COMMIT
        self.source_dir = Path(install.source_dir)
        self.env = _installer_environment(passed, scratch)
        # The versions that installed packages require of the source's wheels, such as app>=2. A
        # later commit can reuse the layer only if its wheels meet these bounds.
        self.version_bounds: list[str] = []
        self.project: Wheel | None = None  # the result of an AskBackend action
        self.resolved: list[Resolved] | None = None  # the packages that a step resolved to
        self.why_inexact = ""  # why an earlier layer could not be amended
        self.notes: list[str] = []  # for the user

    def write(self, name: str, text: str) -> Path:
        path = self.scratch / name
        path.parent.mkdir(exist_ok=True)
        path.write_text(text + "\n", "utf-8")
        return path


def _installer_environment(passed: Mapping[str, str], scratch: Path) -> dict[str, str]:
    names = ["PATH", "HOME", "LD_LIBRARY_PATH", "VIRTUAL_ENV", "CONDA_PREFIX"]
    with suppress(OSError):
        names += re.findall(
            r"^\s*(\w+)=", Path("/etc/environment").read_text("utf-8", "replace"), re.MULTILINE
        )
    env = {name: os.environ[name] for name in names if name in os.environ}
    # With BASH_ENV, every bash script runs the image's start-up, which may write per-host files.
    env.pop("BASH_ENV", None)
    env.update(passed)
    for name in CERTIFICATES:
        if name in env and not os.path.exists(env[name]):
            print(f"fatsqsh: {name} is not in the container; using the image's certificates")
            del env[name]
    (scratch / "tmp").mkdir(exist_ok=True)
    # apt cannot become its sandbox user where only one user is mapped.
    (scratch / "apt.conf").write_text('APT::Sandbox::User "root";\n')
    env.setdefault("APT_CONFIG", str(scratch / "apt.conf"))
    env.setdefault("LANG", "C.UTF-8")
    env.update(INSTALLER_SETTINGS)
    uv_cache = Path(DOWNLOADS, UV_DOWNLOADS) if os.path.isdir(DOWNLOADS) else scratch / "uv-cache"
    env.update(TMPDIR=str(scratch / "tmp"), UV_CACHE_DIR=str(uv_cache))
    move_passwords_to_netrc(env, scratch / "netrc")
    return {name: value for name, value in env.items() if not name.startswith(NEVER_PASSED)}
