"""Reads a recipe and merges its profiles."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from types import MappingProxyType
from typing import Any, NamedTuple

from fatsqsh.guest.common import decode_text
from fatsqsh.guest.recipe import Install, InstallerName, StepTable
from fatsqsh.model import recipe_values as values
from fatsqsh.model.recipe_steps import read_steps, step_as_table
from fatsqsh.support.errors import UsageError
from fatsqsh.support.limits import read_small_file
from fatsqsh.support.records import JsonObject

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

# These say how to ask for an image, and not what is in it.
_NOT_KEYED = ("secrets", "needs-source")


def as_table(install: Install) -> JsonObject:
    """The values under their names in TOML."""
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
_INSTALL_KEYS = tuple(name for name in DEFAULTS if name != "steps")


class Additions(NamedTuple):
    """What a call's options add to its recipe."""

    project: bool = False  # a checkout has a project at its top, and no recipe
    packages: Sequence[str] = ()
    constraints: Sequence[str] = ()


class Recipe(NamedTuple):
    install: Install = Install()
    job_env: Mapping[str, str] = MappingProxyType({})
    profiles: tuple[str, ...] = ()
    text: str = ""
    additions: Additions = Additions()  # `install` includes them, and `text` does not

    def with_additions(self, additions: Additions) -> Recipe:
        install = self.install
        if additions.project:
            project = StepTable("step 1", project=".")
            install = install._replace(requirements=(), wheels=(), steps=(project,))
        if additions.packages:
            packages = StepTable(
                "packages",
                packages=tuple(additions.packages),
                constraints=tuple(additions.constraints),
            )
            install = install._replace(steps=(*install.steps, packages))
        return self._replace(install=install, additions=additions)

    def keyed(self) -> JsonObject:
        """What counts in the key: the values that are not the defaults."""
        table = as_table(self.install)
        for name in _NOT_KEYED:
            del table[name]
        return {name: value for name, value in table.items() if value != DEFAULTS[name]}


def load_recipe(path: str | None, profiles: Sequence[str]) -> Recipe:
    if path is None:
        if profiles:
            raise UsageError(
                f"--profile {profiles[0]} needs a recipe that defines it; pass --recipe"
            )
        return Recipe()
    try:
        return parse_recipe(decode_text(read_small_file(path)), profiles)
    except OSError as error:
        message = f"cannot read the recipe {path}: {error.strerror}; check --recipe"
        raise UsageError(message) from None
    except UnicodeError:
        raise UsageError(f"the recipe {path} is not text; save it as UTF-8") from None
    except UsageError as error:
        raise UsageError(f"recipe {path}: {error}") from None


def parse_recipe(text: str, profiles: Sequence[str] = ()) -> Recipe:
    import tomllib  # here, so that a request without a recipe does not wait for it

    try:
        document = tomllib.loads(text)
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise UsageError(f"not valid TOML: {error}") from None
    for name in document:
        if name in _INSTALL_KEYS:
            raise UsageError(f"{name!r} belongs under an [install] line")
    values.check_names(document, ("install", "step", "profiles", "job-env"), "table")

    steps = read_steps(document.get("step", []))
    install = Install(requirements=()) if steps else Install()  # steps turn detection off
    install = install._replace(**_fields(document.get("install", {}), "install"))
    defined = {}
    for name, table in values.table(document.get("profiles", {}), "profiles").items():
        defined[name] = _fields(table, f"profiles.{name}")
    for step in steps:
        if step.profile is not None:
            defined.setdefault(step.profile, {})
    values.check_names(profiles, defined, "profile")
    # In the recipe's order, so that the order of the flags does not change the key.
    chosen = tuple(name for name in defined if name in profiles)
    for name in chosen:
        install = _with_profile(install, defined[name])
    tables = [step.table for step in steps if step.profile in (None, *chosen)]
    install = install._replace(steps=tuple(tables))
    _check_secrets(install)
    return Recipe(install, _job_env(document.get("job-env", {})), chosen, text)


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


def _fields(value: object, where: str) -> Mapping[str, Any]:
    """A table's values, checked, under their names in `Install`."""
    table = values.table(value, where)
    values.check_names(table, _INSTALL_KEYS, f"[{where}] key")
    fields = {}
    for name, item in table.items():
        fields[name.replace("-", "_")] = _value(name, item, f"{name} in [{where}]")
    return fields


def _value(name: str, value: object, where: str) -> object:
    match name:
        case "wheel-deps" | "needs-source":
            return values.boolean(value, where)
        case "env":
            return values.variables(value, where)
        case "salt":
            return values.string(value, where)
        case "installer":
            values.check_names([values.string(value, where)], ("pip", "uv"), "installer")
            return InstallerName(value)
        case "source-dir":
            return values.source_dir(values.string(value, where), where)
        case "requirements" | "wheels":
            return values.paths_in_source(values.strings(name, value, where), where)
        case "pass-env" | "secrets":
            return values.variable_names(values.strings(name, value, where), where)
        case _:
            return values.strings(name, value, where)


def _job_env(table: object) -> Mapping[str, str]:
    variables = {}
    for name, value in values.table(table, "job-env").items():
        if not values.VARIABLE.fullmatch(name):
            raise UsageError(
                f"{name!r} in [job-env] is not a variable's name; use letters, digits and _"
            )
        if type(value) is int:
            value = str(value)
        variables[name] = values.string(value, f"{name} in [job-env]")
        values.check_names(
            PLACEHOLDER.findall(variables[name]), PLACEHOLDERS, "[job-env] placeholder"
        )
    return variables
