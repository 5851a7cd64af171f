"""Reads and checks a recipe with its [[step]] tables, and merges its profiles.

Throughout, the parameter `where` names a value's place in the recipe, for error messages.
"""

from __future__ import annotations

import posixpath
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from enum import StrEnum
from types import MappingProxyType
from typing import Any, NamedTuple

import msgspec

from fatsqsh.core.constants import NEVER_PASSED, decode_text
from fatsqsh.core.dockerfile import Dockerfile
from fatsqsh.core.errors import UsageError
from fatsqsh.core.files import read_small_file
from fatsqsh.core.install import COMMAND_LINE_STEP, Install, InstallerName, StepTable, Variables
from fatsqsh.core.records import JsonObject

PROJECT_FILE = "fatsqsh.toml"
RECIPE_TABLES = ("install", "step", "profiles", "job-env", "job-cache")

# What each {placeholder} of [job-env] becomes in the job's shell.
PLACEHOLDERS = MappingProxyType(
    {
        "job": "${SLURM_JOB_ID:-local$$}",
        "step": "${SLURM_STEP_ID:-0}",
        "rank": "${SLURM_PROCID:-0}",
        "local-rank": "${SLURM_LOCALID:-0}",
    }
)
PLACEHOLDER = re.compile(r"(?<!\$)\{([a-z][a-z_-]*)\}")

# Left out of the key: these values affect how an image is requested, not its content.
_NOT_KEYED = ("secrets", "needs-source")

# The key that sets a step's kind, and the other keys that a step of that kind may have.
_KEYS_BY_STEP_KIND = {
    "requirements": ("packages", "args"),
    "packages": ("args",),
    "run": (),
    "project": ("extras", "groups", "args"),
}
_FOR_ANY_STEP = ("inputs", "env", "profile")
_STEP_KEYS = (*_KEYS_BY_STEP_KIND, "args", "extras", "groups", *_FOR_ANY_STEP)

# The types that a value in a recipe may have, as an error message describes them.
_Strings = tuple[str, ...]
_Table = dict[str, Any]
_VariableValue = str | int  # no float, since 9.0 and 9.10 would not stay the text that was written
_TYPES_IN_WORDS: Mapping[object, str] = {
    bool: "true or false",
    str: "a string in quotes",
    _VariableValue: "a string in quotes",
    _Strings: 'a list of strings, like {key} = ["…"]',
    _Table: "a table",
    list[_Table]: "a list of tables; write [[step]], with two pairs of brackets",
}

VARIABLE = re.compile(r"[A-Za-z_][A-Za-z0-9_]*")

_FORBIDDEN_SOURCE_DIRS = r"/($|(proc|sys|dev|run|var/run|var/lock|\.fatsqsh)(/|$))"


def as_table(install: Install) -> JsonObject:
    """`install` as a table with the recipe's TOML key names."""
    table: JsonObject = {}
    for field, value in install._asdict().items():
        if field == "steps":
            value = [step_as_table(step) for step in install.steps]
        elif field == "env":
            value = dict(install.env)
        elif isinstance(value, tuple):
            value = list(value)
        elif isinstance(value, InstallerName):
            value = value.value
        table[field.replace("_", "-")] = value
    return table


DEFAULTS = MappingProxyType(as_table(Install()))
INSTALL_KEYS = tuple(name for name in DEFAULTS if name != "steps")


class Additions(NamedTuple):
    """What a call's options add to its recipe."""

    project: bool = False  # a checkout has a project at its top, and no recipe
    packages: Sequence[str] = ()
    constraints: Sequence[str] = ()


class CacheScope(StrEnum):
    """Which jobs may share a compiler's cache."""

    CONTENTS = "contents"  # it finds its files by a hash of their inputs, so every commit may
    COMMIT = "commit"


class Recipe(NamedTuple):
    install: Install = Install()
    job_env: Mapping[str, str] = MappingProxyType({})
    profiles: tuple[str, ...] = ()
    job_cache: Mapping[str, CacheScope] = MappingProxyType({})
    dockerfile: Dockerfile | None = None  # `install` goes on top of it

    def with_additions(self, additions: Additions) -> Recipe:
        install = self.install
        if additions.project:
            install = install.with_top_project()
        if additions.packages:
            packages = StepTable(
                COMMAND_LINE_STEP,
                packages=tuple(additions.packages),
                constraints=tuple(additions.constraints),
            )
            install = install._replace(steps=(*install.steps, packages))
        return self._replace(install=install)

    def keyed(self) -> JsonObject:
        """What counts in the key: the values that are not the defaults."""
        table = as_table(self.install)
        for name in _NOT_KEYED:
            del table[name]
        return {name: value for name, value in table.items() if value != DEFAULTS[name]}


