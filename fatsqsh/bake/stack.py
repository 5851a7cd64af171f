"""The base and the layers on it, as a build mounts them and adds to them."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from pathlib import Path
from typing import NamedTuple, TypeVar

from fatsqsh.bake.leaks import file_system_time
from fatsqsh.bake.step_runner import StepRunner
from fatsqsh.cache.directory import Cache
from fatsqsh.cache.entry import Entry, base_as_lower, layer_as_lower
from fatsqsh.cache.verify import may_build_on
from fatsqsh.container import mksquashfs
from fatsqsh.container.roots import Root, unpacked
from fatsqsh.core import report
from fatsqsh.core.causes import Cause
from fatsqsh.core.errors import CannotMount, Failure
from fatsqsh.core.manifest import LayerUse, LowerImage
from fatsqsh.core.records import Json
from fatsqsh.core.request import Method
from fatsqsh.sources.source import Fetched
from fatsqsh.squashfs.image import Image, options_like
from fatsqsh.squashfs.reader import first_block, read_node
from fatsqsh.squashfs.superblock import ImageError
from fatsqsh.squashfs.tree import FILE

T = TypeVar("T")

_ELF_MACHINES = {
    3: "i386",
    21: "ppc64le",
    22: "s390x",
    40: "arm",
    62: "x86_64",
    183: "aarch64",
    243: "riscv64",
}


class Base(NamedTuple):
    image: Image
    content_id: Json  # changes whenever the content may have

    def require_architecture(self, arch: str) -> None:
        """Refuse a base for another architecture, which would seem to work under an emulator."""
        found = self._architecture()
        if found not in (None, arch):
            message = f"the base is for the architecture {found}, not {arch}; choose another"
            raise Failure(Cause.ARCHITECTURE, message)

    def _architecture(self) -> str | None:
        """Read the architecture from the ELF header of the base's /bin/sh."""
        shell = read_node(self.image, b"bin/sh")
        if shell is None or shell.kind != FILE:
            return None
        header = first_block(self.image, shell)
        if not header.startswith(b"\x7fELF") or len(header) < 20:
            return None
        is_little_endian = header[5] == 1
        machine = int.from_bytes(header[18:20], "little" if is_little_endian else "big")
        return _ELF_MACHINES.get(machine)


@contextmanager
def open_base(fetched: Fetched, arch: str) -> Iterator[Base]:
    try:
        image = Image(fetched.path)
    except OSError as error:
        message = f"cannot read the base {fetched.path}: {error.strerror}; check --base"
        raise Failure(Cause.BASE, message) from None
    except ImageError as error:
        message = f"the base {fetched.path} is damaged: {error}; import or copy it again"
        raise Failure(Cause.BASE, message) from None
    with image:
        base = Base(image, fetched.content_id)
        with suppress(ImageError):  # unsquashfs may read what we cannot
            base.require_architecture(arch)
        yield base


class Layer(NamedTuple):
    """What one step made: one image, or an earlier layer and the differences on it."""

    step: str
    entry: Entry
    reused: bool

    @property
    def seconds_saved(self) -> float:
        """The time to install this layer from scratch, less what this build spent on it."""
        return max(0, (self.entry.stamp.install_seconds or 0) - report.seconds_in(self.step))

    @property
    def images(self) -> list[Path]:
        if self.entry.stamp.is_empty:
            return list(self.entry.below)
        return [*self.entry.below, self.entry.path]

    @property
    def lower_images(self) -> list[LowerImage]:
        """`images`, in the form in which the stamp of an image above them lists them."""
        lower_images = list(self.entry.stamp.below or ())
        if not self.entry.stamp.is_empty:
            lower_images.append(layer_as_lower(self.entry))
        return lower_images

    def use(self) -> LayerUse:
        return LayerUse(self.entry.path.stem, self.reused, self.step)


