"""Installs in a job's container: gets the source, then runs each group of steps as builds do."""

from __future__ import annotations

import hashlib
import os
import shutil
import subprocess
import tempfile
from pathlib import Path
from typing import Mapping
from urllib.parse import unquote, urlsplit

from fatsqsh.guest.builder_view import BuilderView
from fatsqsh.guest.mounts import mount_holding, mounts_kept, read_mounts
from fatsqsh.portable.constants import (
    CHECKOUT_VARIABLE,
    HOME_IN_IMAGE,
    HOST_MOUNT_DIR,
    WHOLE_SNAPSHOT_SUFFIX,
    WHOLE_SNAPSHOT_VARIABLE,
)
from fatsqsh.portable.errors import Cause, InstallError
from fatsqsh.portable.exchange import (
    ENTRY_SCRIPT,
    TREE_DIRECTORY,
    BuildAnswer,
    BuildRequest,
    JobCheckout,
    JobRequest,
    read_answer,
    write_request,
)
from fatsqsh.portable.git import copy_history
from fatsqsh.portable.inputs import visible_tree
from fatsqsh.portable.plan import Plan
from fatsqsh.portable.records import describe_replacements
from fatsqsh.portable.steps import Group, Stage, group_steps
from fatsqsh.portable.unpack import (
    date_checkout,
    require_sha256,
    require_whole_snapshot,
    unpack,
    unpack_snapshot,
)
from fatsqsh.portable.variables import lend_paths, origin_headers, start_command

_SCRATCH = Path(HOME_IN_IMAGE, "scratch")  # not /tmp, which is memory
_TREE = _SCRATCH / TREE_DIRECTORY

_DEFAULT_TIMEOUT = 60


class Fallback:
    def __init__(self, request: JobRequest, archive: bytes, variables: Mapping[str, str]) -> None:
        self.request = request
        self.archive = archive
        self.lent: dict[str, Path] = {}
        self.variables = lend_paths(variables, self._lend)
        if os.path.exists(f"{HOST_MOUNT_DIR}/uv"):
            self.lent["uv"] = Path(HOST_MOUNT_DIR, "uv")

    def install(self) -> None:
        shutil.rmtree(_SCRATCH, ignore_errors=True)
        _SCRATCH.mkdir(0o700)
        try:
            self._get_source()
            self._perform_plan()
        finally:
            shutil.rmtree(_SCRATCH, ignore_errors=True)

    def _perform_plan(self) -> None:
        checkout = self.request.checkout
        plan = Plan(_TREE, self.request.install, self.variables, checkout and checkout.origin)
        notes = list(plan.notes)
        try:
            with mounts_kept():
                for group in group_steps(plan.steps()):
                    answer = (
                        self._check(group) if group.stage is Stage.CHECK else self._perform(group)
                    )
                    if group.stage is Stage.METADATA:
                        plan.learn(group.steps[0], answer.project)
                    notes += answer.notes
                    if answer.replaced:
                        notes.append(describe_replacements(list(answer.replaced)))
        finally:
            for note in dict.fromkeys(notes):
                print(f"fatsqsh: {note}", flush=True)

    def _check(self, group: Group) -> BuildAnswer:
        """Run a check and remove what it created in /. BuilderView discards only deeper writes."""
        before = set(os.listdir("/"))
        answer = self._perform(group)
        for name in set(os.listdir("/")) - before:
            shutil.rmtree(f"/{name}", ignore_errors=True)
            Path("/", name).unlink(missing_ok=True)
        return answer

    def _lend(self, path: str) -> str:
        """Keep `path` visible to the steps if it is in a job's mount. Returns its path for them."""
        if mount_holding(Path(path), read_mounts()) is None:
            return os.path.realpath(path)  # a link that leads to the path may be in a mount
        name = f"lent-{len(self.lent)}"
        self.lent[name] = Path(os.path.realpath(path))
        return f"{HOST_MOUNT_DIR}/{name}"

    def _get_source(self) -> None:
        """Fetch the source with the job's mounts visible, as a builder fetches it on the host."""
        request = self.request
        if request.has_tarball:
            self._unpack_tarball()
        elif request.checkout is None:
            _TREE.mkdir()
        else:
            place = find_checkout(request.checkout)
            if place.is_dir():
                copy_checkout(request.checkout, place, _TREE)
            else:
                beside = Path(request.checkout.snapshot or place).with_suffix(WHOLE_SNAPSHOT_SUFFIX)
                whole = Path(os.environ.get(WHOLE_SNAPSHOT_VARIABLE) or beside)
                unpack_snapshot(place, whole, _TREE, self._check_and_unpack)

    def _check_and_unpack(self, snapshot: Path, tree: Path) -> None:
        require_whole_snapshot(snapshot)
        unpack(snapshot, tree, self.request.max_unpacked_size, self.request.max_members)

    def _unpack_tarball(self) -> None:
        request = self.request
        download = _SCRATCH / "tarball"
        archive = obtain_tarball(os.environ["FATSQSH_TARBALL"].strip(), download)
        if request.sha256:
            check_sha256(archive, request.sha256)
        unpack(archive, _TREE, request.max_unpacked_size, request.max_members)
        download.unlink(missing_ok=True)

    def _perform(self, group: Group) -> BuildAnswer:
        install = self.request.install
        request = BuildRequest(
            key=self.request.key,
            install=install,
            group=group,
            variables=self.variables,
            workers=len(os.sched_getaffinity(0)),
            is_live=bool(self.request.checkout and self.request.checkout.is_live),
        )
        lent = dict(self.lent)
        lent[TREE_DIRECTORY] = visible_tree(_TREE, group.visible_files)
        tmp_dir = Path(tempfile.mkdtemp(dir=_SCRATCH))
        exchange = write_request(tmp_dir, request, self.archive)
        view = BuilderView(
            tmp_dir,
            lent,
            Path(install.source_dir),
            self.request.seccomp_filter,
            keeps_writes=group.stage is not Stage.CHECK,
        )
        status = view.run(start_command(ENTRY_SCRIPT, self.request.login_shell))
        answer = read_answer(exchange)
        shutil.rmtree(tmp_dir, ignore_errors=True)
        if answer.cause or status:
            raise InstallError(answer.cause or Cause.RUNTIME, answer.error or "the install failed")
        return answer