def load_recipe(path: str | None, profiles: Sequence[str], settings: Collection[str]) -> Recipe:
    """A project's file may have these `settings` beside the recipe."""
    if path is None:
        if profiles:
            raise UsageError(
                f"--profile {profiles[0]} needs a recipe that defines it; pass --recipe"
            )
        return Recipe()
    try:
        text = decode_text(read_small_file(path))
        is_of_project = path.endswith((PROJECT_FILE, "pyproject.toml")) or "tool.fatsqsh" in text
        return parse_recipe(text, profiles, settings if is_of_project else ())
    except OSError as error:
        message = f"cannot read the recipe {path}: {error.strerror}; check --recipe"
        raise UsageError(message) from None
    except UnicodeError:
        raise UsageError(f"the recipe {path} is not text; save it as UTF-8") from None
    except UsageError as error:
        raise UsageError(f"recipe {path}: {error}") from None


def parse_toml(text: str) -> dict[str, Any]:
    import tomllib  # here, so that a request without a recipe does not wait for it

    try:
        return tomllib.loads(text)
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise UsageError(f"not valid TOML: {error}") from None


def tool_table(pyproject: Mapping[str, Any]) -> dict[str, Any] | None:
    tools = _as(_Table, pyproject.get("tool", {}), "[tool]")
    if "fatsqsh" not in tools:
        return None
    return dict(_as(_Table, tools["fatsqsh"], "[tool.fatsqsh]"))


def parse_recipe(text: str, profiles: Sequence[str] = (), settings: Collection[str] = ()) -> Recipe:
    """`text` is a recipe or a project's file. Its `settings` are no part of the recipe."""
    document = parse_toml(text)
    if (table := tool_table(document)) is not None:
        document = table
    document = {name: value for name, value in document.items() if name not in settings}
    for name in document:
        if name in INSTALL_KEYS:
            raise UsageError(f"{name!r} belongs under an [install] line")
    check_names(document, RECIPE_TABLES, "table")

    steps = read_steps(document.get("step", []))
    install = Install(requirements=()) if steps else Install()  # steps turn detection off
    install = install._replace(**_install_fields(document.get("install", {}), "install"))
    defined = {}
    for name, profile in _as(_Table, document.get("profiles", {}), "[profiles]").items():
        defined[name] = _install_fields(profile, f"profiles.{name}")
    for step in steps:
        if step.profile is not None:
            defined.setdefault(step.profile, {})
    check_names(profiles, defined, "profile")
    # In the recipe's order, so that the order of the flags does not change the key.
    chosen = tuple(name for name in defined if name in profiles)
    for name in chosen:
        install = _with_profile(install, defined[name])
    tables = [step.table for step in steps if step.profile in (None, *chosen)]
    install = install._replace(steps=tuple(tables))
    _check_secrets(install)
    job_env = _job_env(document.get("job-env", {}))
    return Recipe(install, job_env, chosen, job_cache=_job_cache(document.get("job-cache", {})))


def _with_profile(install: Install, profile: Mapping[str, Any]) -> Install:
    """Lists are appended, `env` is merged, and other values are replaced."""
    for field, value in profile.items():
        if field == "env":
            value = tuple(sorted(dict(install.env + value).items()))
        elif isinstance(value, tuple):
            value = getattr(install, field) + value
        install = install._replace(**{field: value})
    return install


def _check_secrets(install: Install) -> None:
    keyed = {*install.pass_env, *dict(install.env)}
    for step in install.steps:
        keyed.update(dict(step.env))
    for name in keyed.intersection(install.secrets):
        raise UsageError(f"{name} is in secrets, so it cannot be in pass-env or env too")


def _install_fields(value: object, where: str) -> Mapping[str, Any]:
    """A table's values, checked, under their names in `Install`."""
    table = _as(_Table, value, f"[{where}]")
    check_names(table, INSTALL_KEYS, f"[{where}] key")
    fields = {}
    for key, item in table.items():
        fields[key.replace("-", "_")] = _value_of(key, item, f"{key} in [{where}]")
    return fields


def _value_of(key: str, value: object, where: str) -> object:
    """The checked value of a key in [install], in a profile or in a step."""
    match key:
        case "wheel-deps" | "needs-source":
            return _as(bool, value, where)
        case "salt" | "profile":
            return _as(str, value, where)
        case "env":
            return _as_env(value, where)
        case "installer":
            check_names([_as(str, value, where)], ("pip", "uv"), "installer")
            return InstallerName(value)
        case "source-dir":
            return _as_source_dir(_as(str, value, where), where)
        case "project":
            (path,) = _as_paths_in_source((_as(str, value, where),), where)
            return posixpath.normpath(path)
        case "requirements" | "wheels" | "inputs":
            return _as_paths_in_source(_as(_Strings, value, where), where)
        case "pass-env" | "secrets":
            return _as_variable_names(_as(_Strings, value, where), where)
        case "extras" | "groups":
            return _as_names(_as(_Strings, value, where), where)
        case _:
            return _as(_Strings, value, where)


def _job_env(table: object) -> Mapping[str, str]:
    variables = _as_variables(table, "[job-env]")
    for text in variables.values():
        check_names(PLACEHOLDER.findall(text), PLACEHOLDERS, "[job-env] placeholder")
    return variables


