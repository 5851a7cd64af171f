"""Builds one image and publishes it, with its manifest and log."""

from __future__ import annotations

import time
import traceback
from collections.abc import Sequence
from contextlib import suppress

from fatsqsh.bake.base import Base, open_base
from fatsqsh.bake.graft import build_by_graft, graft_layered_entry
from fatsqsh.bake.layered import build_layered
from fatsqsh.bake.manifest import complete_manifest, describe_install
from fatsqsh.bake.output import BuildOutput
from fatsqsh.bake.plain import build_plainly
from fatsqsh.bake.step_runner import StepRunner
from fatsqsh.bake.tarball import get_tarball
from fatsqsh.cache import events, failures
from fatsqsh.cache.catalog import manifest_of
from fatsqsh.cache.claim import Claim
from fatsqsh.cache.entry import Entry, has_newer_format, peek
from fatsqsh.cache.layout import Slot
from fatsqsh.cache.logs import BuildLog
from fatsqsh.cache.marks import use
from fatsqsh.cache.publish import Staged, publish, publish_manifest, staging
from fatsqsh.guest.errors import Cause
from fatsqsh.guest.installing.replaced import describe
from fatsqsh.model.manifest import Manifest, Part, Stamp, Validators
from fatsqsh.model.request import Method, Request
from fatsqsh.runtime.choose import choose_runtime
from fatsqsh.runtime.workdir import work_directory
from fatsqsh.sources import base_source, change_since, tarball_source
from fatsqsh.sources.source import Fetched
from fatsqsh.sources.validators import note_fetched
from fatsqsh.squashfs.superblock import ImageError
from fatsqsh.support import report, tasks
from fatsqsh.support.errors import Failure, NeedsPlainBuild, Superseded
from fatsqsh.support.units import MIB, show_duration, show_size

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
    log.publish(entry.stamp.name or request.key)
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
        self.fat_slot = claim.cache.image(request.key)
        self.layered_slot = claim.cache.stack(request.key)
        self._rejected: dict[Slot, Entry | None] = {}
        self.began = time.monotonic()
        self.tarball_validators = Validators()
        self.base_validators = Validators()

    @property
    def validators(self) -> Validators:
        """As far as they are known, which a failed build needs too."""
        return self.tarball_validators._replace(base=self.base_validators.base)

    def run(self) -> Entry:
        _require_our_format(self.fat_slot)
        if self.request.settings.layered:
            _require_our_format(self.layered_slot)
            # Neither would do for the caller, so whichever kind we make replaces its like.
            self._rejected = {slot: peek(slot) for slot in (self.fat_slot, self.layered_slot)}
        events.expire(self.cache)
        if layered := self._layers_to_graft():
            with suppress(ImageError):  # they may still be built anew, or the plain way
                return self._graft_layers(layered)
        runtime = choose_runtime(self.request.settings.runtime)
        with (
            work_directory(self.request.settings.work_dir, may_linger=True) as work,
            tasks.Task(lambda: get_tarball(self.request, work, self._note_fetched)) as tarball,
        ):
            fetched = base_source(self.request).fetch(work)
            self.base_validators = fetched.validators
            with open_base(fetched) as base:
                with suppress(ImageError):  # unsquashfs may read what we cannot
                    base.require_architecture(self.request.arch)
                with StepRunner(self.request, runtime, work, tarball) as runner:
                    return self._build(runner, base)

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

    def _note_fetched(self, fetched: Fetched) -> None:
        self.tarball_validators = fetched.validators
        if self.replaces:
            note_fetched(self.request, self.replaces.stamp.validators, fetched.validators)

    def _build(self, runner: StepRunner, base: Base) -> Entry:
        method = self.request.settings.method
        why_plain = "asked for with --method"
        build_on_overlay = build_layered
        if not self.request.settings.layered:
            self._require_space(base.image.superblock.bytes_used)
            build_on_overlay = build_by_graft
        if method != Method.PLAIN:
            try:
                with staging(self.claim) as staged:
                    return self._publish(staged, build_on_overlay(runner, base, staged), runner)
            except NeedsPlainBuild as error:
                why_plain = str(error)
            except ImageError as error:
                why_plain = f"cannot graft onto the base: {error}"
        if method == Method.GRAFT:
            raise Failure(Cause.RUNTIME, f"{why_plain}; --method auto would build the plain way")
        self._require_space(base.image.superblock.bytes_used)
        report.note(f"building the plain way ({why_plain})")
        with staging(self.claim) as staged:
            return self._publish(staged, build_plainly(runner, base, staged, why_plain), runner)

    def _layers_to_graft(self) -> Entry | None:
        """The key's layered entry, if a fat image is wanted and may be made of it."""
        settings = self.request.settings
        if settings.layered or settings.refresh or settings.method == Method.PLAIN:
            return None
        entry = use(self.cache, self.layered_slot)
        if entry is None or change_since(self.request, entry.stamp.validators):
            return None
        return entry

    def _graft_layers(self, layered: Entry) -> Entry:
        report.note("grafting its layers into a fat image; nothing is installed")
        self._require_space(sum(path.stat().st_size for path in layered.below))
        with staging(self.claim) as staged:
            checksum = graft_layered_entry(layered, staged)
            base_source(self.request).require_unchanged()
            entry = self._publish_image(staged, layered.stamp._replace(below=None), checksum)
        self._describe(entry, manifest_of(self.cache, self.layered_slot.name))
        return entry

    def _require_space(self, base_size: int) -> None:
        space = self.cache.space()
        needed = base_size + MIB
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
        getting_source = ("download", "unpack tarball", "unpack checkout")
        seconds = report.seconds_in(*getting_source, *runner.performed)
        seconds += sum(layer.seconds_saved for layer in output.layers)
        replaced = list(runner.answer.replaced)
        if replaced:
            report.note(describe(replaced))
        stamp = Stamp(
            validators=self.validators,
            install_seconds=round(seconds, 1),
            replaced=replaced[:_MOST_REPLACED] or None,
            below=output.below,
        )
        entry = self._publish_image(staged, stamp, output.checksum)
        self._describe(entry, describe_install(output, runner))
        events.record_layers(self.cache, self.request.key, [one.reused for one in output.layers])
        return entry

    def _publish_image(self, staged: Staged, stamp: Stamp, checksum: Sequence[Part]) -> Entry:
        slot = self.fat_slot
        if stamp.below:
            slot = self.layered_slot
        replaces = self.replaces
        if self.request.settings.layered:
            replaces = self._rejected.get(slot)
        with report.step("publish"):
            staged.seal(slot, stamp, checksum)
            entry = publish(staged, slot, replaces)
        whole = use(self.cache, slot)
        if whole is None:
            message = f"{entry.path} lost a layer or its base as it was published; try again"
            raise Failure(Cause.CHANGED, message)
        return whole

    def _describe(self, entry: Entry, install: Manifest) -> None:
        seconds = time.monotonic() - self.began
        manifest = complete_manifest(install, self.request, entry, self.journal.steps, seconds)
        publish_manifest(self.claim, entry, manifest)
        failures.forget(self.cache, self.request.key)
        how = f"method: {manifest.method}"
        if entry.below:
            how = f"layered, {show_size(entry.size)} of its own"
        report.note(f"built {entry.path} in {show_duration(seconds)} ({how})")


def _require_our_format(slot: Slot) -> None:
    if has_newer_format(slot):
        raise Failure(Cause.FORMAT, f"{slot.path} is of a newer format; upgrade fatsqsh")
