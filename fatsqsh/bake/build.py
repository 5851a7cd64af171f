"""Builds one image and publishes it, with its manifest and log."""

from __future__ import annotations

import os
import time
import traceback
from collections.abc import Mapping, Sequence
from contextlib import suppress

from msgspec.structs import replace

from fatsqsh.bake.builder import Builder, ContainerBuilder
from fatsqsh.bake.image import Written, write_image
from fatsqsh.bake.source_tree import get_source_tree
from fatsqsh.bake.stack import Stack, on_either_root, open_base
from fatsqsh.bake.step_runner import StepRunner
from fatsqsh.cache import events, failures, snapshots
from fatsqsh.cache.catalog import BuildLog, keep_manifest, manifest_of
from fatsqsh.cache.claim import Claim
from fatsqsh.cache.entry import Entry, has_newer_format, peek
from fatsqsh.cache.kernels import clear_kernels
from fatsqsh.cache.layout import Slot
from fatsqsh.cache.marks import use
from fatsqsh.cache.publish import Staged, publish, publish_manifest, staging
from fatsqsh.cache.verify import may_build_on
from fatsqsh.container.choose import choose_runtime
from fatsqsh.container.site import require_all_in_the_key
from fatsqsh.container.workdir import work_directory
from fatsqsh.core import context, report, tasks
from fatsqsh.core.build_records import describe_replacements
from fatsqsh.core.causes import Cause
from fatsqsh.core.context import mask
from fatsqsh.core.errors import Failure, Superseded
from fatsqsh.core.files import user_name
from fatsqsh.core.manifest import JobStart, Manifest, Part, Stamp, Validators
from fatsqsh.core.request import Method, Request
from fatsqsh.core.units import MIB, show_duration, show_size, show_time
from fatsqsh.core.version import __version__
from fatsqsh.export.graft import graft_layered_entry
from fatsqsh.node.stack import NodeTrees
from fatsqsh.sources.changes import note_fetched
from fatsqsh.sources.inputs import (
    base_source,
    change_since,
    fetch_other_images,
    image_source,
    source_to_install,
)
from fatsqsh.sources.live import record_reads, remember_refusal
from fatsqsh.sources.remote_versions import RequiredUrls
from fatsqsh.sources.revision import revision_of
from fatsqsh.sources.source import Fetched
from fatsqsh.squashfs.superblock import ImageError

_CLEAN_UP_SECONDS = 15


