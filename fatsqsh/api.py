"""The Python API, which the command line calls too. docs/reference/python.md is its manual.

Whatever only some calls need is imported where it is used, because `lookup` runs at the start of
every job.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Unpack

from fatsqsh.bake import lookup as cached
from fatsqsh.bake.read_request import request_from, settings_from
from fatsqsh.core import context, report, tasks
from fatsqsh.core.build_records import Replacement
from fatsqsh.core.causes import Cause as Cause
from fatsqsh.core.context import Listener as Listener
from fatsqsh.core.context import Outcome as Outcome
from fatsqsh.core.context import mask
from fatsqsh.core.errors import Failure as Failure
from fatsqsh.core.errors import UsageError as UsageError
from fatsqsh.core.options import (
    ImportOptions,
    LookupOptions,
    PruneOptions,
    RequestOptions,
    SubmitOptions,
)
from fatsqsh.core.references import is_local_base, parse_base
from fatsqsh.core.request import Answer, Launcher, Request
from fatsqsh.core.request import Status as Status
from fatsqsh.core.values import Values, read_flags_and_variables, read_options

if TYPE_CHECKING:
    from fatsqsh.ops.pruning import PruneReport
    from fatsqsh.slurm.srun import SrunLine


class Result:
    """The image to run, and what a launcher's own `srun` line needs in order to run it."""

    def __init__(self, answer: Answer, request: Request | None) -> None:
        self.status: Status = answer.status
        self.key: str = answer.key
        self.image: str = answer.image
        self.skip_install: bool = answer.skip_install
        self.layers: Sequence[str] = answer.layers
        self.is_baked: bool = answer.is_baked
        self.job_id: str | None = answer.job or None
        self.replaced: Sequence[Replacement] = answer.replaced
        self.failure: Failure | None = answer.failure
        self.reason: str | None = None
        self.cause: Cause | None = None
        self.log: str | None = None
        if answer.failure:
            self.reason = str(answer.failure)
            self.cause = answer.failure.cause
            self.log = answer.failure.log or None
        self._answer = answer
        self._request = request
        # `step()` runs after the API call has returned, and needs that call's context.
        self._context = context.current()
        self._steps: dict[bool, SrunLine] = {}
        self._is_kept = False

    @property
    def srun_args(self) -> list[str]:
        """srun's options. Prune then spares the image while this result exists."""
        from fatsqsh.slurm.keepalive import keep_in_use_with

        if self._request and not self._is_kept:
            for slot in self._answer.slots:
                keep_in_use_with(self, self._request.settings.cache_dir, slot)
            self._is_kept = True
        return list(self.step().options)

    @property
    def env(self) -> dict[str, str]:
        """The variables to add to srun's environment. They may hold secrets."""
        return dict(self.step().variables)

    def command(self, words: Sequence[str] = ()) -> list[str]:
        """The step's command: it builds on a fallback, applies [job-env], and execs `words`."""
        if isinstance(words, str):
            raise UsageError("command() takes a list of words, such as ['pytest', '-x']")
        return [*self.step().command, *words]

    def variables(self) -> dict[str, str]:
        """What `fatsqsh build` exports."""
        return self._answer.variables()

    def step(self, with_secrets: bool = True) -> SrunLine:
        """`srun_args`, `env` and `command()` in one record. Without secrets it may be printed."""
        from fatsqsh.slurm.srun import own_line

        request = self._request
        if request is None:
            raise Failure(Cause.TIMEOUT, f"there is nothing to launch: {self.reason}")
        if with_secrets not in self._steps:
            seconds = request.settings.cache_timeout
            late = f"the files that the job needs did not answer in {seconds:g}s"
            with _in_context(self._context):
                self._steps[with_secrets] = tasks.within(
                    seconds,
                    Failure(Cause.TIMEOUT, late),
                    lambda: own_line(request, self._answer, with_secrets),
                )
        return self._steps[with_secrets]

    def __repr__(self) -> str:
        return f"<fatsqsh.Result {self.status} {self.image}>"


