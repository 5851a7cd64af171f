"""The root of a job's container on this node: the answer's images, mounted or else unpacked."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from fatsqsh.bake.lookup import base_answer
from fatsqsh.cache.directory import Cache
from fatsqsh.cache.verify import check_small_layers, retire_damaged
from fatsqsh.container.roots import Root, overlay, unpacked
from fatsqsh.container.runtime import Runtime, probe_namespaces
from fatsqsh.core import report
from fatsqsh.core.errors import Failure, NeedsPlainBuild
from fatsqsh.core.request import Answer, Request
from fatsqsh.launch.named import named_root
from fatsqsh.launch.read_ahead import reading_ahead
from fatsqsh.portable.errors import Cause
from fatsqsh.sources.staleness import base_source


@contextmanager
def job_root(
    request: Request, answer: Answer, runtime: Runtime, work: Path, strict: bool, name: str = ""
) -> Iterator[tuple[Root, Answer]]:
    """Yields the root and its answer, which is the base's if the baked images cannot be read.

    A container with a `name` keeps its root for the job's other steps.
    """
    namespaces = probe_namespaces(runtime)
    with ExitStack() as mounts:

        def open_root(images: Sequence[Path]) -> Root:
            if name:
                return mounts.enter_context(named_root(name, request.key, images, work, namespaces))
            if not request.settings.unpack:
                if request.settings.read_ahead:
                    mounts.enter_context(reading_ahead(Cache.of(request.settings), images))
                try:
                    return mounts.enter_context(overlay(images, work, namespaces))
                except NeedsPlainBuild as why:
                    report.note(f"unpacking the image: {why}")
            return unpacked(images, work, namespaces)

        if answer.is_baked:
            images = [Path(image) for image in answer.layers or [answer.image]]
            try:
                check_small_layers(images[1:])
                root = open_root(images)
                if answer.layers:  # a base that was replaced just now would give a mixed stack
                    base_source(request).require_unchanged()
            except (Failure, OSError) as error:
                mounts.close()
                answer = _fall_back(request, images, Failure.of(error), strict)
        if not answer.is_baked:
            root = open_root([_base_file(request, answer, work)])
        yield root, answer.stacked()


def _fall_back(request: Request, images: Sequence[Path], failure: Failure, strict: bool) -> Answer:
    """Also removes any damaged layer, so that the next request builds it again."""
    cache = Cache.of(request.settings)
    with suppress(Failure, OSError):
        retire_damaged(cache, images[1:])
    if strict:
        raise Failure(failure.cause, f"{failure}, and --strict is set", failure.output)
    report.note(f"falling back to the base image: {failure}")
    return base_answer(request, cache, failure)


def _base_file(request: Request, answer: Answer, work: Path) -> Path:
    image = Path(answer.image)
    if not image.is_absolute():  # it names a registry image that the cache could not hold
        return base_source(request).fetch(work, use_cache=False).path
    if not image.is_file():
        raise Failure(Cause.BASE, f"there is no image to run: {image} does not exist")
    return image