def bake(request: Request, claim: Claim, replaces: Entry | None, builder: Builder | None) -> Entry:
    log = BuildLog(claim.cache, request.key)
    seconds = request.settings.build_timeout
    timeout_message = f"the build took more than {show_duration(seconds)}; see --build-timeout"
    late = Failure(Cause.TIMEOUT, timeout_message)
    with report.recording(log.open()) as journal:
        source = request.dockerfile.name if request.dockerfile else request.source
        inputs = " and ".join(map(str, filter(None, [request.base, source])))
        report.note(f"building {request.key} from {inputs}")
        build = _Build(request, claim, replaces, journal)
        try:
            entry = tasks.within(seconds, late, lambda: build.run(builder), _CLEAN_UP_SECONDS)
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
        self.other_images: dict[str, Fetched] = {}
        self.urls = RequiredUrls(request)

    @property
    def validators(self) -> Validators:
        """The validators known so far. A failed build records them too."""
        return replace(
            self.tarball_validators,
            base=self.base_validators.base,
            git=self.request.git_state,
            urls=self.urls.versions or None,
            images={name: one.validators.base for name, one in self.other_images.items()} or None,
        )

    def run(self, builder: Builder | None) -> Entry:
        _refuse_newer_format(self.fat_slot)
        if self.request.settings.layered:
            _refuse_newer_format(self.layered_slot)
            # The caller rejected any fat image or layered entry, so the build may replace either.
            self._rejected = {slot: peek(slot) for slot in (self.fat_slot, self.layered_slot)}
        if not self.request.settings.is_private:
            require_all_in_the_key(self.request.recipe.install.pass_env, self.request.variables)
        events.expire(self.cache)
        if layered := self._layers_to_graft():
            with suppress(ImageError):  # if the graft fails, go on to a full build
                return self._graft_layers(layered)
        trees = NodeTrees(self.request.settings, self.cache)
        builder = builder or ContainerBuilder(choose_runtime(self.request.settings.runtime), trees)
        with (
            trees,
            work_directory(self.request.settings.work_dir, may_linger=True) as work,
            tasks.Task(lambda: get_source_tree(self.request, work, self._note_fetched)) as source,
        ):
            fetched = base_source(self.request).fetch(work)
            self.base_validators = fetched.validators
            self.other_images = fetch_other_images(self.request, work)
            paths = [image.path for image in (fetched, *self.other_images.values())]
            self.cache.restrict(self.cache.readers_of(paths))
            with open_base(fetched, self.request.arch) as base:
                runner = StepRunner(
                    self.request, builder, work, source, self.urls, self.other_images
                )
                return on_either_root(runner, base, self.cache, self._build)

    def record_failure(self, failure: Failure, log: BuildLog) -> Failure:
        failure.log = str(log.path)
        ending = f"failed: {failure}"
        if failure.cause is Cause.INTERNAL:
            ending = traceback.format_exc()
        with suppress(Failure):  # the cache itself may be what fails
            log.end_with(ending)
            if failure.cause in (Cause.RECIPE, Cause.SECRET):
                failures.remember(self.cache, self.request, failure, self.validators)
            if failure.cause is Cause.NOT_LIVE:
                remember_refusal(self.cache, self.request, str(failure))
        return failure

    def _note_fetched(self, fetched: Fetched) -> None:
        self.tarball_validators = fetched.validators
        if self.replaces:
            note_fetched(self.request, self.replaces.stamp.validators, fetched.validators)

    def _build(self, stack: Stack) -> Entry:
        if stack.why_plain or not self.request.settings.layered:
            self._require_space(stack.base.image.superblock.bytes_used)
        with staging(self.claim) as staged:
            return self._publish(staged, write_image(stack, staged), stack)

    def _layers_to_graft(self) -> Entry | None:
        """The key's layered entry, if a fat image is wanted and can be grafted from that entry."""
        settings = self.request.settings
        if settings.layered or settings.refresh or settings.method == Method.PLAIN:
            return None
        entry = use(self.cache, self.layered_slot)
        if entry is None or entry.id == self.request.stale_build:
            return None
        if change_since(self.request, entry.stamp.validators):
            return None
        if not may_build_on(self.cache, [*entry.below[1:], entry.path]):
            return None
        return entry

    def _graft_layers(self, layered: Entry) -> Entry:
        report.note("grafting its layers into a fat image; nothing is installed")
        self.cache.restrict(self.cache.readers_of([*layered.below, layered.path]))
        self._require_space(sum(path.stat().st_size for path in layered.below))
        with staging(self.claim) as staged:
            checksum = graft_layered_entry(layered, staged)
            base_source(self.request).require_unchanged()
            entry = self._publish_image(staged, replace(layered.stamp, below=None), checksum)
        self._publish_manifest(entry, manifest_of(self.cache, self.layered_slot.name))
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

    def _publish(self, staged: Staged, written: Written, stack: Stack) -> Entry:
        runner = stack.runner
        if not self.request.settings.is_private:  # nobody else will look for it by its key
            for image in (self.request.base, *self.request.other_images.values()):
                image_source(image, self.request).require_unchanged()
            source_to_install(self.request).require_unchanged()
        # Add up the time that a job on the base image would spend, which each hit saves.
        getting_source = ("download", "unpack tarball", "unpack checkout")
        seconds = report.seconds_in(*getting_source, *runner.performed)
        seconds += sum(layer.seconds_saved for layer in stack.used_layers)
        replaced = list(runner.answer.replaced)
        if replaced:
            report.note(describe_replacements(replaced))
        stamp = Stamp(
            install_seconds=round(seconds, 1),
            below=written.below,
            validators=self.validators,
            replaced=replaced or None,
            start=_job_start(self.request),
        )
        if self.request.is_observed:
            record_reads(self.cache, self.request, runner.plan.tree, runner.opened)
        entry = self._publish_image(staged, stamp, written.checksum)
        self._publish_manifest(entry, describe_install(stack, written))
        reuses = [layer.reused for layer in stack.used_layers]
        events.record_layers(self.cache, self.request.key, reuses)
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
        published = use(self.cache, slot)
        if published is None:
            message = f"{entry.path} lost a layer or its base as it was published; try again"
            raise Failure(Cause.CHANGED, message)
        return published

    def _publish_manifest(self, entry: Entry, install: Manifest) -> None:
        seconds = time.monotonic() - self.began
        manifest = complete_manifest(install, self.request, entry, self.journal.steps, seconds)
        keep_manifest(self.cache, entry.stamp.name or self.request.key)  # of the replaced build
        publish_manifest(self.claim, entry, manifest)
        failures.forget(self.cache, self.request.key)
        if self.request.is_live:
            remember_refusal(self.cache, self.request, reason="")
        if self.request.checkout:
            snapshots.discard(self.cache, self.request.snapshot_name)
        if self.request.settings.refresh:
            clear_kernels(self.cache, self.request.key)
        took = show_duration(seconds)
        if self.request.settings.is_private:
            report.note(f"built in {took}")
        elif entry.below:
            size = show_size(entry.size)
            report.note(f"built {self.request.key} in {took} ({size} of its own)")
        else:
            report.note(f"built {entry.path} in {took} (method: {manifest.method})")


