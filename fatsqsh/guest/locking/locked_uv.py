"""Sets uv up to follow a lock: with the project's settings, and on the job's Python.

A lock gives the URL of each file. So the caller's mirrors serve only what building a package
requires, and lend their logins to the lock's URLs on the same host.
"""

from __future__ import annotations

from typing import Mapping, Sequence
from urllib.parse import urlsplit

from fatsqsh.guest.installing.installer import Installer
from fatsqsh.guest.installing.uv import is_on, pip_settings, split_index, uv_variables
from fatsqsh.guest.locking.lock_file import Lock, uv_settings
from fatsqsh.guest.trouble import Trouble
from fatsqsh.guest.workspace import NetworkError, Program, Workspace

# An image may set these for its own use of uv. They contradict the lock, or our arguments.
_IGNORED = ("UV_CONSTRAINT", "UV_OVERRIDE", "UV_FROZEN", "UV_LOCKED", "UV_MANAGED_PYTHON")


class LockedUv:
    def __init__(self, workspace: Workspace, lock: Lock) -> None:
        self.lock = lock
        self.directory = workspace.source_dir / lock.project
        self.settings = uv_settings(workspace.source_dir / lock.root)
        self.installer = Installer(workspace, may_fetch_uv=False)
        versions = str(self.settings.get("required-version", ""))
        if versions[:1].isdigit():
            versions = f"=={versions}"
        self.path = self.installer.require_uv(versions)
        self.pip_settings = pip_settings(self.installer.python, workspace.env)
        self.env = {
            **uv_variables(self.pip_settings),
            **workspace.env,
            "UV_PYTHON": self.installer.python.executable,
            "UV_PYTHON_DOWNLOADS": "never",
        }
        for name in _IGNORED:
            self.env.pop(name, None)
        self.mirror = _take(self.env, "UV_DEFAULT_INDEX", "UV_INDEX_URL")[:1]
        self.others = _take(self.env, "UV_INDEX", "UV_EXTRA_INDEX_URL")

    def install(self, arguments: Sequence[str]) -> None:
        command = [self.path, *arguments]
        if is_on(self.pip_settings, "no-index") and "--no-index" not in arguments:
            command.append("--no-index")
        try:
            self.installer.run(Program("uv", command, self._install_env(), self.directory))
        except NetworkError as error:
            if error.trouble is not Trouble.UNAVAILABLE:
                raise
            advice = "where only a mirror can be reached, make the lock against that mirror"
            message = f"uv could not get what {self.lock.path} names ({advice})"
            raise NetworkError(message, error.trouble) from None

    def check_env(self) -> dict[str, str]:
        """uv takes a lock for out of date unless each of the lock's indexes is configured.

        They are put after the mirrors, so that a build requirement is not sought there first.
        """
        declared = [str(index.get("url")).rstrip("/") for index in self._declared()]
        locked = [url for url in self.lock.indexes if url.rstrip("/") not in declared]
        indexes = self._unnamed([*self.others, *self.mirror, *locked])
        return {**self.env, "UV_INDEX": " ".join(indexes)}

    def _install_env(self) -> dict[str, str]:
        """The mirror replaces uv's default index, but not one that the project chose."""
        env = dict(self.env)
        others = list(self.others)
        if "index-url" in self.settings or any(one.get("default") for one in self._declared()):
            others += [one for one in self.mirror if urlsplit(split_index(one)[1]).username]
        elif self.mirror:
            env["UV_DEFAULT_INDEX"] = self._unnamed(self.mirror)[0]
        env["UV_INDEX"] = " ".join(self._unnamed(others))
        return env

    def _declared(self) -> list[Mapping[str, object]]:
        return [index for index in self.settings.get("index", ()) if isinstance(index, dict)]

    def _unnamed(self, indexes: Sequence[str]) -> list[str]:
        """Under the name of one of the project's indexes, a caller's would take its place."""
        taken = [index.get("name") for index in self._declared()]
        result = []
        for index in indexes:
            name, url = split_index(index)
            result.append(url if name in taken else index)
        return result


def _take(env: dict[str, str], *names: str) -> list[str]:
    words = []
    for name in names:
        words += env.pop(name, "").split()
    return words
