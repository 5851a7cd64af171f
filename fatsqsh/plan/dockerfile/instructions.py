"""Follows a stage's instructions, and gives its steps and its image's configuration.

A call plans each stage before it has the base, to refuse a faulty file and to learn which files
count in the key. A word that a variable of the base may decide then ends with UNKNOWN.
"""

from __future__ import annotations

import csv
import posixpath
import re
import shlex
from collections.abc import Mapping

from e2b_dockerfile_utils import (
    DockerfileHeredoc,
    ShellLex,
    chomp_heredoc_content,
    parse_heredoc,
)
from e2b_dockerfile_utils import DockerfileInstruction as Instruction

from fatsqsh.container.image_config import ImageConfig
from fatsqsh.container.root_files import mode_after
from fatsqsh.core.context import mask
from fatsqsh.plan.dockerfile.stages import Stage, Stages, flags_of, text_of
from fatsqsh.plan.dockerfile.steps import (
    BindMount,
    CacheMount,
    Configure,
    Copy,
    Download,
    GitClone,
    Heredoc,
    Paths,
    Run,
    RunMount,
    SecretMount,
    Step,
    TmpfsMount,
)

UNKNOWN = "\0"

_LONGEST_IN_A_NAME = 48  # characters of an instruction
_WITHOUT_EFFECT = (
    *("LABEL", "MAINTAINER", "EXPOSE", "VOLUME", "HEALTHCHECK", "STOPSIGNAL"),
    "ONBUILD",  # in its own stage
)
# --chown has no effect, since every file of an image belongs to whoever starts it.
_COPY_FLAGS = ("chown", "chmod", "link", "exclude")
_FLAGS = {
    "COPY": (*_COPY_FLAGS, "from", "parents"),
    "ADD": (*_COPY_FLAGS, "checksum", "keep-git-dir", "unpack"),
    "RUN": ("mount", "network"),
}
_MOUNT_FIELDS = {
    "bind": ("target", "from", "source", "rw", "ro"),
    "cache": ("target", "from", "source", "rw", "ro", "id", "sharing", "mode", "uid", "gid"),
    "secret": ("target", "source", "id", "env", "required", "ro", "mode", "uid", "gid"),
    "ssh": ("target", "id", "required", "mode", "uid", "gid"),
    "tmpfs": ("target", "size", "rw"),
}
_MOUNT_ALIASES = {
    "dst": "target",
    "destination": "target",
    "src": "source",
    "readonly": "ro",
    "readwrite": "rw",
}
_GIT_URL = re.compile(r"(git|ssh)://.+|https?://[^#]+\.git(#.*)?")
_SCP_URL = re.compile(r"^(\w+@[\w.-]+):/?")


