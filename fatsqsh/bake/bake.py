"""Builds one image and publishes it, with its manifest and log."""

from __future__ import annotations

import os
import time
import traceback
from contextlib import suppress

from fatsqsh.bake.base import Base, open_base
from fatsqsh.bake.graft import build_by_graft
from fatsqsh.bake.plain import build_plainly
from fatsqsh.bake.step_runner import BuildOutput, StepRunner
from fatsqsh.bake.tarball import fetch_tarball
from fatsqsh.cache import events, failures
from fatsqsh.cache.claim import Claim
from fatsqsh.cache.entry import Entry, has_newer_format
from fatsqsh.cache.logs import BuildLog
from fatsqsh.cache.publish import Staged, publish, publish_manifest, staging
from fatsqsh.guest.errors import Cause
from fatsqsh.model.manifest import Manifest, Stamp, TarballValidators, Validators
from fatsqsh.model.references import LocalFile
from fatsqsh.model.request import Request
from fatsqsh.runtime.choose import choose_runtime
from fatsqsh.runtime.workdir import work_directory
from fatsqsh.squashfs.superblock import ImageError
from fatsqsh.support import context, report, tasks
from fatsqsh.support.errors import Failure, NeedsPlainBuild, Superseded
from fatsqsh.support.records import from_json
from fatsqsh.support.units import MIB, show_duration, show_size, show_time
from fatsqsh.support.version import __version__

_CLEAN_UP_SECONDS = 15
# What a job on the base image would spend, and so what each hit saves.
_INSTALL_STEPS = (
    "download",
    "unpack tarball",
    "setup",
    "source",
    "requirements",
    "wheels",
    "finish",
)


def bake(request: Request, claim: Claim, replaces: Entry | None) -> Entry:
    cache, key, seconds = claim.cache, request.key, request.settings.build_timeout
    log = BuildLog(cache, key)
    late = Failure(
        Cause.TIMEOUT, f"the build took more than {show_duration(seconds)}; see --build-timeout"
    )
    with report.recording(log.open()) as journal:
        report.note(f"building {key} from {request.base} and {request.tarball}")
        build = _Build(request, claim, replaces, journal)
        try:
            entry = tasks.within(seconds, late, build.run, _CLEAN_UP_SECONDS)
        except Superseded:
            log.discard()
            raise
        except Exception as error:
            failure = Failure.of(error)
            failure.log = str(log.path)
            ending = (
                traceback.format_exc() if failure.cause == Cause.INTERNAL else f"failed: {failure}"
            )
            with suppress(Failure):
                log.end_with(ending)
                if failure.cause == Cause.RECIPE:
                    failures.remember(cache, key, failure, build.validators)
            raise failure from None
    log.publish()
    return entry


class _Build:
    def __init__(
        self, request: Request, claim: Claim, replaces: Entry | None, journal: report.Journal
    ) -> None:
        self.request, self.claim, self.replaces, self.journal = request, claim, replaces, journal
        self.cache, self.slot = claim.cache, claim.cache.image(request.key)
        self.fetched: dict[str, TarballValidators] = {}  # filled in by `fetch_tarball`
        self.base_digest: str | None = None
        self.began = time.monotonic()

    @property
    def validators(self) -> Validators:
        return Validators(self.fetched.get("tarball"), self.base_digest)

    def run(self) -> Entry:
        if has_newer_format(self.slot):
            raise Failure(Cause.FORMAT, f"{self.slot.path} is of a newer format; upgrade fatsqsh")
        events.expire(self.cache)
        runtime = choose_runtime(self.request.settings.runtime)
        with (
            work_directory(self.request.settings.work_dir) as work,
            tasks.Task(lambda: fetch_tarball(self.request, work, self.fetched)) as tarball,
            open_base(self.request, self.cache, runtime, work) as base,
        ):
            self.base_digest = base.digest
            self.require_room(base)
            runner = StepRunner(self.request, runtime, work, tarball)
            why_plain = "asked for with --method"
            if self.request.settings.method != "plain":
                try:
                    with staging(self.claim) as staged:
                        return self.publish(staged, build_by_graft(runner, base, staged), runner)
                except (NeedsPlainBuild, ImageError) as error:
                    why_plain = (
                        f"cannot graft onto the base: {error}"
                        if isinstance(error, ImageError)
                        else str(error)
                    )
                    if self.request.settings.method == "graft":
                        raise Failure(
                            Cause.RUNTIME, f"{why_plain}; --method auto would build the plain way"
                        ) from None
            report.note(f"building the plain way ({why_plain})")
            with staging(self.claim) as staged:
                return self.publish(staged, build_plainly(runner, base, staged, why_plain), runner)

    def require_room(self, base: Base) -> None:
        total, free = self.cache.space()
        needed = base.image.superblock.bytes_used + MIB
        if total and free < needed:
            raise Failure(
                Cause.SPACE,
                f"the image would not fit: it needs over {show_size(needed)} and {self.cache.root} has "
                f"{show_size(free)} of free space; make room with `fatsqsh prune --min-free`",
            )

    def publish(self, staged: Staged, output: BuildOutput, runner: StepRunner) -> Entry:
        for file in (self.request.base, self.request.tarball):
            if isinstance(file, LocalFile) and LocalFile.at(file.path) != file:
                raise Failure(
                    Cause.CHANGED, f"{file} changed during the build; try again once it is complete"
                )
        install_seconds = round(report.seconds_in(*_INSTALL_STEPS) + output.reused_seconds, 1)
        with report.step("publish"):
            stamp = Stamp(validators=self.validators, install_seconds=install_seconds)
            staged.seal(self.slot, stamp, output.checksum)
            entry = publish(staged, self.slot, self.replaces)
        seconds = time.monotonic() - self.began
        manifest = from_json(Manifest, output.manifest_fields)._replace(
            key=self.request.key,
            id=entry.id,
            fatsqsh=__version__,
            built=show_time(time.time()),
            host=os.uname().nodename,
            job=context.environ().get("SLURM_JOB_ID"),
            runtime=runner.runtime.name,
            seconds=round(seconds, 3),
            install_seconds=install_seconds,
            steps=self.journal.steps,
            inputs=self.request.inputs(),
            validators=self.validators,
            tarball_sha256=runner.tarball.result().sha256,
            size=entry.size,
            checksum=entry.stamp.checksum,
            packages=runner.packages,
        )
        publish_manifest(self.claim, entry, manifest)
        failures.forget(self.cache, self.request.key)
        report.note(f"built {entry.path} in {show_duration(seconds)} (method: {manifest.method})")
        return entry
