"""Reads a call's Dockerfile into its request. A fault in the file is refused before any work."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from fatsqsh.core import report
from fatsqsh.core.causes import InstallError
from fatsqsh.core.constants import decode_text
from fatsqsh.core.context import hide_passwords
from fatsqsh.core.dockerfile import FILES_NOTE, Dockerfile, KeyedInstruction
from fatsqsh.core.errors import UsageError
from fatsqsh.core.files import read_small_file
from fatsqsh.core.install import DETECT, Install
from fatsqsh.core.passed_variables import PROXIES
from fatsqsh.core.references import BaseImage, Scratch, parse_registry_image
from fatsqsh.core.request import Request
from fatsqsh.core.values import Values
from fatsqsh.plan.dockerfile.instructions import UNKNOWN, StagePlan
from fatsqsh.plan.dockerfile.stages import SCRATCH, Stage, Stages, text_of
from fatsqsh.plan.dockerfile.steps import Paths, Run, SecretMount, Step
from fatsqsh.plan.inputs import names_a_path
from fatsqsh.sources.context import ContextScan

_WHOLE_CONTEXT = Paths((".",))


class DockerfileReader:
    def __init__(self, values: Values, arch: str, read_base: Callable[[str], BaseImage]) -> None:
        self._read_base = read_base
        self._path: str = os.path.abspath(values.dockerfile)
        self._context = os.path.realpath(values.source)
        self._text = _read(values.dockerfile)
        self._target: str = values.target or ""
        self._given = {name: value for one in values.build_arg for name, value in one.items()}
        hide_passwords(" ".join([self._text, *self._given.values()]))
        self._steps: list[Step] = []
        self._images: dict[str, BaseImage] = {}
        self._planned: dict[int, StagePlan] = {}
        with _as_usage_error():
            self._stages = Stages(self._name(), self._text, self._given, arch)
            self._replacement = read_base(values.base) if values.base else None
            target = self._stages.target(self._target)
            self._has_workdir = self._plan(target).has_workdir
        if self._replacement and self._stages.first_image not in self._images:
            report.note(
                f"--base replaces {self._stages.first_image}, which this target does not use"
            )
        self.base = self._images.pop(target.image)

    def complete(self, request: Request) -> Request:
        """Give `request` the Dockerfile and its context. Its recipe goes on top."""
        install = _on_top(request.recipe.install, self._steps)
        context_is_source = _reads_the_source(install)
        scan = ContextScan(self._context, self._path, request.settings)
        hashes: dict[int, str] = {}
        with _as_usage_error():
            for step in self._steps:
                for paths in (paths for paths in step.paths if not paths.stage):
                    is_known = UNKNOWN not in "".join([*paths.patterns, *paths.excludes])
                    with self._stages.at(step.line):
                        files = scan.add(paths if is_known else _WHOLE_CONTEXT)
                    hashes[step.line] = hashes.get(step.line, "") + FILES_NOTE + files
            if context_is_source:
                with self._stages.at(1):
                    scan.add(_WHOLE_CONTEXT)
        instructions = [
            KeyedInstruction(one.start_line, text_of(one) + hashes.get(one.start_line, ""))
            for one in self._stages.instructions
        ]
        if self._stages.escape != "\\":
            instructions.insert(0, KeyedInstruction(1, f"# escape={self._stages.escape}"))
        declared = self._stages.declared_args
        for name in sorted(self._given.keys() - declared - set(PROXIES)):
            report.note(f"--build-arg {name} is not used: {self._stages.name} has no such ARG")
        dockerfile = Dockerfile(
            self._stages.name,
            self._text,
            self._target,
            build_args={
                name: self._given[name] for name in sorted(self._given) if name in declared
            },
            proxies={name: self._given[name] for name in PROXIES if name in self._given},
            instructions=instructions,
            other_images=self._images,
            urls=[url for step in self._steps for url in step.urls],
            has_workdir=self._has_workdir,
            context_is_source=context_is_source,
        )
        recipe = request.recipe._replace(install=install, dockerfile=dockerfile)
        option_files = [*request.option_files, os.path.realpath(self._path)]
        return request._replace(recipe=recipe, checkout=scan.checkout(), option_files=option_files)

    def _name(self) -> str:
        directory, name = os.path.split(self._path)
        path = os.path.join(os.path.realpath(directory), name)
        return path.removeprefix(f"{self._context}/")

    def _plan(self, stage: Stage) -> StagePlan:
        """Plan `stage` and those that it takes files from, and note their images."""
        if stage.number in self._planned and stage.number >= 0:
            return self._planned[stage.number]
        plan = self._planned[stage.number] = StagePlan(self._stages, stage, base=None)
        with self._stages.at(stage.lineage[0].line):
            self._images[stage.image] = self._image_of(stage)
        self._steps += [step for step in plan.steps if step not in self._steps]
        for step in plan.steps:
            for paths in (paths for paths in step.paths if paths.stage):
                self._plan(self._stages.source(paths.stage, step.line))
        return plan

    def _image_of(self, stage: Stage) -> BaseImage:
        name = stage.image
        if self._replacement and name == self._stages.first_image:
            return self._replacement
        if name == SCRATCH:
            return Scratch()
        # FROM may name a file of this machine, as --base may. --from must not leave the context.
        is_file = stage.number >= 0 and (name.startswith(("/", ".")) or name.endswith(".sqsh"))
        try:
            if is_file and "://" not in name:
                return self._read_base(os.path.join(os.path.dirname(self._path), name))
            return parse_registry_image(name)
        except UsageError:
            raise ValueError(f"{name!r} is neither a stage nor the name of an image") from None


@contextmanager
def _as_usage_error() -> Iterator[None]:
    try:
        yield
    except InstallError as error:
        raise UsageError(str(error).replace(UNKNOWN, "")) from None


def _read(path: str) -> str:
    try:
        text = decode_text(read_small_file(path))
    except OSError as error:
        raise UsageError(f"--dockerfile: cannot read {path}: {error.strerror}") from None
    except UnicodeError:
        text = "\0"
    if "\0" in text:
        raise UsageError(f"--dockerfile: {path} is not text; save it as UTF-8")
    return text.replace("\r\n", "\n")


def _on_top(install: Install, steps: list[Step]) -> Install:
    """Nothing is detected, and the secrets of the Dockerfile's mounts join the recipe's."""
    mounts = [one for step in steps if isinstance(step.action, Run) for one in step.action.mounts]
    secrets = [mount.name for mount in mounts if isinstance(mount, SecretMount)]
    return install._replace(
        requirements=tuple(path for path in install.requirements if path != DETECT),
        wheels=tuple(path for path in install.wheels if path != DETECT),
        secrets=tuple(dict.fromkeys([*install.secrets, *secrets])),
    )


def _reads_the_source(install: Install) -> bool:
    if install.requirements or install.wheels or install.finish:
        return True
    if any(step.requirements or step.project or step.inputs for step in install.steps):
        return True
    return any(map(names_a_path, install.package_lines))