class StagePlan:
    """The steps of a stage, after those of the stages that it begins with."""

    def __init__(self, stages: Stages, stage: Stage, base: ImageConfig | None) -> None:
        """`base` is None in a call's own plan. Raises InstallError."""
        self.steps: list[Step] = []
        self.config = base or ImageConfig()
        self.has_workdir = False
        self._stages = stages
        self._base = base
        self._variables: dict[str, str] = {}  # of ARG and ENV alike: the later one wins
        self._directories: list[str] = []
        for self._stage in stage.lineage:
            stages.require_buildable(self._stage)
            self._has_own_command = False
            for instruction in self._stage.instructions:
                with stages.at(instruction.start_line):
                    self._follow(instruction)

    def last_step(self, is_target: bool) -> Step | None:
        """Makes the last WORKDIR, and in the target stage writes the image's configuration."""
        if not is_target and not self._directories:
            return None
        action = Configure(self.config if is_target else None)
        name = f"{self._stages.name}:{self._stage.line} settings"
        return Step(self._stage.line, name, action, tuple(self._directories))

    def _follow(self, instruction: Instruction) -> None:
        keyword = instruction.name
        if keyword in _WITHOUT_EFFECT:
            return
        flags = flags_of(instruction, *_FLAGS.get(keyword, ()))
        words = instruction.args
        if not words and not (instruction.json and keyword in ("CMD", "ENTRYPOINT")):
            raise ValueError(f"{keyword} needs an argument")
        match keyword:
            case "ARG":
                for name, value in self._stages.arguments(instruction, self._expand):
                    self._variables[name] = value
            case "ENV":
                self._set_env(words)
            case "WORKDIR":
                directory = self._absolute(self._expand(words[0]))
                self.config = self.config._replace(directory=directory)
                self._directories.append(directory)
                self.has_workdir = True
            case "USER":
                self.config = self.config._replace(user=self._expand(words[0]))
            case "SHELL":
                if not instruction.json:
                    raise ValueError('SHELL needs a list in JSON, such as ["/bin/bash", "-c"]')
                self.config = self.config._replace(shell=tuple(words))
            case "CMD":
                self.config = self.config._replace(command=shlex.join(self._words(instruction)))
                self._has_own_command = True
            case "ENTRYPOINT":
                self.config = self.config._replace(entrypoint=shlex.join(self._words(instruction)))
                if not self._has_own_command:
                    self.config = self.config._replace(command="")
            case "RUN":
                self._add_step(instruction, self._run(instruction, flags))
            case _:
                self._add_step(instruction, self._copy(instruction, flags))

    def _add_step(self, instruction: Instruction, action: Copy | Run) -> None:
        text = " ".join(mask(text_of(instruction)).split())
        text = re.sub(r" --mount=\S+", "", text)
        if len(text) > _LONGEST_IN_A_NAME:
            text = text[: _LONGEST_IN_A_NAME - 3] + "..."
        line = instruction.start_line
        name = f"{self._stages.name}:{line} {text}"
        self.steps.append(Step(line, name, action, tuple(self._directories)))
        self._directories.clear()

    def _expand(self, word: str, keeps_quotes: bool = False) -> str:
        variables = {**(self._base.env if self._base else {}), **self._variables}
        names = re.findall(r"\$\{?(\w+)", word)
        is_unknown = not self._base and any(UNKNOWN in variables.get(n, UNKNOWN) for n in names)
        lexer = ShellLex(
            self._stages.escape,
            skip_process_quotes=keeps_quotes,
            env=variables,
            skip_unset_env=is_unknown,
        )
        return lexer.process_word(word) + (UNKNOWN if is_unknown else "")

    def _absolute(self, path: str) -> str:
        return "/" + posixpath.normpath(posixpath.join(self.config.directory, path)).lstrip("/")

    def _set_env(self, words: list[str]) -> None:
        """All the values of one ENV see the variables as they were before it."""
        pairs = zip(words[::3], words[1::3], strict=True)
        env = {self._expand(name): self._expand(value) for name, value in pairs}
        for name, value in env.items():
            if not name:
                raise ValueError("ENV needs a name before each =")
            if "\n" in value:
                raise ValueError(f"{name} would have a line break, which Enroot cannot keep")
        self._variables |= env
        self.config = self.config._replace(env={**self.config.env, **env})

    def _words(self, instruction: Instruction) -> list[str]:
        return instruction.args if instruction.json else [*self.config.shell, *instruction.args]

    def _run(self, instruction: Instruction, flags: Mapping[str, list[str]]) -> Run:
        if network := set(flags.get("network", ())) - {"default", "host"}:
            raise ValueError(f"RUN --network={min(network)} is not supported")
        words = self._words(instruction)
        script = ""
        if heredocs := instruction.heredocs:
            if len(heredocs) == 1 and parse_heredoc(words[-1]):  # the heredoc is the command
                words[-1] = _body_of(heredocs[0])
                script = words[-1] if words[-1].startswith("#!") else ""
            else:
                words[-1] += "".join(f"\n{one.content}{one.name}" for one in heredocs)
        line = instruction.start_line
        mounts = tuple(filter(None, (self._mount(text, line) for text in flags.get("mount", ()))))
        directory, user = self.config.directory, self.config.user
        return Run(tuple(words), script, dict(self._variables), directory, user, mounts)

    def _mount(self, text: str, line: int) -> RunMount | None:
        fields = {}
        for field in next(csv.reader([text]), ()):
            name, has_value, value = field.partition("=")
            name = _MOUNT_ALIASES.get(name.lower(), name.lower())
            fields[name] = self._expand(value) if has_value else "true"
        kind = fields.pop("type", "bind")
        if kind not in _MOUNT_FIELDS:
            raise ValueError(f"RUN --mount=type={kind} is not supported")
        for name in fields.keys() - _MOUNT_FIELDS[kind]:
            raise ValueError(f"a mount of type {kind} has no field {name!r}")
        target = self._absolute(fields["target"]) if fields.get("target") else ""
        if kind == "ssh":  # as under `docker build` without --ssh
            if _is_true(fields.get("required", "false")):
                raise ValueError("a required ssh agent is not supported; mount a key as a secret")
            return None
        if kind == "secret":
            return _secret_mount(fields, target)
        if target in ("", "/"):
            raise ValueError(f"a mount of type {kind} needs a target other than /")
        if kind == "tmpfs":
            return TmpfsMount(target)
        stage = self._earlier_stage(fields.get("from", ""), line)
        paths = Paths((fields.get("source") or ".",), stage, is_literal=True)
        writable = kind == "cache"
        if "rw" in fields or "ro" in fields:
            writable = _is_true(fields["rw"]) if "rw" in fields else not _is_true(fields["ro"])
        if kind == "bind":
            return BindMount(target, paths, writable)
        seed = paths if stage else None
        return CacheMount(target, fields.get("id") or target, writable, seed)

    def _earlier_stage(self, name: str, line: int) -> str:
        if UNKNOWN in name:
            raise ValueError("a variable in `from` needs a value from ARG or ENV")
        if name and self._stages.source(name, line).number >= self._stage.number:
            raise ValueError(f"the stage {name} must end before the one that takes its files")
        return name

    def _copy(self, instruction: Instruction, flags: Mapping[str, list[str]]) -> Copy:
        def flag(name: str, default: str = "") -> str:
            return self._expand(flags.get(name, [default])[-1])

        is_add = instruction.name == "ADD"
        *sources, last = instruction.args
        if not sources or parse_heredoc(last):
            raise ValueError(f"{instruction.name} needs a source and a destination")
        patterns = []
        others: list[Heredoc | Download | GitClone] = []
        heredocs = list(instruction.heredocs)
        for word in sources:
            if heredocs and parse_heredoc(word):
                others.append(self._file_of(heredocs.pop(0)))
                continue
            source = self._expand(word)
            if is_add and _GIT_URL.fullmatch(url := _SCP_URL.sub(r"ssh://\1/", source)):
                keeps_git_dir = _is_true(flag("keep-git-dir", "false"))
                others.append(_git_clone(url, flag("checksum"), keeps_git_dir))
            elif re.match("https?://", source):
                if not is_add:
                    raise ValueError("COPY cannot download; use ADD")
                unpacks = _is_true(flag("unpack", "false"))
                others.append(Download(source, _sha256_in(flag("checksum")), unpacks))
            else:
                patterns.append(source)
        if patterns and "checksum" in flags and UNKNOWN not in "".join(patterns):
            raise ValueError("--checksum is only for a URL")
        paths = Paths(
            tuple(patterns),
            self._earlier_stage(flag("from"), instruction.start_line),
            tuple(map(self._expand, flags.get("exclude", ()))),
            _is_true(flag("parents", "false")),
        )
        destination = self._expand(last)
        slash = "/" if posixpath.basename(destination) in ("", ".") else ""
        destination = self._absolute(destination).rstrip("/") + slash or "/"
        if UNKNOWN not in flag("chmod"):
            mode_after(flag("chmod"), 0)
        unpacks = is_add and _is_true(flag("unpack", "true"))
        return Copy(paths, tuple(others), destination, flag("chmod"), unpacks)

    def _file_of(self, heredoc: DockerfileHeredoc) -> Heredoc:
        text = _body_of(heredoc)
        if heredoc.expand:
            text = self._expand(text, keeps_quotes=True)
        return Heredoc(heredoc.name, text)


