"""Gives each option its value: from its flag, or else its variable, or else a file of settings."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple, TypeVar

from fatsqsh.core import context, tasks
from fatsqsh.core.causes import Cause
from fatsqsh.core.errors import Failure, UsageError
from fatsqsh.core.options import (
    NOT_FOR_PROJECTS,
    NOT_SETTINGS,
    OPTIONS_OF_SRUN,
    SETTINGS,
    Option,
    flag_of,
    one_of,
    options_in,
)
from fatsqsh.core.recipe import INSTALL_KEYS, RECIPE_TABLES, check_names
from fatsqsh.core.request import Launcher, Settings
from fatsqsh.core.settings_files import Project, SettingsFile, nearest_project, user_and_site_files

Record = TypeVar("Record", bound=NamedTuple)

_YES = ("1", "true", "yes", "y", "on")
_NO = ("0", "false", "no", "n", "off")
# The lists of all the files apply, and then the call's own.
_ADD_UP = ("mount", "env", "build_arg")


class Origin(NamedTuple):
    """Where an option's value came from."""

    place: str  # a flag, a variable or a file's path
    given: object  # the value as it stood there
    is_file: bool = False


class Values(SimpleNamespace):
    """The parsed options of one call. An unset option is None, False or an empty list."""

    project: Project | None
    origins: dict[str, list[Origin]]  # of the options that are set, also to an empty text

    def laid_over(self, defaults: Record) -> Record:
        """`defaults`, with each field replaced by the option of the same name if that is set."""
        record = defaults
        for name, value in vars(self).items():
            if name in record._fields and value not in (None, []):
                record = record._replace(**{name: value})
        return record

    def is_a_flag(self, name: str) -> bool:
        return any(origin.place.startswith("--") for origin in self.origins.get(name, ()))

    def is_from_a_file(self, name: str) -> bool:
        return bool(self.file_of(name))

    def file_of(self, name: str) -> str:
        """The path of the file of settings that has set an option, if one has."""
        return next((one.place for one in self.origins.get(name, ()) if one.is_file), "")


def read_options(group: type, given: Mapping[str, object]) -> Values:
    """Raises a failure if the file system of a file of settings hangs."""
    values = read_flags_and_variables(group, given)
    if values.no_config:
        return values
    seconds = getattr(values, "cache_timeout", None) or Settings("").cache_timeout
    late = f"the files of settings did not answer in {seconds:g}s (see --no-config)"
    # Only a request has a project. No directory may tell `prune` or the hook what to do.
    start = (values.source or ".") if "base" in options_in(group) else None
    values.project, files = tasks.within(
        seconds, Failure(Cause.TIMEOUT, late), lambda: _files(start)
    )
    for file in files:
        _fill_from(file, values)
    return values


def read_flags_and_variables(group: type, given: Mapping[str, object]) -> Values:
    """Parse what was `given`, and take from the variables whatever is absent or None."""
    options = options_in(group)
    for name in given:
        if name not in options:
            raise UsageError(f"unknown option {name!r}; the choices are: {', '.join(options)}")
    values = Values(project=None, origins={})
    for name, option in options.items():
        origin = _flag_or_variable(name, option, given.get(name))
        name = option.stands_for or name
        setattr(values, name, _parse_flag_or_variable(option, origin))
        if origin:
            values.origins[name] = [origin]
        if origin and name == "mount":
            values.mount = [mount._replace(origin=origin.place) for mount in values.mount]
    return values


def _flag_or_variable(name: str, option: Option, given: object) -> Origin | None:
    if given is not None:
        return Origin(flag_of(name), given)
    if not option.has_variable:
        return None
    environ = context.environ()
    variables = [f"FATSQSH_{(option.stands_for or name).upper()}"]
    if name.startswith("container_"):
        variables.append(f"PYXIS_{name.upper()}")
    origins = [Origin(variable, environ[variable]) for variable in variables if variable in environ]
    return max(origins, key=lambda origin: bool(origin.given), default=None)


def _parse_flag_or_variable(option: Option, origin: Origin | None) -> object:
    if origin is None:
        return _parse(option, None)
    given = origin.given
    try:
        if not origin.place.startswith("--"):  # an empty variable counts as unset
            given = option.split(str(given)) if option.split else given or None
        return _parse(option, given)
    except (UsageError, ValueError) as error:
        raise UsageError(f"{origin.place}: {error}") from None


def _files(start: str | None) -> tuple[Project | None, list[SettingsFile]]:
    project = nearest_project(start) if start else None
    return project, [*(project.files if project else ()), *user_and_site_files()]