def _job_start(request: Request) -> JobStart:
    job_env = request.recipe.job_env
    return JobStart(
        source_dir=request.recipe.install.source_dir,
        job_env={name: value for name, value in job_env.items() if mask(value) == value},
        had_tarball=request.tarball is not None,
        checkout=request.installed_checkout and request.installed_checkout.path,
        is_live=request.is_live,
        job_cache=request.recipe.job_cache or None,
        has_workdir=request.has_workdir,
    )


def _refuse_newer_format(slot: Slot) -> None:
    if has_newer_format(slot):
        raise Failure(Cause.FORMAT, f"{slot.path} is of a newer format; upgrade fatsqsh")


def describe_install(stack: Stack, written: Written) -> Manifest:
    """The part of the manifest that stays valid when a layered entry becomes a fat image."""
    runner = stack.runner
    layers = [layer.use() for layer in stack.used_layers]
    return Manifest(
        runtime=runner.builder.name,
        method=Method.PLAIN if stack.why_plain else Method.GRAFT,
        method_reason=stack.why_plain,
        layer=next(reversed(layers), None),
        layers=layers,
        lies_on=[lower.slot for lower in written.below or () if lower.slot] or None,
        tarball_sha256=runner.source.result().sha256,
        packages=runner.answer.packages,
        replaced=runner.answer.replaced,
        project=min(runner.answer.projects, default=None),
        requirements=[mask(line) for line in runner.answer.requirements],
    )


def complete_manifest(
    install: Manifest, request: Request, entry: Entry, steps: Mapping[str, float], seconds: float
) -> Manifest:
    return replace(
        install,
        key=request.key,
        id=entry.id,
        fatsqsh=__version__,
        built=show_time(time.time()),
        host=os.uname().nodename,
        owner=user_name(os.geteuid()),
        job=context.environ().get("SLURM_JOB_ID"),
        seconds=round(seconds, 3),
        install_seconds=entry.stamp.install_seconds,
        steps=steps,
        inputs=request.inputs(),
        validators=entry.stamp.validators or Validators(),
        size=entry.size,
        checksum=entry.stamp.checksum,
        revision=revision_of(request),
    )
