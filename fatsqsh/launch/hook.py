"""The Enroot hook, which mounts a stub's entry over the stub before the site's other hooks run.

Enroot runs it as the user, in the container's namespaces. It forks a server that mounts the stack,
and ends once no other process is left in the container. The overlay's top directories are bound
into the stub's root, because `enroot list`, and so pyxis, knows a container by that root's mount.
The server and squashfuse live in a mount namespace of their own. In the container's, they would
pass for a running container, and the next step would try to join them as they end.
"""

import os
import re
import select
import shlex
import shutil
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Annotated, BinaryIO, NoReturn, TypedDict

from fatsqsh.bake.stubs import NEEDS_HOOK, STUB_DIRECTORY, STUB_RECORD, StubRecord
from fatsqsh.cache.directory import Cache, read_json
from fatsqsh.cache.marks import find_build, lease_to_this_job
from fatsqsh.cache.verify import check_small_layers, retire_damaged
from fatsqsh.container import mksquashfs
from fatsqsh.container.roots import overlay, unpacked
from fatsqsh.container.runtime import Namespaces
from fatsqsh.core import context, process
from fatsqsh.core.errors import Failure, NeedsPlainBuild
from fatsqsh.core.files import file_system, mount_points_under, remove_tree
from fatsqsh.core.options import READ_AHEAD, UNPACK, Switch, read_options
from fatsqsh.core.records import WrongKind, from_json
from fatsqsh.launch.owner import detach
from fatsqsh.launch.read_ahead import reading_ahead
from fatsqsh.portable import kernel
from fatsqsh.portable.errors import Cause

_HOOK = """\
#!/bin/sh
# The Enroot hook of fatsqsh. Save it as hooks.d/00-fatsqsh.sh, and make it executable.
# It mounts the image that a stub names, and does nothing to any other image.
[ -f "$ENROOT_ROOTFS/{record}" ] || exit 0
exec {python} -I -X utf8 -m fatsqsh.launch.hook
"""
_ALREADY_INSIDE = Namespaces(as_root=[], own_pids=[], refusal="")
_READY = b"\0"
_MILLISECONDS_BETWEEN_LOOKS = 200


class _HookOptions(TypedDict, total=False):
    unpack: Annotated[Switch, UNPACK]
    read_ahead: Annotated[Switch, READ_AHEAD]


class _Container:
    """The mount namespace that Enroot is setting up. Make this while still in it."""

    def __init__(self, root: Path) -> None:
        self._name = os.readlink("/proc/self/ns/mnt")
        self._namespace = os.open("/proc/self/ns/mnt", os.O_RDONLY)
        self._mount_table = os.open("/proc/self/mountinfo", os.O_RDONLY)
        self._root = os.open(root, os.O_PATH)
        self.binds: list[int] = []  # a descriptor of each

    @contextmanager
    def visit(self) -> Iterator[None]:
        with open("/proc/self/ns/mnt", "rb") as ours:
            kernel.enter_mounts(self._namespace)
            try:
                yield
            finally:
                kernel.enter_mounts(ours.fileno())

    def bind(self, source: Path, target: Path) -> None:
        """Show a directory of our namespace in the container's."""
        clone = kernel.clone_mount(source)
        with self.visit():
            kernel.attach_clone(clone, target)
        self.binds.append(clone)

    def wait_for_end(self) -> None:
        mount_changes = select.poll()
        mount_changes.register(self._mount_table, select.POLLPRI)
        pid: str | None = None
        while True:
            self._follow_read_only_root()
            if mount_changes.poll(_MILLISECONDS_BETWEEN_LOOKS) or (pid and self._holds(pid)):
                continue
            # A process may fork and end while the list is read, so it takes two searches in vain.
            pid = self._find_process() or self._find_process()
            if pid is None:
                return

    def _follow_read_only_root(self) -> None:
        """Enroot makes a root read-only after the last hook, and that does not reach our binds."""
        while self.binds and os.fstatvfs(self._root).f_flag & os.ST_RDONLY:
            with self.visit(), suppress(OSError):
                os.fchdir(self.binds.pop())
                kernel.remount(Path("."), writable=False)

    def _find_process(self) -> str | None:
        return next(filter(self._holds, filter(str.isdecimal, os.listdir("/proc"))), None)

    def _holds(self, pid: str) -> bool:
        try:
            return os.readlink(f"/proc/{pid}/ns/mnt") == self._name
        except OSError:  # it has ended, or is another user's
            return False


def hook_script() -> str:
    """For this installation of fatsqsh, which every node must see at the same path."""
    python = [sys.executable]
    if libraries := context.environ().get("LD_LIBRARY_PATH"):  # a module's Python may need it
        python = ["env", f"LD_LIBRARY_PATH={libraries}", *python]
    return _HOOK.format(record=STUB_RECORD, python=shlex.join(python))


def main() -> NoReturn:
    from_server, to_hook = os.pipe()
    if os.fork() == 0:
        try:
            detach(keeping=to_hook)
            with context.using(context.Context()):
                _serve(to_hook)
        finally:
            os._exit(0)
    os.close(to_hook)
    with open(from_server, "rb") as pipe:
        message = pipe.read()
    if text := message.removesuffix(_READY).strip():
        print(f"fatsqsh: {os.fsdecode(text)}", file=sys.stderr)
    sys.exit(not message.endswith(_READY))