class Stack:
    def __init__(self, runner: StepRunner, base: Base, cache: Cache, why_plain: str | None) -> None:
        """With `why_plain`, the root is the unpacked base, and so no step has a layer."""
        self.runner = runner
        self.base = base
        self.cache = cache
        self.why_plain = why_plain
        self.layers: list[Layer] = []
        # Every layer that went into the image: also those of other stages, and merged ones.
        self.used_layers: list[Layer] = []
        self.builds_layers = True  # if False, sharing stops at the first layer not in the cache
        self.root: Root | None = None  # the steps write here from the first that has no layer on
        self.unpacked_at = 0  # in a plain build, as a change time in nanoseconds
        self._mounts = ExitStack()

    def on_another_base(self, base: Base) -> Stack:
        """An empty stack for another stage of the same build."""
        stack = Stack(self.runner, base, self.cache, self.why_plain)
        stack.used_layers = self.used_layers
        stack.builds_layers = self.builds_layers
        return stack

    @contextmanager
    def opened(self) -> Iterator[Stack]:
        """Steps can be added within the block."""
        if self.why_plain:
            with report.step("unpack base"):
                self.root = unpacked(self.images, self.runner.work, self.runner.builder.namespaces)
            self.unpacked_at = file_system_time(self.runner.work)
        with self._mounts:
            yield self

    def add(self, layer: Layer) -> None:
        self.layers.append(layer)
        if layer not in self.used_layers:
            self.used_layers.append(layer)

    def own_root(self, earlier_commit: Path | None = None) -> Root:
        """The root for a step that has no layer. No later step can have one."""
        if self.root is None:
            self.root = self._mounts.enter_context(self.mounted(earlier_commit=earlier_commit))
        return self.root

    def identity(self) -> dict[str, object]:
        """What the key of the next layer must hold."""
        # The packing options count because two imports of one registry image may differ in them.
        base = [self.base.content_id, options_like(self.base.image), self.runner.request.arch]
        # File names, not keys: a layer rebuilt under the same key may come out different.
        return {"the base": base, "an earlier step": [path.stem for path in self.images[1:]]}

    @property
    def images(self) -> list[Path]:
        """The base and then each layer's images, lowest first."""
        return [self.base.image.path, *(path for layer in self.layers for path in layer.images)]

    def may_hold(self, layer: Layer) -> bool:
        """Whether a layer of the cache is fit to be built on."""
        files = [*layer.entry.below, layer.entry.path]
        return may_build_on(self.cache, files) and self.cache.is_as_readable(files)

    def lower_images(self) -> list[LowerImage]:
        """`images`, as the stamp of an entry on them lists them."""
        base = base_as_lower(self.cache, self.base.image.path)
        return [base, *(lower for layer in self.layers for lower in layer.lower_images)]

    def mounted(
        self, *on_top: Path, earlier_commit: Path | None = None
    ) -> AbstractContextManager[Root]:
        return self.runner.builder.mounted(
            [*self.images, *on_top], self.runner.work, earlier_commit
        )

    def pack(self, changes: Path, output: Path) -> None:
        """Pack what was written to a root: one more layer, or all of an unpacked base."""
        options = options_like(self.base.image)
        if not self.why_plain:  # a graft writes its own tables, so a layer's are not compressed
            options = [*options, "-noI", "-noX", "-no-exports"]
        mksquashfs.pack(changes, output, options, self.runner.builder.namespaces.as_root)


def on_either_root(runner: StepRunner, base: Base, cache: Cache, build: Callable[[Stack], T]) -> T:
    """Call `build` for an overlay on the base, or where that fails, for the unpacked base."""
    method = runner.request.settings.method
    why_plain = "asked for with --method"
    if method != Method.PLAIN:
        try:
            return build(Stack(runner, base, cache, why_plain=None))
        except CannotMount as error:
            why_plain = str(error)
        except ImageError as error:
            why_plain = f"cannot graft onto the base: {error}"
    if method == Method.GRAFT:
        raise Failure(Cause.RUNTIME, f"{why_plain}; --method auto would build the plain way")
    report.note(f"building the plain way ({why_plain})")
    return build(Stack(runner, base, cache, why_plain))
