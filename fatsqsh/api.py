"""The Python API, which the command line calls too. docs/python.md is its manual.

Whatever only some calls need is imported where it is used, because `lookup` runs at the start of
every job.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Unpack

from fatsqsh.guest.errors import Cause as Cause
from fatsqsh.guest.replacement import Replacement
from fatsqsh.model.options import RequestOptions, SubmitOptions
from fatsqsh.model.references import is_local_base, parse_base
from fatsqsh.model.request import Request
from fatsqsh.model.result import Answer
from fatsqsh.model.result import Status as Status
from fatsqsh.resolve import lookup as cached
from fatsqsh.resolve.request import request_from, settings_from
from fatsqsh.support import context, report, tasks
from fatsqsh.support.errors import Failure as Failure
from fatsqsh.support.errors import UsageError as UsageError
from fatsqsh.support.listener import Listener as Listener
from fatsqsh.support.listener import Outcome as Outcome
from fatsqsh.support.masking import mask
from fatsqsh.support.option import Values, read_options

if TYPE_CHECKING:
    from fatsqsh.ops.prune_options import PruneOptions
    from fatsqsh.ops.pruning import PruneReport
    from fatsqsh.slurm.step import Step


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
        # The step is worked out on first use, which is after the call has ended.
        self._context = context.current()
        self._steps: dict[bool, Step] = {}
        self._is_kept = False

    @property
    def srun_args(self) -> list[str]:
        """The options that make pyxis start the image. Prune spares it while this result exists."""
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
        """A command for the container that installs if it must, and then becomes `words`."""
        if isinstance(words, str):
            raise UsageError("command() takes a list of words, such as ['pytest', '-x']")
        return [*self.step().command, *words]

    def variables(self) -> dict[str, str]:
        """What `fatsqsh build` exports."""
        return self._answer.variables()

    def step(self, with_secrets: bool = True) -> Step:
        """`srun_args`, `env` and `command()` in one record. Without secrets it may be printed."""
        from fatsqsh.slurm.step import step

        request = self._request
        if request is None:
            raise Failure(Cause.TIMEOUT, f"there is nothing to launch: {self.reason}")
        if with_secrets not in self._steps:
            seconds = request.settings.cache_timeout
            late = f"the files that the job needs did not answer in {seconds:g}s"
            with _inside(self._context):
                self._steps[with_secrets] = tasks.within(
                    seconds,
                    Failure(Cause.TIMEOUT, late),
                    lambda: step(request, self._answer, with_secrets=with_secrets),
                )
        return self._steps[with_secrets]

    def __repr__(self) -> str:
        return f"<fatsqsh.Result {self.status} {self.image}>"


def build(*, listener: Listener | None = None, **options: Unpack[RequestOptions]) -> Result:
    """The fat image, built if nobody has built it. Whatever goes wrong, the base."""
    from fatsqsh.resolve.ensure import ensure

    with _inside(context.Context(listener)):
        return _answer(read_options(RequestOptions, options), ensure)


def lookup(*, listener: Listener | None = None, **options: Unpack[RequestOptions]) -> Result:
    """The fat image if it is there, else the base. It never builds, waits or uses the network."""
    with _inside(context.Context(listener)):
        return _answer(read_options(RequestOptions, options), cached.lookup)


def submit(*, listener: Listener | None = None, **options: Unpack[SubmitOptions]) -> Result:
    """Like `build`, but a CPU-only Slurm job does the building."""
    from fatsqsh.slurm import submit as slurm
    from fatsqsh.slurm.builder_options import builder_from, timeout_from

    with _inside(context.Context(listener)):
        values = read_options(SubmitOptions, options)
        builder = builder_from(values)
        timeout = timeout_from(values)
        return _answer(values, lambda request: slurm.submit(request, builder, timeout))


def key(*, listener: Listener | None = None, **options: Unpack[RequestOptions]) -> str:
    """The 16 hex digits that name the request's image."""
    with _inside(context.Context(listener)):
        request = request_from(read_options(RequestOptions, options))
        for reference in request.missing_files():
            report.note(f"{reference} does not exist; the key will be another once it does")
        return request.key


def prune(*, listener: Listener | None = None, **options: Unpack[PruneOptions]) -> PruneReport:
    """Remove what is old, then the least recently used until the cache is within its budget."""
    from fatsqsh.cache.layout import Cache
    from fatsqsh.ops import pruning
    from fatsqsh.ops.prune_options import PruneOptions

    with _inside(context.Context(listener)):
        values = read_options(PruneOptions, options)
        settings = settings_from(values)
        cache = Cache(settings.cache_dir, settings.cache_timeout)
        cache.exists()  # raises a failure if its file system hangs
        budget = values.laid_over(pruning.Budget())
        return pruning.prune(cache, budget, values.dry_run, values.work_dir)


def _answer(values: Values, ask: Callable[[Request], Answer]) -> Result:
    try:
        request = request_from(values)
    except Failure as failure:
        # The file system of the inputs hangs, so there is not even a key.
        base = _unread_base(values.base.strip())
        return Result(Answer(Status.FALLBACK, "", base, failure), None)
    return Result(ask(request), request)


def _unread_base(name: str) -> str:
    """The base's address, found without touching a file system."""
    if is_local_base(name):
        return os.path.abspath(name)
    return parse_base(name).address


@contextmanager
def _inside(call: context.Context) -> Iterator[None]:
    """Run in a call's context. Errors are masked here, because only it knows the call's secrets."""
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
