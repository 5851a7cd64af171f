"""Installs packages into the job's Python, with pip or with uv set up to give what pip would."""

from __future__ import annotations

import configparser
import hashlib
import io
import json
import os
import pkgutil
import re
import shutil
import subprocess
import sys
from abc import ABC, abstractmethod
from contextlib import redirect_stdout, suppress
from pathlib import Path
from typing import Any, Callable, Mapping, Sequence

from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name
from packaging.version import InvalidVersion, Version

from fatsqsh.core.build_records import Resolved
from fatsqsh.core.causes import Cause, InstallError
from fatsqsh.core.constants import DOWNLOADS, HOST_MOUNT_DIR
from fatsqsh.core.install import InstallerName
from fatsqsh.guest.packages import (
    InstalledRecord,
    Python,
    ask_python,
    compile_sources,
    forget_queries,
    set_requested,
)
from fatsqsh.guest.placeholders import placeholders
from fatsqsh.guest.programs import LineOrigins, Program, run_with_retries
from fatsqsh.guest.requirements import Flag, RequirementLine
from fatsqsh.guest.wheels import Wheel
from fatsqsh.guest.workspace import Workspace

# Where a venv's base Python may have a pip: installed, or bundled for `ensurepip`.
_PIP_PLACES = (
    "lib/python{version}/site-packages/pip",
    "lib/python3/dist-packages/pip",
    "local/lib/python{version}/dist-packages/pip",
    "lib/python{version}/ensurepip/_bundled/pip-*.whl",
    "share/python-wheels/pip-*.whl",
)
_FIRST_PIP_THAT_REPORTS = Version("22.2")
_ADDED_BY_UV = re.compile(r"^ [+~] ([\w.-]+)(?:==(\S+))?(.*)$", re.MULTILINE)

_FETCHED_DIRECTORY = "uv"  # in scratch

# uv reads neither pip's variables nor its configuration files.
_UV_VARIABLES = {
    "index-url": "UV_INDEX_URL",
    "extra-index-url": "UV_EXTRA_INDEX_URL",
    "find-links": "UV_FIND_LINKS",
    "constraint": "UV_CONSTRAINT",
    "trusted-host": "UV_INSECURE_HOST",
    "cert": "SSL_CERT_FILE",
    "client-cert": "SSL_CLIENT_CERT",
    "build-constraint": "UV_BUILD_CONSTRAINT",
}
_UV_SWITCHES = {
    "no-index": "--no-index",
    "pre": "--prerelease=allow",
    "no-deps": "--no-deps",
    "require-hashes": "--require-hashes",
}
_PACKAGE_LISTS = ("no-binary", "only-binary")
# These pip settings do not change what is installed.
_WITHOUT_EFFECT = re.compile(
    r"(no-)?(cache-dir|color|input|compile|warn-.*|python-version-warning)|(default-)?timeout"
    r"|retries|user|quiet|verbose|log|progress-bar|break-system-packages|root-user-action"
    r"|disable-pip-version-check|config-file"
)
_TRUE = ("1", "true", "yes", "on")


class Installer(ABC):
    """What the steps need of pip or uv. Every difference between the two is in their classes."""

    refused_flags: tuple[Flag, ...] = ()  # requirements file options that the installer rejects
    keeps_equal_versions: bool  # skips a URL or wheel file if that version is installed
    sees_whole_search_path: bool  # sees packages outside the directory that it installs into

    def __init__(self, workspace: Workspace, python: Python) -> None:
        self.workspace = workspace
        self.python = python

    @abstractmethod
    def install_program(self) -> Program:
        """`pip install` or `uv pip install`, without any requirement."""

    @abstractmethod
    def can_report(self, options: Sequence[str], has_hashes: bool) -> bool:
        """Whether `report` would name exactly the packages that a real install adds."""

    @abstractmethod
    def report(self, install: Callable[..., None]) -> list[Resolved] | None:
        """Call `install` with any further options, and return the packages that it added."""

    @abstractmethod
    def unzip_options(self, cache_dir: Path) -> list[str]:
        """Options for installing wheel files. The caller removes `cache_dir` from the image."""

    def install(
        self,
        arguments: Sequence[str],
        directory: Path,
        provided: Sequence[Wheel] = (),
        line_origins: LineOrigins | None = None,
    ) -> set[InstalledRecord]:
        """`pip install`, treating the `provided` wheels as installed. Returns the new records."""
        program = self.install_program()
        command = [*program.command, *arguments]
        program = program._replace(command=command, directory=directory, line_origins=line_origins)
        return self.run(program, provided)

    def run(self, program: Program, provided: Sequence[Wheel] = ()) -> set[InstalledRecord]:
        """Run an install command, then compile the bytecode. Returns the new records."""
        before = self.python.records()
        scratch = self.workspace.scratch
        with placeholders(self.python, provided, scratch, self.sees_whole_search_path):
            run_with_retries(program)
        installed = self.python.records() - before
        forget_queries(installed)
        sources = {source for record in installed for source in record.sources()}
        workspace = self.workspace
        compile_sources(sorted(sources), workspace.env, workspace.workers, workspace.is_commit_step)
        return installed