def _fill_from(file: SettingsFile, values: Values) -> None:
    """Every setting is checked, also one that this command does not have."""
    for key, given in file.table.items():
        if file.is_of_project and key in RECIPE_TABLES:
            continue
        if key == "source" and file.has_dockerfile:  # see `Project.context_for_dockerfile`
            continue
        try:
            name, option = _setting(key, file)
            value = _parse_setting(key, option, given, file.path.parent)
        except UsageError as error:
            raise UsageError(f"{file.path}: {error}") from None
        if not hasattr(values, name):
            continue
        origin = Origin(str(file.path), given, is_file=True)
        earlier = [one for one in values.origins.get(name, ()) if one.given != ""]
        if name in _ADD_UP:
            assert isinstance(value, list)
            if name == "mount":  # a site's file serves all nodes, and not all may have the path
                about = {"origin": f"{file.path}: mounts", "is_optional": file.is_of_site}
                value = [mount._replace(**about) for mount in value]
            setattr(values, name, value + getattr(values, name))
            values.origins[name] = [*earlier, origin]
        elif not earlier and not _is_overruled(name, value, values):
            setattr(values, name, value)
            values.origins[name] = [origin]


def _is_overruled(name: str, value: object, values: Values) -> bool:
    """An empty `$URL` is a mistake that no file may cover up, and --no-layered asks for no stub."""
    if value is Launcher.HOOK:
        return getattr(values, "layered", None) is False
    return name == "tarball" and name in values.origins


def _setting(key: str, file: SettingsFile) -> tuple[str, Option]:
    if key in NOT_SETTINGS:
        raise UsageError(f"{key!r} is for one call, and no setting; pass --{key}")
    if key in OPTIONS_OF_SRUN:
        raise UsageError(f"{key!r} is an option of srun, and no setting; pass --{key}")
    if key == "tool":
        raise UsageError("[tool.fatsqsh] is for a pyproject.toml; here, leave that line out")
    if key in RECIPE_TABLES:
        raise UsageError(f"[{key}] is part of a recipe, which belongs in a project's file")
    if file.is_of_project and key in INSTALL_KEYS and key not in SETTINGS:
        raise UsageError(f"{key!r} belongs under an [install] line")
    check_names([key], [*SETTINGS, *(RECIPE_TABLES if file.is_of_project else ())], "setting")
    name, option = SETTINGS[key]
    if file.is_of_project and name in NOT_FOR_PROJECTS:
        advice = "put it in ~/.config/fatsqsh/config.toml"
        raise UsageError(f"a project may not set {key!r}, since it acts on the host; {advice}")
    return name, option


def _parse_setting(key: str, option: Option, given: object, directory: Path) -> object:
    if key in ("env", "build-arg") and isinstance(given, dict):
        given = [f"{name}={value}" for name, value in given.items()]
    if option.is_switch and not isinstance(given, bool):
        raise UsageError(f"{key} must be true or false")
    # A number has no unit, and would mean seconds to us but minutes to Slurm.
    if not option.is_switch and type(given) in (int, float):
        given = str(given)
    items: Sequence[object] = given if option.split and isinstance(given, list) else [given]
    if not option.is_switch and not all(isinstance(item, str) for item in items):
        raise UsageError(f"{key} must be {'a list of strings' if option.split else 'a string'}")
    if option.anchor:
        anchored = [option.anchor(str(item), directory) for item in items if item]
        given = anchored if option.split else "".join(anchored)
    try:
        return _parse(option, given)
    except (UsageError, ValueError) as error:
        raise UsageError(f"{key}: {error}") from None


def _parse(option: Option, given: object) -> object:
    if option.is_switch:
        if given and isinstance(given, str):
            return one_of(_YES + _NO)(given.lower()) in _YES
        return option.default if given is None else bool(given)
    if option.split:
        if not isinstance(given, list | tuple):
            given = [given]
        texts = [_as_text(option, item) for item in given]
        return [option.parse(text) for text in texts if text]
    text = _as_text(option, given)
    if not text:
        return None
    return option.parse(text)


def _as_text(option: Option, given: object) -> str:
    """Spell a keyword's value as its flag would be, so that both pass the same checks."""
    if given is None:
        return ""
    if isinstance(given, str | os.PathLike):
        text = os.fsdecode(given)
        if "\0" in text:
            raise UsageError("it holds a NUL character")
        return text
    if option.unit is not None and type(given) is int:
        return f"{given}{option.unit}"
    if option.unit is not None and type(given) is float:
        return f"{given:f}{option.unit}"
    raise UsageError(f"its value cannot be of type {type(given).__name__}")