def build(*, listener: Listener | None = None, **options: Unpack[RequestOptions]) -> Result:
    """The fat image, built if it is not cached. If anything goes wrong, the base image."""
    from fatsqsh.bake.ensure import ensure

    with _in_context(context.Context(listener)):
        return _answer(RequestOptions, options, lambda request, _: ensure(request))


def lookup(*, listener: Listener | None = None, **options: Unpack[LookupOptions]) -> Result:
    """The fat image if it is there, else the base. It never builds, or waits for a builder."""
    with _in_context(context.Context(listener)):
        if read_flags_and_variables(LookupOptions, options).key:
            from fatsqsh.bake.exact import exact_entry

            values = read_options(LookupOptions, options)
            return _result(values, *exact_entry(values))
        return _answer(LookupOptions, options, lambda request, _: cached.lookup(request))


def submit(*, listener: Listener | None = None, **options: Unpack[SubmitOptions]) -> Result:
    """Like `build`, but a CPU-only Slurm job does the building."""
    from fatsqsh.slurm import submit as slurm
    from fatsqsh.slurm.builder_job import builder_from, timeout_from

    def ask(request: Request, values: Values) -> Answer:
        return slurm.submit(request, builder_from(values), timeout_from(values))

    with _in_context(context.Context(listener)):
        return _answer(SubmitOptions, options, ask)


def import_image(
    image: str,
    *,
    strict: bool = False,
    listener: Listener | None = None,
    **options: Unpack[ImportOptions],
) -> str:
    """The path of a cached squashfs of a registry image, which is imported if nobody has.

    If that fails, the image's own name, which pyxis then imports. With `strict`, it raises.
    """
    from fatsqsh.bake.importing import import_for_pyxis

    with _in_context(context.Context(listener)):
        return import_for_pyxis(image, options, strict)


def key(*, listener: Listener | None = None, **options: Unpack[RequestOptions]) -> str:
    """The 16 hex digits that name the request's image."""
    with _in_context(context.Context(listener)):
        request = request_from(read_options(RequestOptions, options))
        for reference in request.missing_files():
            report.note(f"{reference} does not exist; the key will be another once it does")
        return request.key


def prune(*, listener: Listener | None = None, **options: Unpack[PruneOptions]) -> PruneReport:
    """Remove what is old, then the least recently used until the cache is within its budget."""
    from fatsqsh.cache.directory import Cache
    from fatsqsh.cache.prune import Budget
    from fatsqsh.ops import pruning

    with _in_context(context.Context(listener)):
        values = read_options(PruneOptions, options)
        settings = settings_from(values)
        cache = Cache(settings.cache_dir, settings.cache_timeout)
        cache.exists()  # raises a failure if its file system hangs
        budget = values.laid_over(Budget())
        return pruning.prune(cache, budget, values.dry_run, values.work_dir, values.node_cache)


def _answer(
    group: type, options: Mapping[str, object], ask: Callable[[Request, Values], Answer]
) -> Result:
    values = read_flags_and_variables(group, options)
    try:
        values = read_options(group, options)
        request = request_from(values)
    except Failure as failure:
        if not values.base:
            raise
        # The file system of the inputs hangs, so there is not even a key.
        base = _base_address(values.base.strip())
        return Result(Answer(Status.FALLBACK, "", base, failure), None)
    return _result(values, request, ask(request, values))


def _result(values: Values, request: Request, answer: Answer) -> Result:
    if values.launcher is Launcher.HOOK:
        from fatsqsh.export.stubs import with_stub

        answer = with_stub(request, answer)
    return Result(answer, request)


def _base_address(name: str) -> str:
    """The base's address, found without touching a file system."""
    if is_local_base(name):
        return os.path.abspath(name)
    return parse_base(name).address


@contextmanager
def _in_context(call: context.Context) -> Iterator[None]:
    """Run in a call's context, and mask errors here: only the context knows the call's secrets."""
    with context.using(call):
        try:
            yield
        except UsageError as error:
            raise UsageError(mask(str(error))) from None
        except Failure:
            raise
        except Exception as error:
            raise Failure.of(error) from error
        finally:
            call.listener.close()