class Pip(Installer):
    keeps_equal_versions = True
    sees_whole_search_path = True

    @property
    def is_available(self) -> bool:
        return self.python.has_pip or self._pip_of_base_python() is not None

    def install_program(self) -> Program:
        source = pkgutil.get_data("fatsqsh.guest", "pip_launcher.py") or b""
        launcher = self.workspace.write("pip-launcher/launch.py", source.decode())
        env = dict(self.workspace.env)
        base_pip = None if self.python.has_pip else self._pip_of_base_python()
        if base_pip and base_pip.is_dir():
            # Link pip next to the script, so it is importable without the base Python's packages.
            link = launcher.with_name("pip")
            link.unlink(missing_ok=True)
            link.symlink_to(base_pip)
        elif base_pip:
            env["PYTHONPATH"] = ":".join(filter(None, [str(base_pip), env.get("PYTHONPATH")]))
        return Program("pip", ["python3", "-B", str(launcher), "install", "--no-compile"], env)

    def can_report(self, options: Sequence[str], has_hashes: bool) -> bool:
        pip = self.python.distributions().get("pip")
        with suppress(InvalidVersion):
            return pip is not None and Version(pip.version) >= _FIRST_PIP_THAT_REPORTS
        return False

    def report(self, install: Callable[..., None]) -> list[Resolved] | None:
        report = self.workspace.scratch / "report.json"
        install("--report", str(report))
        return read_pip_report(report)

    def unzip_options(self, cache_dir: Path) -> list[str]:
        return []  # pip unzips each file into its place

    def dry_run(self, arguments: Sequence[str]) -> None:
        pip = self.install_program()
        run_with_retries(pip._replace(command=[*pip.command, "--dry-run", "--no-deps", *arguments]))

    def fetch_uv(self, versions: str = "") -> str | None:
        """Install uv into scratch space. Returns its path, or None if it does not run here."""
        if not self.is_available:
            problem = f"{self.python.executable} has no pip, and there is no uv{versions}"
            raise InstallError(Cause.BASE, f"{problem}; add one to the base")
        pip = self.install_program()
        target = str(self.workspace.scratch / _FETCHED_DIRECTORY)
        command = [*pip.command, "--upgrade", "--target", target, f"uv{versions}"]
        env = dict(pip.env)
        if mirror := env.get("UV_DEFAULT_INDEX") or env.get("UV_INDEX_URL"):
            env.setdefault("PIP_INDEX_URL", split_index(mirror)[1])
        run_with_retries(Program("getting uv", command, env))
        return _find_uv(self.workspace, versions)

    def _pip_of_base_python(self) -> Path | None:
        version = "{}.{}".format(*sys.version_info)
        for place in _PIP_PLACES:
            for path in Path(self.python.base_prefix).glob(place.format(version=version)):
                return path
        return None


