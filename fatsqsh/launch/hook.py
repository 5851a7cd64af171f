"""The Enroot hook, which puts a stub's entry in the stub's place before the site's other hooks run.

Enroot runs it as the user, in the container's namespaces. The hook mounts the entry's images in a
mount namespace of its own, and moves their overlay onto the container's root. That is then the only
mount of them, so the kernel ends squashfuse when the last process that can see the root has gone.
The job depends on no Python of ours.

Only a container of one job step is mounted. Slurm kills squashfuse with the step that started it,
so a container that other steps may use is unpacked: see `unpack_stub`.
"""

import fcntl
import os
import re
import shlex
import signal
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Annotated, NoReturn

from fatsqsh.cache.directory import Cache, read_json
from fatsqsh.cache.marks import lease_to_this_job
from fatsqsh.cache.verify import check_small_layers, retire_damaged
from fatsqsh.container import mksquashfs
from fatsqsh.container.roots import ALREADY_INSIDE, Root, unpacked
from fatsqsh.container.workdir import work_directory
from fatsqsh.core import context, kernel, process, report
from fatsqsh.core.causes import Cause
from fatsqsh.core.errors import CannotMount, Failure, UsageError
from fatsqsh.core.files import file_system, is_local, mount_points_under, remove_tree, uid_on_host
from fatsqsh.core.options import (
    NO_CONFIG,
    READ_AHEAD,
    UNPACK,
    WORK_DIR,
    NodeCacheOptions,
    PathName,
    Switch,
)
from fatsqsh.core.records import from_json
from fatsqsh.core.request import Settings
from fatsqsh.core.values import Values, read_flags_and_variables, read_options
from fatsqsh.export.stubs import NEEDS_HOOK, STUB_DIRECTORY, STUB_RECORD, StubRecord, images_of
from fatsqsh.launch.owner import detach
from fatsqsh.launch.read_ahead import reading_ahead
from fatsqsh.node.stack import NodeTrees

_HOOK = """\
#!/bin/sh
# The Enroot hook of fatsqsh. Save it as hooks.d/00-fatsqsh.sh, and make it executable.
# It mounts the image that a stub names, and does nothing to any other image.
[ -f "$ENROOT_ROOTFS/{record}" ] || exit 0
exec {python} -I -X utf8 -m fatsqsh.launch.hook
"""
# `enroot export` would save a mounted stub without its image. It fails on a directory that it
# cannot list, and prints this path. `enroot remove` needs no listing to remove an empty directory.
_NO_EXPORT = f"{STUB_DIRECTORY}/nothing was saved. Set FATSQSH_UNPACK=1 to use --container-save"
_SECONDS_BETWEEN_LOOKS = 0.2


CHANGES = f"{STUB_DIRECTORY}/upper"  # what a job wrote while the stub's entry was mounted


class _HookOptions(NodeCacheOptions, total=False):
    unpack: Annotated[Switch, UNPACK]
    read_ahead: Annotated[Switch, READ_AHEAD]
    work_dir: Annotated[PathName, WORK_DIR]
    no_config: Annotated[Switch, NO_CONFIG]


@context.once_per_call
def _options() -> Values:
    """A mistake in a file of settings must not fail the jobs of a whole site."""
    try:
        return read_options(_HookOptions, {})
    except (UsageError, Failure) as error:
        print(f"fatsqsh: starting without the files of settings: {error}", file=sys.stderr)
        return read_flags_and_variables(_HookOptions, {})


class _Notes(context.Listener):
    def note(self, text: str) -> None:
        print(f"fatsqsh: {text}", file=sys.stderr)