def obtain_tarball(address: str, target: Path) -> Path:
    """The path of the tarball, which is `target` if it had to be downloaded."""
    if not address:
        raise InstallError(
            Cause.DOWNLOAD, "FATSQSH_TARBALL is not set in the container; export it before srun"
        )
    parts = urlsplit(address)
    if parts.scheme in ("http", "https"):
        _download(address, target)
        return target
    path = Path(address)
    if address.startswith("file://"):
        path = Path(unquote(parts.path))
    if not path.is_file():
        raise InstallError(
            Cause.DOWNLOAD,
            f"the tarball {path} is not in the container; add it to --container-mounts",
        )
    return path


def _download(address: str, target: Path) -> None:
    # Imported here, so that a job on a baked image does not wait for the network's modules.
    from fatsqsh.portable.download import Observer, Transfer
    from fatsqsh.portable.http import RemoteFile, Unreachable
    from fatsqsh.portable.http_settings import (
        CERTIFICATES_VARIABLE,
        LOGIN_VARIABLE,
        TIMEOUT_VARIABLE,
        trusted_certificates,
    )

    host_certificates = os.environ.get(CERTIFICATES_VARIABLE, "").splitlines()
    certificates = [path for path in host_certificates if os.path.exists(path)]
    remote = RemoteFile(
        address,
        os.environ,
        certificates or trusted_certificates(os.environ),
        timeout=float(os.environ.get(TIMEOUT_VARIABLE) or _DEFAULT_TIMEOUT),
        login=os.environ.get(LOGIN_VARIABLE, ""),
        origin_headers=origin_headers(os.environ),
    )
    try:
        Transfer(remote, Observer()).save(target)
    except Unreachable as error:
        host = urlsplit(address).hostname
        message = f"cannot download the tarball from {host}: {error}"
        raise InstallError(Cause.DOWNLOAD, message) from None


def check_sha256(path: Path, expected: str) -> None:
    digest = hashlib.sha256()
    with open(path, "rb") as file:
        while data := file.read(1 << 20):
            digest.update(data)
    require_sha256(digest.hexdigest(), expected)


def find_checkout(checkout: JobCheckout) -> Path:
    """Find the snapshot or the directory. A user's `srun` may mount either at its host path."""
    places = [os.environ.get(CHECKOUT_VARIABLE, ""), checkout.snapshot, checkout.directory]
    for place in places:
        if os.path.isfile(place) or (os.path.isdir(place) and checkout.names is not None):
            return Path(place)
    wanted = checkout.snapshot or checkout.directory
    message = f"the checkout is not in the container; add {wanted} to --container-mounts"
    raise InstallError(Cause.DOWNLOAD, message)


def copy_checkout(checkout: JobCheckout, directory: Path, tree: Path) -> None:
    """Copy the files listed when fatsqsh was called, with the modes and times of a snapshot."""
    print(f"fatsqsh: no snapshot is here; using {checkout.directory} as it is now", flush=True)
    tree.mkdir()
    for name in checkout.names or ():
        source = directory / name
        target = tree / name
        if not source.is_symlink() and not source.is_file():
            continue
        target.parent.mkdir(parents=True, exist_ok=True)
        if target.parent.resolve() != tree.resolve() / os.path.dirname(name):
            continue  # a link has taken the place of a directory
        shutil.copyfile(source, target, follow_symlinks=False)
        if not target.is_symlink():
            target.chmod(0o755 if source.stat().st_mode & 0o100 else 0o644)
    for path, _, _ in os.walk(tree):
        os.chmod(path, 0o755)
    date_checkout(tree)
    if checkout.git and shutil.which("git"):
        git = ["git", f"--git-dir={directory}/.git"]
        try:
            copy_history(git, {"PATH": os.environ["PATH"]}, checkout.git, tree / ".git")
        except subprocess.CalledProcessError:  # the repository lies outside the directory
            shutil.rmtree(tree / ".git")