class Uv(Installer):
    # A step with such a line goes to pip. Only in an image without pip is the line left out.
    refused_flags = (Flag.PREFER_BINARY, Flag.USE_FEATURE)
    keeps_equal_versions = False
    sees_whole_search_path = False

    def __init__(self, workspace: Workspace, python: Python, path: str) -> None:
        super().__init__(workspace, python)
        self.path = path

    def install_program(self) -> Program:
        env = self.workspace.env
        settings = pip_settings(self.python, env)
        command = [self.path, "pip", "install", "--python", self.python.executable]
        command += _config_option(env)
        if os.path.isdir(DOWNLOADS) and "UV_OFFLINE" not in env:
            command.append("--refresh")  # or uv trusts a kept file for ten minutes without asking
        command += [option for name, option in _UV_SWITCHES.items() if is_on(settings, name)]
        for name in _PACKAGE_LISTS:
            packages = re.findall(r"[^,\s]+", settings.get(name, ""))
            command += [f"--{name}={package}" for package in packages]
        # Match pip, which takes the best version from any index.
        variables = {"UV_INDEX_STRATEGY": "unsafe-best-match", **uv_variables(settings), **env}
        return Program("uv", command, variables)

    def run(self, program: Program, provided: Sequence[Wheel] = ()) -> set[InstalledRecord]:
        """Mark every new package as requested, which is what `report` says of each.

        A recent uv marks only those that a line names, and its output does not tell them apart.
        A layer that is amended would then get other marks than one that is built from nothing.
        """
        installed = super().run(program, provided)
        for record in installed:
            set_requested(record.path.parent, True)
        return installed

    def can_report(self, options: Sequence[str], has_hashes: bool) -> bool:
        """A dry run of uv checks no hashes, and does not say which packages it would compile."""
        settings = " ".join([*options, *self.workspace.env]).lower().replace("_", "-")
        return not has_hashes and "no-build-isolation" not in settings

    def report(self, install: Callable[..., None]) -> list[Resolved] | None:
        """uv writes no report, but lists its changes as it ends."""
        output = _Tee()
        with redirect_stdout(io.TextIOWrapper(output, "utf-8", write_through=True)):
            install()
            text = output.getvalue().decode(errors="replace")
        packages = []
        for name, version, origin in _ADDED_BY_UV.findall(text):
            if origin.strip():  # a dry run gives no version for a URL
                packages.append(Resolved(canonicalize_name(name), is_plain_wheel=False))
            else:
                packages.append(Resolved(canonicalize_name(name), version))
        return sorted(packages) or None  # a quiet uv lists nothing

    def unzip_options(self, cache_dir: Path) -> list[str]:
        """uv unzips into its cache. With that in the image, it need not write each file twice."""
        return ["--link-mode=hardlink", f"--cache-dir={cache_dir}"]


def choose_installer(
    workspace: Workspace, lines: Sequence[RequirementLine] = (), may_fetch_uv: bool = True
) -> Installer:
    """uv if the recipe asks for it and it would give what pip gives, or if the image has no pip."""
    pip = Pip(workspace, ask_python(workspace.env))
    if pip.is_available:
        if workspace.install.installer is InstallerName.PIP:
            return pip
        for name in _unknown_to_uv(pip_settings(pip.python, workspace.env), lines):
            workspace.notes.append(f"pip's setting {name} is not followed by uv, so pip installs")
            return pip
    path = _find_uv(workspace)
    if not path and (may_fetch_uv or not pip.is_available):
        path = pip.fetch_uv()
    if not path:
        return pip
    return Uv(workspace, pip.python, path)


def require_uv(workspace: Workspace, versions: str) -> Uv:
    """uv, whatever the recipe asks for. `versions` is a specifier such as >=0.9, or empty."""
    python = ask_python(workspace.env)
    path = _find_uv(workspace, versions) or Pip(workspace, python).fetch_uv(versions)
    if path is None:
        raise InstallError(Cause.BASE, "uv does not run in this image; add one to the base")
    return Uv(workspace, python, path)


def read_pip_report(report: Path) -> list[Resolved] | None:
    try:
        return sorted(map(_from_pip_report, json.loads(report.read_text("utf-8"))["install"]))
    except (OSError, ValueError, KeyError):
        return None


def _from_pip_report(item: Any) -> Resolved:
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


class _Tee(io.BytesIO):
    def __init__(self) -> None:
        super().__init__()
        self._output = sys.stdout.buffer

    def write(self, data: Any) -> int:
        self._output.write(data)
        self._output.flush()
        return super().write(data)