class _Container:
    """The container that Enroot is setting up. Make this while still in its mount namespace."""

    def __init__(self) -> None:
        self.root = Path(context.environ()["ENROOT_ROOTFS"])
        self._fstab = Path(context.environ()["ENROOT_MOUNTS"] + "~")
        self._namespace = os.open("/proc/self/ns/mnt", os.O_RDONLY)

    @property
    def is_mounted_by_enroot(self) -> bool:
        """As under pyxis's use_squashfuse=1. Writes to the stub then go to Enroot's tmpfs."""
        return self.root == self._fstab.with_name("overlay")

    @property
    def is_for_one_step(self) -> bool:
        """pyxis calls a container without a name pyxis_JOB.STEP, or pyxis_JOB_JOB.STEP."""
        environ = context.environ()
        # A heterogeneous job has an id for each component, in SLURM_JOB_ID_HET_GROUP_N.
        jobs = [environ[name] for name in environ if name.startswith("SLURM_JOB_ID")]
        unnamed = re.fullmatch(r"pyxis_(?:\d+_)?(\d+)\.\d+", self.root.name)
        return self.is_mounted_by_enroot or bool(unnamed and unnamed[1] in jobs)

    @contextmanager
    def visit(self) -> Iterator[None]:
        with open("/proc/self/ns/mnt", "rb") as ours:
            kernel.enter_mounts(self._namespace)
            try:
                yield
            finally:
                kernel.enter_mounts(ours.fileno())

    def undo_early_mounts(self) -> None:
        """Enroot makes the mounts of pass -1 before any hook, and so on the stub's directories."""
        while points := mount_points_under(self.root):
            kernel.detach(min(points))

    def redo_early_mounts(self) -> None:
        lines = self._fstab.read_bytes().splitlines(keepends=True)
        self._fstab.write_bytes(b"".join(line for line in lines if NEEDS_HOOK not in line))
        command = ["enroot-mount", "--root", str(self.root), "--pass", "-1", str(self._fstab)]
        with self.visit():
            process.run(command, Cause.RUNTIME, "enroot-mount")


def hook_script() -> str:
    """For this installation of fatsqsh, which every node must see at the same path."""
    python = [sys.executable]
    if libraries := context.environ().get("LD_LIBRARY_PATH"):  # a module's Python may need it
        python = ["env", f"LD_LIBRARY_PATH={libraries}", *python]
    return _HOOK.format(record=STUB_RECORD, python=shlex.join(python))


def main() -> NoReturn:
    status = 0
    with context.using(context.Context(_Notes())):
        try:
            _replace_stub()
        except Exception as error:
            failure = Failure.of(error)
            print(f"fatsqsh: {failure}\n{failure.output}".strip(), file=sys.stderr)
            status = 1
    os._exit(status)  # a thread may still be waiting for a cache that hangs


def _replace_stub() -> None:
    cache, images = _images_to_start(Path(context.environ()["ENROOT_ROOTFS"]))
    container = _Container()
    container.undo_early_mounts()
    kernel.unshare_mounts()
    trees = NodeTrees(_options().laid_over(Settings(str(cache.directory))), cache)
    try:
        _require_mountable(container)
        trees.hold(images)
        _check(cache, trees.lacking(images[1:]))
        stack = _mount(images, trees, container)
    except CannotMount as why:
        report.note(f"unpacking the image: {why}")
        _check(cache, images[1:])
        _unpack(images, container)
    else:
        if _options().read_ahead and trees.lacking(images):
            _start_reading_ahead(cache, trees.lacking(images), stack)
    container.redo_early_mounts()


def _images_to_start(root: Path) -> tuple[Cache, list[Path]]:
    """The entry's images, the lowest first. They are marked as used, and leased to this job."""
    record = from_json(StubRecord, read_json(root / STUB_RECORD))
    if record is None:
        raise Failure(Cause.BASE, "this stub is damaged; ask fatsqsh for it again")
    cache = Cache(record.cache, uid=uid_on_host())
    images = images_of(cache, record)
    lease_to_this_job(cache, record.slot)
    return cache, images


def _check(cache: Cache, layers: Sequence[Path]) -> None:
    try:
        check_small_layers(layers)
    except Failure:
        retire_damaged(cache, layers)
        raise


def _require_mountable(container: _Container) -> None:
    has_changes = (container.root / CHANGES).exists()
    # Root can export in spite of _NO_EXPORT. Enroot's own overlay would hide what was removed.
    if (container.root / _NO_EXPORT).exists() and (
        container.is_mounted_by_enroot or not has_changes
    ):
        raise Failure(Cause.BASE, "this image is a saved stub; save it with FATSQSH_UNPACK=1")
    if has_changes:
        raise CannotMount("it has the changes of an earlier start")
    if not container.is_for_one_step:
        raise CannotMount("a container with a name may outlast this job step")
    # A hook sees --container-save as a variable, and so not when it is a flag of srun.
    environ = context.environ()
    saves = [environ[name] for name in environ if name.lower().endswith("pyxis_container_save")]
    if any(saves) or _options().unpack:
        raise CannotMount("asked for with FATSQSH_UNPACK or --container-save")