def _job_cache(table: object) -> Mapping[str, CacheScope]:
    scopes = _as_variables(table, "[job-cache]")
    check_names(scopes.values(), [one.value for one in CacheScope], "[job-cache] value")
    return {name: CacheScope(scope) for name, scope in scopes.items()}


class ConditionalStep(NamedTuple):
    table: StepTable
    profile: str | None  # None for a step that every request has


def read_steps(value: object) -> list[ConditionalStep]:
    tables = _as(list[_Table], value, "step")
    return [_read_step(table, f"step {number}") for number, table in enumerate(tables, 1)]


def step_as_table(step: StepTable) -> JsonObject:
    """What counts in the key: the values that are set."""
    table: JsonObject = {}
    for key, value in step._asdict().items():
        if key == "name" or not value:
            continue
        if key == "env":
            table[key] = dict(step.env)
        else:
            table[key] = list(value) if isinstance(value, tuple) else value
    return table


def _read_step(table: Mapping[str, object], name: str) -> ConditionalStep:
    check_names(table, _STEP_KEYS, f"key in {name}:")
    fields: dict[str, Any] = {}
    for key, value in table.items():
        fields[key] = _value_of(key, value, f"{key} in {name}")
    kind = next((key for key in _KEYS_BY_STEP_KIND if fields.get(key)), None)
    if kind is None:
        raise UsageError(f"{name} does nothing; give it requirements, packages, run or project")
    for key in fields:
        if key not in (kind, *_KEYS_BY_STEP_KIND[kind], *_FOR_ANY_STEP):
            advice = "make them two steps" if key in _KEYS_BY_STEP_KIND else "remove it"
            raise UsageError(f"{key} in {name} does not go with {kind}; {advice}")
    profile = fields.pop("profile", None)
    return ConditionalStep(StepTable(name, **fields), profile)


def _as_names(names: tuple[str, ...], where: str) -> tuple[str, ...]:
    for name in names:
        if not re.fullmatch(r"[A-Za-z0-9][\w.-]*", name):
            raise UsageError(f"{where}: {name!r} is not a name; give each as a string of its own")
    return tuple(sorted(set(names)))


def _as(kind: Any, value: object, where: str) -> Any:
    """`value` as a `kind`, which is one of `_TYPES_IN_WORDS`. `where` begins with its key."""
    try:
        converted = msgspec.convert(value, kind)
    except msgspec.ValidationError:
        expected = _TYPES_IN_WORDS[kind].format(key=where.split()[0])
        raise UsageError(f"{where} must be {expected}") from None
    items = converted if kind is _Strings else [converted]
    if any(isinstance(item, str) and "\0" in item for item in items):
        raise UsageError(f"{where} holds a NUL character; remove it")
    return converted


def _as_source_dir(text: str, where: str) -> str:
    path = "/" + posixpath.normpath(text).lstrip("/")
    if not text.startswith("/") or re.match(_FORBIDDEN_SOURCE_DIRS, path):
        raise UsageError(
            f"{where} must be an absolute path in the image, like /opt/src, "
            "outside /proc, /dev, /run"
        )
    return path


def _as_paths_in_source(paths: tuple[str, ...], where: str) -> tuple[str, ...]:
    for path in paths:
        if not path or path.startswith("/") or ".." in path.split("/"):
            raise UsageError(
                f"{where}: {path!r} is not inside the tarball or the checkout; "
                "give a path from its top"
            )
    return paths


def _as_variable_names(names: tuple[str, ...], where: str) -> tuple[str, ...]:
    for name in names:
        if not VARIABLE.fullmatch(name):
            raise UsageError(f"{where}: {name!r} is not a variable's name; give names alone")
        if name.startswith(NEVER_PASSED):
            raise UsageError(f"{where}: {name} makes an import that starts MPI hang; remove it")
    return names


def _as_variables(table: object, where: str) -> dict[str, str]:
    variables = {}
    for name, value in _as(_Table, table, where).items():
        if not VARIABLE.fullmatch(name):
            raise UsageError(
                f"{name!r} in {where} is not a variable's name; use letters, digits and _"
            )
        variables[name] = str(_as(_VariableValue, value, f"{name} of {where}"))
    return variables


def _as_env(table: object, where: str) -> Variables:
    """Name and value pairs, sorted so that their order in the recipe does not change the key."""
    variables = _as_variables(table, where)
    _as_variable_names(tuple(variables), where)
    return tuple(sorted(variables.items()))


def check_names(names: Iterable[str], known: Iterable[str], what: str) -> None:
    choices = list(known)
    for name in names:
        if name in choices:
            continue
        from difflib import get_close_matches

        if nearest := get_close_matches(name.lower(), choices, 1):
            raise UsageError(f"unknown {what} {name!r}; did you mean {nearest[0]!r}?")
        known_names = ", ".join(choices) or "none"
        raise UsageError(f"unknown {what} {name!r}; the choices are: {known_names}")
