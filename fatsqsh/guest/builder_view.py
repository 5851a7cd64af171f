"""Runs a program in a job's container, with the root filesystem as a builder would see it.

The job's mounts are hidden from the program, so an install can neither read nor damage their files.
"""

from __future__ import annotations

import os
import shutil
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path
from typing import Callable, Mapping, NamedTuple

from fatsqsh.guest.mounts import Mounted, discard_writes, is_within, make_mount_point, read_mounts
from fatsqsh.portable import kernel
from fatsqsh.portable.constants import HOST_MOUNT_DIR, WRITABLE_FLAGS
from fatsqsh.portable.errors import Cause, InstallError

_KERNEL_DIRECTORIES = ("/proc/", "/sys/", "/dev/")
_RUN_DIRECTORIES = ("/run", "/run/lock", "/var/run", "/var/lock")
_HOST_FILES = ("/etc/hosts", "/etc/hostname", "/etc/resolv.conf", "/etc/machine-id", "/.lock")
_SYSTEM_DIRECTORIES = ("/usr/", "/lib/", "/lib64/", "/bin/", "/sbin/")


class BuilderView(NamedTuple):
    tmp_dir: Path  # becomes /tmp
    lent: Mapping[str, Path]  # paths to mount read-only in HOST_MOUNT_DIR, by name
    source_dir: Path
    seccomp_filter: bytes  # a job that runs as root has the filter already
    keeps_writes: bool

    @property
    def exchange(self) -> Path:
        return self.tmp_dir / Path(HOST_MOUNT_DIR).name

    def run(self, command: list[str]) -> int:
        """Returns the exit status. The program inherits no variables."""
        if _in_child(kernel.unshare_mounts, quietly=True) == 0:
            return _in_child(partial(self._enter_and_start, command))
        return self._run_in_place(command)

    def _enter_and_start(self, command: list[str]) -> None:
        was_root = os.geteuid() == 0
        kernel.unshare_mounts()
        if not was_root:
            kernel.install_seccomp_filter(self.seccomp_filter)
        os.chdir("/")
        kernel.bind(self.tmp_dir, self.tmp_dir)
        for name, path in self.lent.items():
            make_mount_point(self.exchange / name, path.is_dir())
            kernel.bind(path, self.exchange / name)
        for mount in read_mounts():
            if self.exchange in mount.point.parents:
                kernel.remount(mount.point, writable=False)
        self._hide_mounts()
        make_mount_point(Path("/tmp"), is_directory=True)
        kernel.move(self.tmp_dir, Path("/tmp"))
        # Cover the parent of `tmp_dir`: it holds the whole source, and a step may see only `lent`.
        kernel.bind(Path(tempfile.mkdtemp(dir=self.tmp_dir.parent)), self.tmp_dir.parent)
        if not self.keeps_writes:
            discard_writes(Path(tempfile.mkdtemp(dir=self.tmp_dir.parent)))
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        os.execve(command[0], command, {})

    def _hide_mounts(self) -> None:
        covered = [self.tmp_dir]
        # Detaching one mount may reveal another, so the table is read anew each time.
        while mounts := self._mounts_of_job(outside=covered):
            point = mounts[0].point
            try:
                kernel.detach(point)
            except OSError:
                # Covering a read-only system directory would hide its libraries from every step.
                if mounts[0].writable or not _is_system_path(str(point)):
                    self._cover(point)
                covered.append(point)

    def _cover(self, point: Path) -> None:
        """Mount an empty path on `point`. Writes to it are lost, but the job would not see them."""
        cover = Path(tempfile.mkdtemp(dir=self.tmp_dir.parent), "cover")
        make_mount_point(cover, point.is_dir())
        kernel.bind(cover, point)

    def _mounts_of_job(self, outside: list[Path]) -> list[Mounted]:
        mounts = []
        for mount in read_mounts():
            is_outside = not any(is_within(mount.point, path) for path in outside)
            if is_outside and not self._belongs_to_system(mount):
                mounts.append(mount)
        return mounts

    def _belongs_to_system(self, mount: Mounted) -> bool:
        path = str(mount.point)
        if (path + "/").startswith(_KERNEL_DIRECTORIES):
            return True
        if path in _RUN_DIRECTORIES:
            return mount.is_own_tmpfs
        if path in map(os.path.realpath, _HOST_FILES):
            return True
        # Enroot's hooks mount the GPU driver file by file. If those files were hidden, a step that
        # runs `ldconfig` would drop the driver from the linker's cache, for the job too.
        if mount.writable or not os.path.isfile(path) or is_within(mount.point, self.source_dir):
            return False
        return _is_system_path(path)

    def _run_in_place(self, command: list[str]) -> int:
        """Run without a mount namespace. Safe only if the job has no writable host mount."""
        for mount in self._mounts_of_job(outside=[]):
            if mount.writable and not mount.is_own_tmpfs:
                raise InstallError(
                    Cause.RUNTIME,
                    f"cannot keep the install out of the mount {mount.point}, which takes a "
                    f"mount namespace and Python's ctypes; pass {WRITABLE_FLAGS}, "
                    "or mount it read-only",
                )
        host_dir = Path(HOST_MOUNT_DIR)
        host_dir.mkdir(parents=True, exist_ok=True)
        for name, path in self.lent.items():
            (self.exchange / name).symlink_to(path)
        (self.exchange / "scratch").mkdir()
        existing = set(os.listdir(host_dir))
        for name in set(os.listdir(self.exchange)) - existing:
            (host_dir / name).symlink_to(self.exchange / name)
        try:
            return subprocess.call(command, env={}, cwd="/", stdin=subprocess.DEVNULL)
        finally:
            for name in set(os.listdir(host_dir)) - existing:
                if not (host_dir / name).is_symlink():
                    shutil.copy(host_dir / name, self.exchange)
                (host_dir / name).unlink()


def _is_system_path(path: str) -> bool:
    return path.startswith(_SYSTEM_DIRECTORIES) and "-packages" not in path


def _in_child(work: Callable[[], None], quietly: bool = False) -> int:
    sys.stdout.flush()
    child = os.fork()
    if child:
        _, status = os.waitpid(child, 0)
        if os.WIFSIGNALED(status):
            return 128 + os.WTERMSIG(status)
        return os.WEXITSTATUS(status)
    try:
        work()
        os._exit(0)
    except OSError as error:
        if not quietly:
            print(f"fatsqsh: cannot set the job's mounts aside: {error}", flush=True)
    finally:
        os._exit(1)  # the child must never return into its parent's code