def _mount(images: Sequence[Path], trees: NodeTrees, container: _Container) -> Root:
    # Slurm sends a signal to every process of a step, and the job may need its files to act on it.
    for number in signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP, signal.SIGCHLD}:
        signal.signal(number, signal.SIG_IGN)
    stub = container.root / STUB_DIRECTORY
    with ExitStack() as held:
        if not container.is_mounted_by_enroot and _can_hold_writes(stub):
            work = stub  # pyxis removes it with the container
        else:
            wanted = _options().work_dir
            work = held.enter_context(work_directory(wanted, last_user=lambda: stack.last_process))
        stack = held.enter_context(trees.mounted(images, work, ALREADY_INSIDE, stays_mounted=True))
        (stack.path / ".lock").touch()  # `enroot list` shows only containers that have one
        clone = kernel.clone_mount(stack.path)
        if work == stub:
            (container.root / CHANGES).symlink_to(stack.changes.relative_to(stub))
    (container.root / _NO_EXPORT).mkdir(0o100)
    with container.visit():
        kernel.attach_clone(clone, container.root)
    return stack


def _can_hold_writes(directory: Path) -> bool:
    """Whether its file system is fit for an overlay's upper directory."""
    kind, _ = file_system(directory)
    return is_local(directory) and not kind.startswith(("overlay", "fuse"))


def _unpack(images: Sequence[Path], container: _Container) -> None:
    if not container.is_mounted_by_enroot:
        unpack_stub(container.root, images)
        return
    # Enroot's own mount of the stub lasts as long as its first process, and so does our tree.
    environ = context.environ()
    first = "1" if environ.get("ENROOT_UNSHARE_PID") else environ["ENROOT_PID"]
    wanted = _options().work_dir
    with work_directory(wanted, last_user=lambda: first) as work:
        tree = unpacked(images, work, ALREADY_INSIDE).path
        with container.visit():
            kernel.bind(tree, container.root)


def unpack_stub(root: Path, images: Sequence[Path]) -> None:
    """Turn a stub's directory into an ordinary container, which needs neither cache nor hook.

    Of several steps that start the container at once, one unpacks and the others wait.
    """
    stub = root / STUB_DIRECTORY
    with open(root / STUB_RECORD, "r+b") as record:
        with _without_enroots_lock(root):
            fcntl.flock(record, fcntl.LOCK_EX)
            if not stub.exists():
                return
            tree = _unpack_with_changes(root, images)
        for source in tree.iterdir():
            target = root / source.name
            if target.is_dir() and not target.is_symlink():
                remove_tree(target)
            if not os.path.lexists(target):  # Enroot's lock, for one, must stay the same file
                source.rename(target)
        (root / STUB_RECORD).unlink()  # from here on, the hook leaves this container alone
        remove_tree(stub)


def _unpack_with_changes(root: Path, images: Sequence[Path]) -> Path:
    work = root / STUB_DIRECTORY / "unpacking"
    remove_tree(work)  # a step may have been cancelled here
    work.mkdir()
    if (root / CHANGES).exists():
        uncompressed = ["-noI", "-noD", "-noF"]
        mksquashfs.pack((root / CHANGES).resolve(), work / "changes.sqsh", uncompressed)
        images = [*images, work / "changes.sqsh"]
    tree = unpacked(images, work, ALREADY_INSIDE).path
    # As `enroot create` does, or the owner could neither export nor change some files of Red Hat's.
    directories = ["-type", "d", "!", "-perm", "-700", "-exec", "chmod", "u+rwx", "{}", "+"]
    files = ["-type", "f", "!", "-perm", "-400", "-exec", "chmod", "u+r", "{}", "+"]
    process.run(["find", tree, *directories, "-o", *files], Cause.FILESYSTEM, "chmod")
    return tree


@contextmanager
def _without_enroots_lock(root: Path) -> Iterator[None]:
    """Enroot runs hooks under a lock, and fails another start that waits 30 seconds for it."""
    inherited = []
    for descriptor in map(int, os.listdir("/proc/self/fd")):
        with suppress(OSError):  # the listing's own descriptor is closed already
            if os.path.samestat(os.fstat(descriptor), os.stat(root / ".lock")):
                inherited.append(descriptor)
    for descriptor in inherited:
        fcntl.flock(descriptor, fcntl.LOCK_UN)
    yield
    for descriptor in inherited:
        fcntl.flock(descriptor, fcntl.LOCK_EX)


def _start_reading_ahead(cache: Cache, images: Sequence[Path], stack: Root) -> None:
    """In a process that lasts as long as the mounts, to record what the job reads."""
    if os.fork():
        return
    try:
        detach()
        with reading_ahead(cache, images):
            while stack.is_mounted:
                time.sleep(_SECONDS_BETWEEN_LOOKS)
    finally:
        os._exit(0)


if __name__ == "__main__":
    main()
