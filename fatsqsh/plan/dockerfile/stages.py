"""Parses a Dockerfile, and divides it into stages. No FROM depends on what an image holds."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace

from e2b_dockerfile_utils import DockerfileInstruction as Instruction
from e2b_dockerfile_utils import DockerfileSyntaxError, ShellLex, parse_dockerfile_ast

from fatsqsh.core.causes import Cause, InstallError
from fatsqsh.core.references import docker_arch

SCRATCH = "scratch"


@dataclass
class Stage:
    number: int  # -1 for an image that --from names
    line: int
    image: str  # the one at its bottom, also if it begins with another stage
    name: str = ""
    parent: Stage | None = None
    platform: str = ""
    instructions: list[Instruction] = field(default_factory=list)

    @property
    def lineage(self) -> list[Stage]:
        """The stages that it begins with, and then itself."""
        return [*self.parent.lineage, self] if self.parent else [self]


class Stages:
    """The constructor raises InstallError for a faulty file."""

    def __init__(self, name: str, text: str, build_args: Mapping[str, str], arch: str) -> None:
        self.name = name
        self.build_args = build_args
        self.arch = docker_arch(arch)
        self.all: list[Stage] = []
        self.global_args = _platform_args(self.arch)
        self.global_args |= {key: build_args[key] for key in self.global_args if key in build_args}
        self.declared_args = set(self.global_args)
        try:
            parsed = parse_dockerfile_ast(text)
        except DockerfileSyntaxError as error:
            raise self.error(error.line or 1, str(error).partition(": ")[2]) from None
        self.escape = parsed.escape_token
        self.instructions = parsed.instructions
        for instruction in self.instructions:
            with self.at(instruction.start_line):
                self._add(instruction)
        if not self.all:
            raise self.error(1, "there is no FROM; is it the right file?")

    def error(self, line: int, problem: str) -> InstallError:
        return InstallError(Cause.RECIPE, f"{self.name}:{line}: {problem}")

    @contextmanager
    def at(self, line: int) -> Iterator[None]:
        """Blame this line for a ValueError, which is also what the parser's library raises."""
        try:
            yield
        except ValueError as error:
            raise self.error(line, str(error)) from None

    @property
    def first_image(self) -> str:
        """The one that --base replaces."""
        return next((one.image for one in self.all if one.image != SCRATCH), SCRATCH)

    def target(self, name: str) -> Stage:
        if not name:
            return self.all[-1]
        if stage := self._named(name):
            return stage
        names = ", ".join(stage.name for stage in self.all if stage.name) or "none"
        problem = f"--target: {self.name} has no stage {name!r}; its named stages are: {names}"
        raise InstallError(Cause.RECIPE, problem)

    def source(self, name: str, line: int) -> Stage:
        """The stage that --from names. An image counts as a stage without instructions."""
        if not name.isdecimal():
            return self._named(name) or Stage(-1, line, name)
        if int(name) >= len(self.all):
            raise ValueError(f"there is no stage {name}")
        return self.all[int(name)]

    def arguments(
        self, instruction: Instruction, expand: Callable[[str], str]
    ) -> Iterator[tuple[str, str]]:
        """The names of an ARG that get a value. Set each before taking the next."""
        if not instruction.args:
            raise ValueError("ARG needs a name")
        for word in instruction.args:
            name, has_default, default = word.partition("=")
            if name in self.build_args:
                yield name, self.build_args[name]
            elif has_default:
                yield name, expand(default)
            elif name in self.global_args:
                yield name, self.global_args[name]

    def _named(self, name: str) -> Stage | None:
        return next((stage for stage in self.all if stage.name == name.lower()), None)

    def _expand(self, word: str) -> str:
        return ShellLex(self.escape, env=self.global_args, skip_unset_env=False).process_word(word)

    def _add(self, instruction: Instruction) -> None:
        if instruction.name == "ONBUILD":
            trigger = _trigger_of(instruction, self.escape)
            instruction.args = trigger.args if trigger.name == "ARG" else []
        if instruction.name in ("ARG", "ONBUILD"):
            self.declared_args.update(word.partition("=")[0] for word in instruction.args)
        if instruction.name == "FROM":
            self.all.append(self._new_stage(instruction))
        elif self.all:
            self.all[-1].instructions.append(instruction)
        elif instruction.name == "ARG":
            for name, value in self.arguments(instruction, self._expand):
                self.global_args[name] = value
        else:
            raise ValueError(f"only ARG may come before the first FROM, not {instruction.name}")

    def _new_stage(self, instruction: Instruction) -> Stage:
        match instruction.args:
            case [image]:
                name = ""
            case [image, keyword, name] if keyword.upper() == "AS":
                if self._named(name):
                    raise ValueError(f"an earlier stage has the name {name}")
            case _:
                raise ValueError("write FROM IMAGE, or FROM IMAGE AS NAME")
        stage = Stage(len(self.all), instruction.start_line, self._expand(image), name.lower())
        platforms = flags_of(instruction, "platform").get("platform", [""])
        stage.platform = self._expand(platforms[-1])
        stage.parent = self._named(stage.image) if stage.image else None
        if stage.parent:
            stage.image = stage.parent.image
            for one in stage.parent.instructions:
                if one.name == "ONBUILD":
                    stage.instructions.append(_trigger_of(one, self.escape))
        return stage

    def require_buildable(self, stage: Stage) -> None:
        """Only a stage that the target needs has to pass this."""
        if not stage.image:
            raise self.error(stage.line, "FROM names no image; its ARG needs a --build-arg")
        if not re.fullmatch(rf"((linux/)?{self.arch}(/v\d+)?|linux)?", stage.platform):
            raise self.error(stage.line, f"{stage.platform} is not this build's linux/{self.arch}")


def flags_of(instruction: Instruction, *known: str) -> dict[str, list[str]]:
    """The values of each flag. One without a value has "true"."""
    flags: dict[str, list[str]] = {}
    for flag in instruction.flags:
        name, has_value, value = flag.removeprefix("--").partition("=")
        if name not in known:
            raise ValueError(f"{instruction.name} --{name} is not supported")
        flags.setdefault(name, []).append(value if has_value else "true")
    return flags


def text_of(instruction: Instruction) -> str:
    """The instruction on one line, without its comments, and then its heredocs."""
    bodies = [f"{one.content}{one.name}" for one in instruction.heredocs]
    return "\n".join([instruction.original.strip(), *bodies])


def _trigger_of(onbuild: Instruction, escape: str) -> Instruction:
    """The instruction that ONBUILD leaves to the stages that begin with its own."""
    text = onbuild.original.strip()[len("ONBUILD") :]
    try:
        triggers = parse_dockerfile_ast(f"# escape={escape}\n{text}").instructions
    except DockerfileSyntaxError as error:
        raise ValueError(f"ONBUILD: {str(error).partition(': ')[2]}") from None
    if not triggers or triggers[0].name in ("FROM", "ONBUILD"):
        raise ValueError("ONBUILD needs an instruction other than FROM and ONBUILD")
    return replace(triggers[0], start_line=onbuild.start_line)


def _platform_args(arch: str) -> dict[str, str]:
    values = {"PLATFORM": f"linux/{arch}", "OS": "linux", "ARCH": arch, "VARIANT": ""}
    return {side + name: values[name] for side in ("BUILD", "TARGET") for name in values}
