"""Mounts a stack of images, for jobs and builds alike, from the node's trees where it has them."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path

from fatsqsh.cache.directory import Cache
from fatsqsh.container.roots import Root, overlay
from fatsqsh.container.runtime import Namespaces
from fatsqsh.core import report, tasks
from fatsqsh.core.causes import Cause
from fatsqsh.core.errors import CannotMount, Failure
from fatsqsh.core.request import Settings
from fatsqsh.node.directory import NodeCache
from fatsqsh.node.trees import SMALL, Damaged, Packed, Tree, hold_tree, recent_failure
from fatsqsh.node.unpacker import start_unpacker, taking_over, unpack
from fatsqsh.squashfs.superblock import ImageError

_SECONDS_FOR_A_SMALL_LAYER = 1  # that another job is unpacking


class NodeTrees:
    """The trees that one job or one build uses. They are held until the `with` block ends.

    Whatever goes wrong with the node cache, the images are mounted.
    """

    def __init__(self, settings: Settings, cache: Cache, private: Path | None = None) -> None:
        """Images in the directory `private`, or in a private cache, go with their job."""
        self._settings = settings
        self._cache = cache.shared or cache
        self._private = cache.directory if settings.is_private else private
        self._is_on = settings.has_node_cache
        self._locks = ExitStack()
        self._trees: dict[Path, Tree] = {}
        self._asked_for: list[Path] = []

    def __enter__(self) -> NodeTrees:
        return self

    def __exit__(self, *_: object) -> None:
        self._locks.close()

    def hold(self, images: Sequence[Path], waits: bool = False) -> None:
        """Take the trees that the node has, and make the small ones. The rest follow behind.

        If it `waits`, all are made first. Raises a Failure if that shows an image to be damaged.
        """
        new = [image for image in images if image not in self._asked_for and self._is_shared(image)]
        if not (self._is_on and new):
            return
        self._asked_for += new
        seconds = self._settings.lock_timeout if waits else self._settings.cache_timeout
        late = Failure(Cause.TIMEOUT, f"it did not answer in {seconds:g}s")
        try:
            self._trees |= tasks.within(seconds, late, lambda: self._find_or_make(new, waits))
        except Damaged:
            raise
        except ImageError:
            pass  # mounting the image says what is wrong with it
        except Exception as error:
            self._turn_off(error)

    def lacking(self, images: Sequence[Path]) -> list[Path]:
        return [image for image in images if image not in self._trees]

    def tables(self, images: Sequence[Path]) -> list[Path]:
        """For each image, a file with its tables that is on the node if possible."""
        return [self._trees[image].tables if image in self._trees else image for image in images]

    @contextmanager
    def mounted(
        self,
        images: Sequence[Path],
        work: Path,
        namespaces: Namespaces,
        earlier_commit: Path | None = None,
        stays_mounted: bool = False,
    ) -> Iterator[Root]:
        """As `roots.overlay`, with a tree in place of each image that has one."""
        self.hold([*images, *filter(None, [earlier_commit])])

        def mount(trees: dict[Path, Tree]) -> Root:
            def place(image: Path) -> Path:
                return trees[image].root if image in trees else image

            lower = list(map(place, images))
            earlier = earlier_commit and place(earlier_commit)
            locks = [tree.lock for tree in trees.values()]
            return mounts.enter_context(
                overlay(lower, work, namespaces, earlier, stays_mounted, locks)
            )

        with ExitStack() as mounts:
            try:
                root = mount(self._trees)
            except CannotMount as why:
                if not self._trees:
                    raise
                root = mount({})
                self._turn_off(why)
            yield root

    def _is_shared(self, image: Path) -> bool:
        return not (self._private and image.is_relative_to(self._private))

    def _turn_off(self, why: Exception) -> None:
        report.note(f"not using the node cache: {why}")
        self._is_on = False
        self._trees = {}

    def _find_or_make(self, paths: Sequence[Path], waits: bool) -> dict[Path, Tree]:
        node = NodeCache.of(self._settings)
        images = sorted(map(Packed.at, paths), key=lambda image: image.effort)
        # All that the node has are held first, so that none is evicted for another of this job.
        trees = {image.path: hold_tree(node, image, self._locks) for image in images}
        effort = 0
        needs_unpacker = False
        for image in (image for image in images if not trees[image.path]):
            effort += image.effort
            try:
                if waits:
                    seconds = self._settings.lock_timeout
                    with report.step(f"unpack {image.path.name}"), taking_over(node, seconds):
                        trees[image.path] = self._unpack(node, image, seconds)
                elif reason := recent_failure(node, image):
                    raise Failure(Cause.FILESYSTEM, f"{reason}; --unpack tries again at once")
                elif effort <= SMALL and node.has_room_for(2 * image.effort):
                    trees[image.path] = self._unpack(node, image, _SECONDS_FOR_A_SMALL_LAYER)
            except Damaged:
                raise
            except Failure as failure:
                report.note(f"the node cache does not keep {image.path.name}: {failure}")
            else:
                needs_unpacker |= not trees[image.path]
        if needs_unpacker:
            start_unpacker(node, self._cache, self._asked_for)
        return {path: tree for path, tree in trees.items() if tree}

    def _unpack(self, node: NodeCache, image: Packed, patience: float) -> Tree | None:
        return unpack(node, self._cache, image, self._locks, patience)
