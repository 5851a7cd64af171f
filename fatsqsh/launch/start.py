"""The start of a job's container on this node, for `run` and `enter` alike.

Its root is the answer's images, mounted or else unpacked. On a fallback, those are built first.
"""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from fatsqsh.bake.lookup import base_answer
from fatsqsh.cache.directory import Cache
from fatsqsh.cache.verify import check_small_layers, retire_damaged
from fatsqsh.container.roots import Root, unpacked
from fatsqsh.container.runtime import Container, Launch, Runtime, probe_namespaces
from fatsqsh.container.workdir import work_directory
from fatsqsh.core import context, report
from fatsqsh.core.causes import Cause
from fatsqsh.core.errors import CannotMount, Failure
from fatsqsh.core.job_setup import Mount
from fatsqsh.core.request import Answer, Request, Status
from fatsqsh.launch.container_options import ContainerOptions
from fatsqsh.launch.gpus import require_driver
from fatsqsh.launch.job import KERNEL_DIRECTORY, hook_variables, job_inputs
from fatsqsh.launch.job_request import frozen_instead
from fatsqsh.launch.named import named_root
from fatsqsh.launch.read_ahead import reading_ahead
from fatsqsh.launch.view import View
from fatsqsh.node.stack import NodeTrees
from fatsqsh.sources.inputs import base_source


class Prepared(NamedTuple):
    """All that a container needs, but for the command and pyxis's options."""

    request: Request
    root: Root
    runtime: Runtime
    variables: dict[str, str]  # those of the answer, and the job's script
    view: View

    def launch(
        self,
        script: str,
        arguments: list[str],
        options: ContainerOptions,
        first: Sequence[Mount] = (),
    ) -> Launch:
        """`first` are mounts that go below all others."""
        mounts = [*first, *self.view.mounts, *options.mounts]
        if self.request.settings.kernel_cache and not options.is_writable:
            (self.root.work / "kernels").mkdir()
            mounts.append(Mount(str(self.root.work / "kernels"), KERNEL_DIRECTORY, writable=True))
        caller = (os.geteuid(), os.getegid())
        is_own_line = self.request.job is None
        container = Container(
            script,
            arguments,
            [mount for mount in mounts if not mount.is_optional or os.path.exists(mount.source)],
            for_job=True,
            writable=options.is_writable,
            user=None if options.remap_root else caller,
            started_by=caller,
            mount_home=options.mount_home if is_own_line else False,  # the view has the home
            logs_in_as_a_build=not is_own_line,
            variables={
                name: value for name, value in context.environ().items() if name in options.env
            },
        )
        launch = self.root.launch(self.runtime, container)
        return launch._replace(env=launch.env | hook_variables(self.request))


class _Opened(NamedTuple):
    root: Root
    tables: Sequence[Path]  # for each of its images, a file that says what paths that has
    answer: Answer  # a fallback, if the baked images could not be read


@contextmanager
def prepare(
    request: Request, answer: Answer, runtime: Runtime, strict: bool, options: ContainerOptions
) -> Iterator[Prepared]:
    """A container with a name keeps its root for the job's other steps."""
    require_driver(runtime.name, {**context.environ(), **hook_variables(request)})
    strict = strict or bool(request.exact)
    if strict and not answer.is_baked:
        why = answer.failure or f"there is no image for {answer.key}"
        raise Failure(Cause.MISSING, f"{why}, and --strict is set")
    with ExitStack() as held:

        def open_root() -> _Opened:
            work = held.enter_context(work_directory(request.settings.work_dir))
            return held.enter_context(_job_root(request, answer, runtime, work, strict, options))

        try:
            root, tables, answer = open_root()
        except Failure as failure:
            if (frozen := frozen_instead(request, failure)) is None:
                raise
            request = frozen
            answer = answer._replace(status=Status.FALLBACK, key=frozen.key, stack=(), build="")
            root, tables, answer = open_root()
        environ = context.environ()
        is_first_node = "SLURM_JOB_ID" in environ and environ.get("SLURM_NODEID", "0") == "0"
        if is_first_node and request.job and request.checkout:
            from fatsqsh.launch.job_record import JobRecord

            JobRecord.of(request, answer).write()
        yield Prepared(request, root, runtime, *job_inputs(request, answer, tables))


@contextmanager
def _job_root(
    request: Request,
    answer: Answer,
    runtime: Runtime,
    work: Path,
    strict: bool,
    options: ContainerOptions,
) -> Iterator[_Opened]:
    namespaces = probe_namespaces(runtime)
    settings = request.settings
    cache = Cache.of(settings)
    built_here: list[Path] = []
    with NodeTrees(settings, cache, private=work) as trees, ExitStack() as mounts:

        def open_root() -> Root:
            if options.name:
                identity = [options.name, request.key, answer.build]
                opening = named_root(identity, work, lambda: own_copy(images()))
                path = mounts.enter_context(opening)
                return Root(path, namespaces.as_root, changes=path, work=work)
            stack = images()
            trees.hold(stack, waits=settings.unpack)
            # With --unpack, a writable job may rename the image's directories. No overlay lets it.
            if settings.unpack and (options.is_writable or trees.lacking(stack)):
                return own_copy(stack)
            check_small_layers(trees.lacking(answer.stack_paths[1:]))
            shared = [image for image in trees.lacking(stack) if not image.is_relative_to(work)]
            if settings.read_ahead and shared:
                mounts.enter_context(reading_ahead(cache, shared))
            try:
                return mounts.enter_context(trees.mounted(stack, work, namespaces))
            except CannotMount as why:
                report.note(f"unpacking the image: {why}")
                return own_copy(stack)

        def own_copy(stack: Sequence[Path]) -> Root:
            check_small_layers(answer.stack_paths[1:])
            return unpacked(stack, work, namespaces)

        def images() -> Sequence[Path]:
            if answer.is_baked:
                return answer.stack_paths
            from fatsqsh.bake.fallback import build_on_node  # a hit does not load the builder

            built_here.extend(build_on_node(request, work))
            return built_here

        if answer.is_baked:
            try:
                root = open_root()
                if answer.layers:  # a base that was replaced just now would give a mixed stack
                    base_source(request).require_unchanged()
            except (Failure, OSError) as error:
                mounts.close()
                answer = _fall_back(request, answer.stack_paths, Failure.of(error), strict)
        if not answer.is_baked:
            root = open_root()
        # A later step of a fallback's named container has built nothing, and knows only the base.
        stack = built_here or answer.stack_paths or [Path(answer.base)]
        yield _Opened(root, trees.tables(stack), answer.stacked())


def _fall_back(request: Request, images: Sequence[Path], failure: Failure, strict: bool) -> Answer:
    """Also removes any damaged layer, so that the next request builds it again."""
    cache = Cache.of(request.settings)
    with suppress(Failure, OSError):
        retire_damaged(cache, images[1:])
    if strict:
        raise Failure(failure.cause, f"{failure}, and --strict is set", failure.output)
    report.note(f"falling back: {failure}")
    return base_answer(request, cache, failure)
