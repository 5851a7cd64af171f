"""Performs one step of a Dockerfile on a root. A mistake of the file raises ValueError."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Mapping
from pathlib import Path

from fatsqsh.bake.dockerfile.cache_mounts import CacheMounts
from fatsqsh.bake.dockerfile.visible_files import VisibleFiles
from fatsqsh.bake.shell_command import ShellCommand
from fatsqsh.bake.step_runner import StepRunner
from fatsqsh.container import root_files
from fatsqsh.container.image_config import ImageConfig
from fatsqsh.container.root_files import Member
from fatsqsh.container.roots import Root
from fatsqsh.container.site import installer_variables
from fatsqsh.core import process
from fatsqsh.core.causes import Cause
from fatsqsh.core.job_setup import Mount
from fatsqsh.plan.dockerfile.selection import Selection
from fatsqsh.plan.dockerfile.steps import (
    BindMount,
    CacheMount,
    Configure,
    Copy,
    Download,
    GitClone,
    Heredoc,
    Paths,
    Run,
    SecretMount,
    Step,
    TmpfsMount,
)
from fatsqsh.sources.added_urls import clone_into, download_into
from fatsqsh.sources.archives import is_tar, unpack
from fatsqsh.sources.remote_versions import step_variables


class Performer:
    def __init__(self, runner: StepRunner, files: VisibleFiles, cache_mounts: CacheMounts) -> None:
        self._runner = runner
        self._request = runner.request
        self._files = files
        self._cache_mounts = cache_mounts
        self._variables = step_variables(runner.request, {})  # with the secrets

    def perform(self, root: Root, step: Step, base: ImageConfig, scratch: Path) -> None:
        """`base` is that of the image at the bottom. `scratch` is an empty directory."""
        match step.action:
            case Run() as run:
                self._runner.builder.run(root, self._command(step, run, base.env, scratch))
            case Copy() as copy:
                members, is_for_a_directory = self._members(copy, scratch)
                destination = copy.destination + ("/" if is_for_a_directory else "")
                root.call(root_files.copy_in, step.directories, members, destination, copy.chmod)
            case Configure(None):
                root.call(root_files.make_directories, step.directories)
            case Configure(ImageConfig() as config):
                files = {"/etc/environment": config.environment_text()}
                if config.rc_text() != base.rc_text():  # the base's may be written by hand
                    files["/etc/rc"] = config.rc_text()
                root.call(root_files.write_config, step.directories, files)

    # COPY and ADD

    def _members(self, copy: Copy, scratch: Path) -> tuple[list[Member], bool]:
        """What to copy, and whether a directory is among the sources."""
        members = []
        selections = []
        if copy.paths.patterns:
            selections.append(self._files.selection(copy.paths))
            for member in selections[0].members:
                if copy.unpacks and member.is_named and is_tar(Path(member.path)):
                    selections.append(self._unpacked(Path(member.path), scratch))
                    members += selections[-1].members
                else:
                    members.append(member)
        for source in copy.others:
            fetched = self._fetch(source, copy, Path(tempfile.mkdtemp(dir=scratch)))
            selections.append(fetched)
            members += fetched.members
        sources = [f"{one.top}/{path}" for one in selections for path in one.sources]
        return members, copy.paths.keeps_parents or any(map(os.path.isdir, sources))

    def _fetch(
        self, source: Heredoc | Download | GitClone, copy: Copy, directory: Path
    ) -> Selection:
        if isinstance(source, GitClone):
            clone_into(directory, source, self._variables)
            wanted = Paths((source.subdirectory or ".",), source.url, copy.paths.excludes)
            return Selection(str(directory), wanted)
        if isinstance(source, Heredoc):
            file = directory / os.path.basename(source.name)
            file.write_bytes(os.fsencode(source.text))
            file.chmod(0o644)
        else:
            seconds = self._request.settings.network_timeout
            file = download_into(directory, source, self._variables, seconds)
            if source.unpacks and is_tar(file):
                return self._unpacked(file, directory)
        return Selection(str(directory), Paths((file.name,), is_literal=True))

    def _unpacked(self, archive: Path, scratch: Path) -> Selection:
        directory = Path(tempfile.mkdtemp(dir=scratch), "archive")
        settings = self._request.settings
        unpack(archive, directory, settings.max_unpacked_size, settings.max_members, is_exact=True)
        return Selection(str(directory), Paths((".",)))

    # RUN

    def _command(
        self, step: Step, run: Run, base_env: Mapping[str, str], scratch: Path
    ) -> ShellCommand:
        assert self._request.dockerfile
        env = {**self._request.dockerfile.proxies, **run.variables}
        mounts = []
        for number, mount in enumerate(sorted(run.mounts, key=lambda mount: mount.target)):
            own = scratch / str(number)
            match mount:
                case BindMount():
                    # Another mount within this one needs a mount point there.
                    inner = [one for one in run.mounts if one.target.startswith(f"{mount.target}/")]
                    mounts.append(self._bind(mount, mount.writable or bool(inner), own))
                case CacheMount():
                    mounts.append(Mount(str(self._cached(mount)), mount.target, mount.writable))
                case TmpfsMount():
                    own.mkdir()
                    own.chmod(0o1777)
                    mounts.append(Mount(str(own), mount.target, writable=True))
                case SecretMount() if value := self._secret(mount):
                    if mount.variable:
                        env[mount.variable] = value
                    if mount.target:
                        own.write_bytes(os.fsencode(value))
                        own.chmod(0o400)
                        mounts.append(Mount(str(own), mount.target))
        return ShellCommand(
            step.name,
            run.words,
            run.script,
            image_env=base_env,
            passed=installer_variables((), self._request.variables),
            env=env,
            directory=run.directory,
            new_directories=step.directories,
            user=run.user,
            mounts=mounts,
        )

    def _bind(self, mount: BindMount, writable: bool, own: Path) -> Mount:
        if not writable:
            return Mount(self._source_of(mount.paths), mount.target)
        self._copy(mount.paths, own)
        return Mount(str(own), mount.target, writable=True)

    def _cached(self, mount: CacheMount) -> Path:
        def fill(directory: Path) -> None:
            if mount.paths:
                self._copy(mount.paths, directory)
            else:
                directory.mkdir()
                directory.chmod(0o755)

        seed = mount.paths and self._files.hashes(mount.paths)
        return self._cache_mounts.directory(mount.id, seed, fill)

    def _source_of(self, paths: Paths) -> str:
        selection = self._files.selection(paths)
        return os.path.normpath(f"{selection.top}/{selection.sources[0]}")

    def _copy(self, paths: Paths, copy: Path) -> None:
        words = ["cp", "-a", "--reflink=auto", self._source_of(paths), str(copy)]
        as_root = self._runner.builder.namespaces.as_root
        process.run([*as_root, *words], Cause.FILESYSTEM, "copying a mount's files")

    def _secret(self, mount: SecretMount) -> str:
        value = self._variables.get(mount.name, "")
        if mount.is_required and not value:
            raise ValueError(f"a required secret is missing; export it as {mount.name}")
        return value
