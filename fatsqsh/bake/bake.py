"""Builds one image and publishes it, with its manifest and log."""

from __future__ import annotations

import os
import time
import traceback
from contextlib import suppress
from pathlib import Path

from fatsqsh.bake.base import Base, open_base
from fatsqsh.bake.graft import build_by_graft
from fatsqsh.bake.output import BuildOutput
from fatsqsh.bake.plain import build_plainly
from fatsqsh.bake.step_runner import StepRunner
from fatsqsh.bake.tarball import Tarball, open_tarball
from fatsqsh.cache import events, failures
from fatsqsh.cache.claim import Claim
from fatsqsh.cache.entry import Entry, has_newer_format
from fatsqsh.cache.logs import BuildLog
from fatsqsh.cache.publish import Staged, publish, publish_manifest, staging
from fatsqsh.guest.errors import Cause
from fatsqsh.guest.replaced import describe
from fatsqsh.model.manifest import Manifest, Stamp, Validators
from fatsqsh.model.request import Method, Request
from fatsqsh.runtime.choose import choose_runtime
from fatsqsh.runtime.workdir import work_directory
from fatsqsh.sources import base_source, tarball_source
from fatsqsh.sources.validators import note_fetched
from fatsqsh.squashfs.superblock import ImageError
from fatsqsh.support import context, report, tasks
from fatsqsh.support.errors import Failure, NeedsPlainBuild, Superseded
from fatsqsh.support.units import MIB, show_duration, show_size, show_time
from fatsqsh.support.version import __version__

_CLEAN_UP_SECONDS = 15
_MOST_REPLACED = 400  # a stamp is at most 64 KiB


def bake(request: Request, claim: Claim, replaces: Entry | None) -> Entry:
    log = BuildLog(claim.cache, request.key)
    seconds = request.settings.build_timeout
    late = f"the build took more than {show_duration(seconds)}; see --build-timeout"
    with report.recording(log.open()) as journal:
        inputs = " and ".join(map(str, filter(None, [request.base, request.source])))
        report.note(f"building {request.key} from {inputs}")
        build = _Build(request, claim, replaces, journal)
        try:
            entry = tasks.within(
                seconds, Failure(Cause.TIMEOUT, late), build.run, _CLEAN_UP_SECONDS
            )
        except Superseded:
            log.discard()
            raise
        except Exception as error:
            raise build.record_failure(Failure.of(error), log) from None
    log.publish()
    return entry


class _Build:
    def __init__(
        self, request: Request, claim: Claim, replaces: Entry | None, journal: report.Journal
    ) -> None:
        self.request = request
        self.claim = claim
        self.replaces = replaces
        self.journal = journal
        self.cache = claim.cache
        self.slot = claim.cache.image(request.key)
        self.began = time.monotonic()
        self.tarball_validators = Validators()
        self.base_validators = Validators()

    @property
    def validators(self) -> Validators:
        """As far as they are known, which a failed build needs too."""
        return self.tarball_validators._replace(base=self.base_validators.base)

    def run(self) -> Entry:
        if has_newer_format(self.slot):
            raise Failure(Cause.FORMAT, f"{self.slot.path} is of a newer format; upgrade fatsqsh")
        events.expire(self.cache)
        runtime = choose_runtime(self.request.settings.runtime)
        with (
            work_directory(self.request.settings.work_dir) as work,
            tasks.Task(lambda: self._get_tarball(work)) as tarball,
        ):
            fetched = base_source(self.request).fetch(work)
            self.base_validators = fetched.validators
            with open_base(fetched) as base:
                self._require_space(base)
                return self._build(StepRunner(self.request, runtime, work, tarball), base)

    def record_failure(self, failure: Failure, log: BuildLog) -> Failure:
        failure.log = str(log.path)
        ending = f"failed: {failure}"
        if failure.cause is Cause.INTERNAL:
            ending = traceback.format_exc()
        with suppress(Failure):  # the cache itself may be what fails
            log.end_with(ending)
            if failure.cause is Cause.RECIPE:
                failures.remember(self.cache, self.request, failure, self.validators)
        return failure

    def _get_tarball(self, work: Path) -> Tarball:
        fetched = tarball_source(self.request).fetch(work)
        self.tarball_validators = fetched.validators
        if self.replaces:
            note_fetched(self.request, self.replaces.stamp.validators, fetched.validators)
        return open_tarball(self.request, fetched, work)

    def _build(self, runner: StepRunner, base: Base) -> Entry:
        method = self.request.settings.method
        why_plain = "asked for with --method"
        if method != Method.PLAIN:
            try:
                with staging(self.claim) as staged:
                    return self._publish(staged, build_by_graft(runner, base, staged), runner)
            except NeedsPlainBuild as error:
                why_plain = str(error)
            except ImageError as error:
                why_plain = f"cannot graft onto the base: {error}"
        if method == Method.GRAFT:
            raise Failure(Cause.RUNTIME, f"{why_plain}; --method auto would build the plain way")
        report.note(f"building the plain way ({why_plain})")
        with staging(self.claim) as staged:
            return self._publish(staged, build_plainly(runner, base, staged, why_plain), runner)

    def _require_space(self, base: Base) -> None:
        space = self.cache.space()
        needed = base.image.superblock.bytes_used + MIB
        if space.total and space.free < needed:
            raise Failure(
                Cause.SPACE,
                f"the image would not fit: it needs over {show_size(needed)} and "
                f"{self.cache.root} has {show_size(space.free)} of free space; "
                "make room with `fatsqsh prune --min-free`",
            )

    def _publish(self, staged: Staged, output: BuildOutput, runner: StepRunner) -> Entry:
        base_source(self.request).require_unchanged()
        tarball_source(self.request).require_unchanged()
        # What a job on the base image would spend, and so what each hit saves.
        seconds = report.seconds_in("download", "unpack tarball", *runner.performed)
        seconds += sum(layer.seconds_saved for layer in output.layers)
        replaced = list(runner.answer.replaced)
        if replaced:
            report.note(describe(replaced))
        stamp = Stamp(
            validators=self.validators,
            install_seconds=round(seconds, 1),
            replaced=replaced[:_MOST_REPLACED] or None,
        )
        with report.step("publish"):
            staged.seal(self.slot, stamp, output.checksum)
            entry = publish(staged, self.slot, self.replaces)
        elapsed = time.monotonic() - self.began
        publish_manifest(self.claim, entry, self._manifest(entry, output, runner, elapsed))
        failures.forget(self.cache, self.request.key)
        report.note(f"built {entry.path} in {show_duration(elapsed)} (method: {output.method})")
        return entry

    def _manifest(
        self, entry: Entry, output: BuildOutput, runner: StepRunner, seconds: float
    ) -> Manifest:
        return Manifest(
            key=self.request.key,
            id=entry.id,
            fatsqsh=__version__,
            built=show_time(time.time()),
            host=os.uname().nodename,
            job=context.environ().get("SLURM_JOB_ID"),
            runtime=runner.runtime.name,
            method=output.method,
            method_reason=output.method_reason,
            layer=output.layers[-1].use() if output.layers else None,
            layers=[layer.use() for layer in output.layers],
            seconds=round(seconds, 3),
            install_seconds=entry.stamp.install_seconds,
            steps=self.journal.steps,
            inputs=self.request.inputs(),
            validators=self.validators,
            tarball_sha256=runner.tarball.result().sha256,
            size=entry.size,
            checksum=entry.stamp.checksum,
            packages=runner.answer.packages,
            replaced=runner.answer.replaced,
        )