def _find_uv(workspace: Workspace, versions: str = "") -> str | None:
    """The path of uv: the image's, else the host's, else one fetched from the index."""
    in_image = shutil.which("uv", path=workspace.env["PATH"])
    fetched = str(workspace.scratch / _FETCHED_DIRECTORY / "bin/uv")
    for candidate in (in_image, f"{HOST_MOUNT_DIR}/uv", fetched):
        if candidate and _uv_matches(candidate, versions):
            return candidate
    return None


def _unknown_to_uv(settings: Mapping[str, str], lines: Sequence[RequirementLine]) -> list[str]:
    """pip's settings that may affect the result, and that `Uv` does not translate."""
    names = settings.keys() - {*_UV_VARIABLES, *_UV_SWITCHES, *_PACKAGE_LISTS, "proxy"}
    flags = {line.directive.flag for line in lines}.intersection(Uv.refused_flags)
    names |= {flag.value.lstrip("-") for flag in flags}
    return sorted(name for name in names if not _WITHOUT_EFFECT.fullmatch(name))


def is_on(settings: Mapping[str, str], name: str) -> bool:
    return settings.get(name, "").lower() in _TRUE


def split_index(index: str) -> tuple[str, str]:
    """The name and the URL. uv's variables take `URL` or `name=URL`."""
    if re.match(r"[\w.-]+=", index):
        name, _, url = index.partition("=")
        return name, url
    return "", index


def uv_variables(settings: Mapping[str, str]) -> dict[str, str]:
    variables = {}
    for setting, variable in _UV_VARIABLES.items():
        separator = "," if setting == "find-links" else " "
        if settings.get(setting):
            variables[variable] = separator.join(settings[setting].split())
    if settings.get("proxy"):
        variables.update(dict.fromkeys(("HTTP_PROXY", "HTTPS_PROXY"), settings["proxy"]))
    return variables


def pip_settings(python: Python, env: Mapping[str, str]) -> dict[str, str]:
    """What `pip install` would be configured with, by the image's files and by variables."""
    parser = configparser.RawConfigParser(strict=False)
    for path in _pip_config_files(python, env):
        with suppress(configparser.Error, UnicodeError):
            parser.read(path, "utf-8")
    settings = {}
    for section in filter(parser.has_section, ("global", "install")):
        for name, value in parser.items(section):
            settings[name.replace("_", "-")] = value
    for name, value in env.items():
        if name.startswith("PIP_") and value:
            settings[name[len("PIP_") :].lower().replace("_", "-")] = value
    return settings


def _pip_config_files(python: Python, env: Mapping[str, str]) -> list[str]:
    """pip's configuration files, in the order in which it reads them. The last one wins."""
    named = env.get("PIP_CONFIG_FILE", "")
    if named == os.devnull:
        return []
    files = ["/etc/xdg/pip/pip.conf", "/etc/pip.conf"]
    if not os.path.exists(named):
        files += [f"{_home(env)}/.pip/pip.conf", f"{_config_home(env)}/pip/pip.conf"]
    return [*files, f"{python.prefix}/pip.conf", named]


def _config_option(env: Mapping[str, str]) -> list[str]:
    """Use the image's uv.toml, but ignore the project's [tool.uv], as pip would."""
    if env.get("UV_CONFIG_FILE"):
        return []
    for directory in (_config_home(env), "/etc/xdg", "/etc"):
        if os.path.isfile(f"{directory}/uv/uv.toml"):
            return ["--config-file", f"{directory}/uv/uv.toml"]
    return ["--no-config"]


def _home(env: Mapping[str, str]) -> str:
    return env.get("HOME", "/root")


def _config_home(env: Mapping[str, str]) -> str:
    return env.get("XDG_CONFIG_HOME") or f"{_home(env)}/.config"


def _uv_matches(program: str, versions: str) -> bool:
    try:
        answer = subprocess.run([program, "--version"], capture_output=True, check=True, text=True)
        return not versions or SpecifierSet(versions).contains(answer.stdout.split()[1])
    except (OSError, subprocess.CalledProcessError, ValueError, IndexError):
        return False
