"""Builds a Dockerfile's target stage on a stack, and first each stage that it takes files from."""

from __future__ import annotations

import errno
import math
import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path

from msgspec.structs import replace

from fatsqsh.bake.commit_layer import CommitLayers
from fatsqsh.bake.dockerfile.cache_mounts import CacheMounts
from fatsqsh.bake.dockerfile.images import config_of
from fatsqsh.bake.dockerfile.merging import merge_small_layers
from fatsqsh.bake.dockerfile.performing import Performer
from fatsqsh.bake.dockerfile.visible_files import VisibleFiles
from fatsqsh.bake.layer_key import LayerKey, index_identities, key_of_parts
from fatsqsh.bake.shared_layer import NewLayer, SharedLayer
from fatsqsh.bake.stack import Layer, Stack, open_base
from fatsqsh.cache.claim import Claim
from fatsqsh.container.image_config import ImageConfig
from fatsqsh.container.roots import Root
from fatsqsh.core import report, tasks
from fatsqsh.core.causes import InstallError
from fatsqsh.core.constants import is_under_tmp
from fatsqsh.core.dockerfile import Dockerfile
from fatsqsh.core.errors import CannotMount, Failure
from fatsqsh.core.files import remove_tree
from fatsqsh.core.manifest import Stamp
from fatsqsh.core.recipe import VARIABLE
from fatsqsh.plan.dockerfile.instructions import StagePlan
from fatsqsh.plan.dockerfile.stages import Stage, Stages
from fatsqsh.plan.dockerfile.steps import Copy, Run, Step
from fatsqsh.sources.remote_versions import RequiredUrls, Unanswered

# The errors of a path that cannot be what an instruction takes it for.
_MISTAKES = (errno.EEXIST, errno.ENOTDIR, errno.EISDIR, errno.ELOOP, errno.ENAMETOOLONG)


def build_dockerfile(stack: Stack, dockerfile: Dockerfile) -> None:
    cache_mounts = CacheMounts(stack)
    try:
        with ExitStack() as other_stages:
            _DockerfileBuild(stack, dockerfile, cache_mounts, other_stages).build_target()
    except CannotMount:
        raise
    except (Failure, InstallError) as error:
        cache_mounts.store_changed()  # the next try need not download or compile it all again
        raise error if isinstance(error, Failure) else Failure(error.cause, str(error)) from None
    cache_mounts.store_changed()


def _note_what_enroot_hides(config: ImageConfig) -> None:
    if names := [name for name in config.env if not VARIABLE.fullmatch(name)]:
        report.note(f"Enroot passes only variables that a shell can name: not {', '.join(names)}")
    if is_under_tmp(config.directory):
        report.note(f"a job has a /tmp of its own, which hides the files in {config.directory}")


