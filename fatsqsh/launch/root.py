"""The root of a job's container on this node: the answer's images, mounted or else unpacked."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path

from fatsqsh.cache.layout import Cache
from fatsqsh.guest.errors import Cause
from fatsqsh.launch.named import NamedRoot
from fatsqsh.launch.soundness import check_small_layers
from fatsqsh.model.request import Request
from fatsqsh.model.result import Answer
from fatsqsh.resolve.lookup import base_result
from fatsqsh.runtime.namespace import probe_namespaces
from fatsqsh.runtime.protocol import Runtime
from fatsqsh.runtime.roots import Root, overlay, unpacked
from fatsqsh.sources import base_source
from fatsqsh.support import report
from fatsqsh.support.errors import Failure, NeedsPlainBuild


@contextmanager
def job_root(
    request: Request, answer: Answer, runtime: Runtime, work: Path, kept: NamedRoot | None = None
) -> Iterator[tuple[Root, Answer]]:
    """Also gives the answer that it stands for: the base's, if the baked images cannot be read."""
    with ExitStack() as mounts:

        def open_root(images: Sequence[Path]) -> Root:
            return _mount_or_unpack(request, images, runtime, work, kept, mounts)

        root = None
        if answer.is_baked:
            try:
                images = [Path(image) for image in answer.layers or [answer.image]]
                check_small_layers(images[1:])
                root = open_root(images)
                if answer.layers:  # a base that was replaced just now would give a mixed stack
                    base_source(request).require_unchanged()
            except (Failure, OSError) as error:
                mounts.close()
                root = None
                failure = Failure.of(error)
                report.note(f"falling back to the base image: {failure}")
                answer = base_result(request, Cache.of(request.settings), failure)
        if root is None:
            root = open_root([_base_file(request, answer, work)])
        yield root, answer.stacked()


def _base_file(request: Request, answer: Answer, work: Path) -> Path:
    image = Path(answer.image)
    if not image.is_absolute():  # it names a registry image that the cache could not hold
        return base_source(request).fetch(work, use_cache=False).path
    if not image.is_file():
        raise Failure(Cause.BASE, f"there is no image to run: {image} does not exist")
    return image


def _mount_or_unpack(
    request: Request,
    images: Sequence[Path],
    runtime: Runtime,
    work: Path,
    kept: NamedRoot | None,
    mounts: ExitStack,
) -> Root:
    namespaces = probe_namespaces(runtime)
    if kept:
        kept.hold(images)
        if kept.unpacked.exists():
            return Root(kept.unpacked, namespaces.as_root, kept.unpacked)
    has_changes = kept is not None and kept.changes.exists()
    if has_changes or not request.settings.unpack:
        try:
            return mounts.enter_context(overlay(images, work, namespaces, kept and kept.changes))
        except NeedsPlainBuild as why:
            report.note(f"unpacking the image: {why}")
    root = unpacked(images, work, namespaces)
    if kept is None:
        return root
    root.path.rename(kept.unpacked)
    return root._replace(path=kept.unpacked, changes=kept.unpacked)