def _body_of(heredoc: DockerfileHeredoc) -> str:
    return chomp_heredoc_content(heredoc.content) if heredoc.chomp else heredoc.content


def _is_true(text: str) -> bool:
    if text.lower() not in ("true", "1", "false", "0", "") and UNKNOWN not in text:
        raise ValueError(f"{text!r} is neither true nor false")
    return text.lower() in ("true", "1")


def _secret_mount(fields: Mapping[str, str], target: str) -> SecretMount:
    variable = fields.get("env", "")
    id = fields.get("id") or fields.get("source") or posixpath.basename(target) or variable
    if not id or UNKNOWN in id:
        raise ValueError("a mount of type secret needs an id")
    if not target and not variable:
        target = f"/run/secrets/{posixpath.basename(id)}"
    name = re.sub(r"\W|^(?=\d)", "_", id, flags=re.ASCII)
    return SecretMount(target, name, variable, _is_true(fields.get("required", "false")))


def _git_clone(url: str, commit: str, keeps_git_dir: bool) -> GitClone:
    repository, _, fragment = url.partition("#")
    revision, _, subdirectory = fragment.partition(":")
    return GitClone(repository, revision or "HEAD", subdirectory, commit, keeps_git_dir)


def _sha256_in(checksum: str) -> str:
    if not re.fullmatch(r"(sha256:[0-9a-f]{64})?", checksum) and UNKNOWN not in checksum:
        raise ValueError("--checksum needs sha256: and 64 hex digits")
    return checksum.removeprefix("sha256:")