class _DockerfileBuild:
    def __init__(
        self, target: Stack, dockerfile: Dockerfile, cache_mounts: CacheMounts, held: ExitStack
    ) -> None:
        self._target = target
        self._runner = target.runner
        self._request = target.runner.request
        self._dockerfile = dockerfile
        self._held = held
        self._stages = Stages(
            dockerfile.name, dockerfile.text, dockerfile.build_args, self._request.arch
        )
        self._files = VisibleFiles(target, self._stack_of)
        self._performer = Performer(self._runner, self._files, cache_mounts)
        self._stacks: dict[tuple[int, str], Stack] = {}
        self._layers: dict[str, Layer] = {}  # by key, since stages may begin with the same steps

    def build_target(self) -> None:
        stack = self._target
        stage = self._stages.target(self._dockerfile.target)
        plan, base = self._build(stage, stack)
        last = plan.last_step(is_target=True)
        assert last
        self._runner.image_user = plan.config.user
        _note_what_enroot_hides(plan.config)
        if self._request.recipe.install.has_shared_steps:
            self._add(stack, last, base, place=[stage.name])
            merge_small_layers(stack)
        else:  # only the commit's root comes after it, so it needs no layer
            merge_small_layers(stack)
            self._perform(stack.own_root(), last, base)

    def _stack_of(self, name: str) -> Stack:
        stage = self._stages.source(name, line=1)
        if (stage.number, stage.image) not in self._stacks:
            base = self._target.base
            if fetched := self._runner.other_images.get(stage.image):
                base = self._held.enter_context(open_base(fetched, self._request.arch))
            stack = self._held.enter_context(self._target.on_another_base(base).opened())
            if stage.number >= 0:
                plan, config = self._build(stage, stack)
                if last := plan.last_step(is_target=False):
                    self._add(stack, last, config, place=[stage.name])
            self._stacks[stage.number, stage.image] = stack
        return self._stacks[stage.number, stage.image]

    def _build(self, stage: Stage, stack: Stack) -> tuple[StagePlan, ImageConfig]:
        """Also returns the configuration of the stage's image."""
        image = self._dockerfile.other_images.get(stage.image, self._request.base)
        with self._stages.at(stage.lineage[0].line):
            base = config_of(image, stack.base, self._request, stack.cache)
        plan = StagePlan(self._stages, stage, base)
        for number, step in enumerate(plan.steps):
            self._add(stack, step, base, place=[stage.name, number])
        return plan, base

    def _add(self, stack: Stack, step: Step, base: ImageConfig, place: object) -> None:
        """`place` tells the step from the file's others, also after an edit."""
        for paths in (paths for paths in step.paths if paths.stage):
            self._stack_of(paths.stage)  # before this step takes a claim
        perform = partial(self._perform, step=step, base=base)
        layer = None
        try:
            versions = _url_versions(self._runner.urls, step)
            if not stack.root:
                key = self._key(stack, step, versions, place)
                layer = self._layers.get(key.key)
                if layer is None:
                    layer = _InstructionLayer(stack, step, key, versions, perform).find_or_build()
        except Unanswered as why:
            report.note(f"not sharing {step.name} or what follows it: {why}")
        if layer:
            self._layers[key.key] = layer
            stack.add(layer)
        else:
            perform(stack.own_root())

    def _key(
        self, stack: Stack, step: Step, versions: Mapping[str, str], place: object
    ) -> LayerKey:
        action = step.action
        variables: dict[str, object] = {}
        if isinstance(action, Run):
            variables = {**index_identities(self._request, ()), **action.variables}
            action = action._replace(variables={})
        files: dict[str, object] = {}
        with self._stages.at(step.line):
            for paths in step.paths:
                files |= self._files.hashes(paths)
        own = {
            "the instruction": [action, step.directories],
            "salt": self._request.recipe.install.salt,
        }
        return key_of_parts([stack.identity(), own, variables, versions, files], place)

    def _perform(self, root: Root, step: Step, base: ImageConfig) -> None:
        scratch = Path(tempfile.mkdtemp(prefix="step-", dir=self._runner.work))
        with self._stages.at(step.line), report.step(step.name):
            try:
                self._performer.perform(root, step, base, scratch)
            except OSError as error:
                if error.errno not in _MISTAKES:
                    raise
                raise ValueError(f"{error.filename}: {error.strerror}") from None
            except Failure as failure:
                if not str(failure).startswith(step.name):
                    failure.args = (f"{step.name}: {failure}",)
                raise
        self._runner.performed.add(step.name)
        tasks.Task(partial(remove_tree, scratch))


def _url_versions(urls: RequiredUrls, step: Step) -> Mapping[str, str]:
    return urls.ask_about(step.urls, step.name, env={})


class _InstructionLayer(SharedLayer):
    """As in Docker, it is reused whatever its age."""

    def __init__(
        self,
        stack: Stack,
        step: Step,
        key: LayerKey,
        versions: Mapping[str, str],
        perform: Callable[[Root], None],
    ) -> None:
        super().__init__(stack, step.name, key, versions, max_age=math.inf)
        self._step = step
        self._perform = perform

    def ask_urls(self) -> Mapping[str, str]:
        return _url_versions(self.runner.urls, self._step)

    @contextmanager
    def made(self, claim: Claim) -> Iterator[NewLayer]:
        step = self._step
        with self.stack.mounted() as root:
            self._perform(root)
            self.runner.leaks.require_clean(root.changes)
            stamp = Stamp(install_seconds=report.seconds_in(step.name))
            changes = root.changes
            # A stage's files must keep their times, which Python's bytecode records.
            if isinstance(step.action, Copy) and step.paths and not step.paths[0].stage:
                changes, below = CommitLayers(self.stack).split(changes, claim)
                stamp = replace(stamp, below=below[len(self.stack.images) :] or None)
            yield NewLayer(changes, stamp)
        self.runner.discard(root)
