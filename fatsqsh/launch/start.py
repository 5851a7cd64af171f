"""The start of a job's container on this node, for `run` and `enter` alike.

Its root is the answer's images, mounted or else unpacked. On a fallback, those are built first.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from fatsqsh.bake.lookup import base_answer
from fatsqsh.cache.directory import Cache
from fatsqsh.cache.verify import check_small_layers, retire_damaged
from fatsqsh.container.roots import Root, overlay, unpacked
from fatsqsh.container.runtime import Container, Launch, Mount, Runtime, probe_namespaces
from fatsqsh.container.workdir import work_directory
from fatsqsh.core import report
from fatsqsh.core.causes import Cause
from fatsqsh.core.errors import CannotMount, Failure
from fatsqsh.core.request import Answer, Request
from fatsqsh.launch.job import job_inputs
from fatsqsh.launch.named import named_root
from fatsqsh.launch.read_ahead import reading_ahead
from fatsqsh.sources.inputs import base_source


class Prepared(NamedTuple):
    """All that a container needs, but for the command and the caller's own options."""

    root: Root
    runtime: Runtime
    variables: dict[str, str]  # those of the answer, and the job's script
    mounts: list[Mount]

    def launch(self, container: Container) -> Launch:
        mounts = [*self.mounts, *container.mounts]
        return self.root.launch(self.runtime, container._replace(mounts=mounts))


@contextmanager
def prepare(
    request: Request, answer: Answer, runtime: Runtime, strict: bool, name: str = ""
) -> Iterator[Prepared]:
    """A container with a `name` keeps its root for the job's other steps."""
    strict = strict or bool(request.exact)
    if strict and not answer.is_baked:
        why = answer.failure or f"there is no image for {answer.key}"
        raise Failure(Cause.MISSING, f"{why}, and --strict is set")
    with (
        work_directory(request.settings.work_dir) as work,
        _job_root(request, answer, runtime, work, strict, name) as (root, answer),
    ):
        yield Prepared(root, runtime, *job_inputs(request, answer))


@contextmanager
def _job_root(
    request: Request, answer: Answer, runtime: Runtime, work: Path, strict: bool, name: str
) -> Iterator[tuple[Root, Answer]]:
    """Yields the root and its answer, which is a fallback if the baked images cannot be read."""
    namespaces = probe_namespaces(runtime)
    with ExitStack() as mounts:

        def open_root() -> Root:
            if name:
                identity = [name, request.key, answer.build]
                opening = named_root(identity, work, lambda: unpacked(images(), work, namespaces))
                path = mounts.enter_context(opening)
                return Root(path, namespaces.as_root, changes=path, work=work)
            stack = images()
            if not request.settings.unpack:
                if request.settings.read_ahead:
                    shared = [image for image in stack if not image.is_relative_to(work)]
                    mounts.enter_context(reading_ahead(Cache.of(request.settings), shared))
                try:
                    return mounts.enter_context(overlay(stack, work, namespaces))
                except CannotMount as why:
                    report.note(f"unpacking the image: {why}")
            return unpacked(stack, work, namespaces)

        def images() -> Sequence[Path]:
            if answer.is_baked:
                return answer.stack_paths
            from fatsqsh.bake.fallback import build_on_node  # a hit does not load the builder

            return build_on_node(request, work)

        if answer.is_baked:
            try:
                check_small_layers(answer.stack_paths[1:])
                root = open_root()
                if answer.layers:  # a base that was replaced just now would give a mixed stack
                    base_source(request).require_unchanged()
            except (Failure, OSError) as error:
                mounts.close()
                answer = _fall_back(request, answer.stack_paths, Failure.of(error), strict)
        if not answer.is_baked:
            root = open_root()
        yield root, answer.stacked()


def _fall_back(request: Request, images: Sequence[Path], failure: Failure, strict: bool) -> Answer:
    """Also removes any damaged layer, so that the next request builds it again."""
    cache = Cache.of(request.settings)
    with suppress(Failure, OSError):
        retire_damaged(cache, images[1:])
    if strict:
        raise Failure(failure.cause, f"{failure}, and --strict is set", failure.output)
    report.note(f"falling back: {failure}")
    return base_answer(request, cache, failure)