def _serve(to_hook: int) -> None:
    with ExitStack() as mounts:
        with open(to_hook, "wb") as pipe:
            try:
                root = Path(context.environ()["ENROOT_ROOTFS"])
                container = _Container(root)
                _replace_stub(root, container, mounts, pipe)
            except Exception as error:
                failure = Failure.of(error)
                pipe.write(os.fsencode(f"{failure}\n{failure.output}".strip()))
                return
            pipe.write(_READY)
        if container.binds:
            container.wait_for_end()


def _replace_stub(root: Path, container: _Container, mounts: ExitStack, messages: BinaryIO) -> None:
    cache, images = _images_of(root)
    # Enroot has made the mounts of pass -1 on the stub's directories, which are to be covered.
    while points := mount_points_under(root):
        kernel.detach(min(points))
    kernel.unshare_mounts()
    if read_options(_HookOptions, {}).read_ahead:
        mounts.enter_context(reading_ahead(cache, images))
    fstab = Path(context.environ()["ENROOT_MOUNTS"] + "~")
    lines = fstab.read_bytes().splitlines(keepends=True)
    fstab.write_bytes(b"".join(line for line in lines if NEEDS_HOOK not in line))
    try:
        for source in _mount(images, root, fstab.parent, mounts):
            container.bind(source, root / source.name)
    except NeedsPlainBuild as why:
        messages.write(os.fsencode(f"unpacking the image: {why}\n"))
        _unpack(images, root)
    redo = ["enroot-mount", "--root", str(root), "--pass", "-1", str(fstab)]
    with container.visit():
        process.run(redo, Cause.RUNTIME, "enroot-mount")


def _images_of(root: Path) -> tuple[Cache, list[Path]]:
    """The entry's images, the lowest first. They are marked as used, and leased to this job."""
    try:
        record = from_json(StubRecord, read_json(root / STUB_RECORD))
    except WrongKind:
        raise Failure(Cause.BASE, "this stub is damaged; ask fatsqsh for it again") from None
    cache = Cache(record.cache)
    entry = None
    if re.fullmatch(r"[0-9a-z-]+", record.slot) and cache.exists():
        entry = find_build(cache, record.slot, record.build)
    if entry is None:
        problem = f"the image of this stub is gone from {record.cache}, or has lost a layer"
        raise Failure(Cause.MISSING, f"{problem}; ask fatsqsh for it again")
    lease_to_this_job(cache, record.slot)
    images = [*entry.below, entry.path]
    try:
        check_small_layers(images[1:])
    except Failure:
        retire_damaged(cache, images[1:])
        raise
    return cache, images


def _mount(images: Sequence[Path], root: Path, scratch: Path, mounts: ExitStack) -> list[Path]:
    """Returns the top directories of the stack. Its other top entries are copied to `root`."""
    if _is_asked_to_unpack():
        raise NeedsPlainBuild("asked for with FATSQSH_UNPACK or --container-save")
    stub = root / STUB_DIRECTORY
    is_first_start = not (stub / "upper").exists()
    kept_changes: Path | None = stub
    if file_system(root)[0].startswith(("overlay", "fuse")):
        kept_changes = None  # pyxis has mounted the stub, and keeps writes in memory anyway
    try:
        stack = mounts.enter_context(overlay(images, scratch, _ALREADY_INSIDE, kept_changes)).path
    except NeedsPlainBuild:
        if is_first_start:
            remove_tree(stub / "upper")
        raise
    directories = []
    for source in stack.iterdir():
        target = root / source.name
        if _is_directory(source):
            target.mkdir(exist_ok=True)
            directories.append(source)
        elif is_first_start and source.name != ".lock":
            _remove(target)
            shutil.copy2(source, target, follow_symlinks=False)
    return directories


def _is_asked_to_unpack() -> bool:
    """`enroot export` would save only the stub and its changes.

    A hook sees --container-save as a variable, and so not when it is a flag of srun.
    """
    environ = context.environ()
    saves = [environ[name] for name in environ if name.lower().endswith("pyxis_container_save")]
    return any(saves) or read_options(_HookOptions, {}).unpack is True


def _unpack(images: Sequence[Path], root: Path) -> None:
    """Turn the stub into an ordinary container, with the changes of the steps so far."""
    stub = root / STUB_DIRECTORY
    has_run = (stub / "upper").exists()
    work = Path(tempfile.mkdtemp(prefix="unpacking-", dir=stub))
    if has_run:
        mksquashfs.pack(stub / "upper", work / "changes.sqsh", ["-noI", "-noD", "-noF"])
        images = [*images, work / "changes.sqsh"]
    for source in unpacked(images, work, _ALREADY_INSIDE).path.iterdir():
        if source.name != ".lock" and (_is_directory(source) or not has_run):
            _remove(root / source.name)
            source.rename(root / source.name)
    remove_tree(stub)


def _is_directory(path: Path) -> bool:
    return path.is_dir() and not path.is_symlink()


def _remove(path: Path) -> None:
    if _is_directory(path):
        remove_tree(path)
    else:
        path.unlink(missing_ok=True)


if __name__ == "__main__":
    main()
