"""What a step's layer depends on: its key, and which part of that has changed since last time."""

from __future__ import annotations

import hashlib
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from fatsqsh.guest.inputs import Inputs
from fatsqsh.guest.installing.dependencies import InstallRequirements
from fatsqsh.guest.requirements.grammar import Flag
from fatsqsh.guest.requirements.targets import Kind
from fatsqsh.guest.steps import Step
from fatsqsh.guest.variables import INDEXES, INDEXES_OF_UV
from fatsqsh.model.key import digest
from fatsqsh.model.request import Request
from fatsqsh.runtime.host_mounts import installer_variables
from fatsqsh.support import tasks
from fatsqsh.support.masking import mask, mask_urls

# A stamp is at most 64 KiB, so it names only so many of a step's inputs, by names of this length.
_MOST_PARTS = 250
_LONGEST_NAME = 120
_MOST_SHOWN = 5
_BUILD_SETTING = re.compile(f"{Flag.CONFIG_SETTINGS.value}|{Flag.GLOBAL_OPTION.value}")


class LayerKey(NamedTuple):
    key: str
    family: str  # the same for this step in other commits
    parts: Mapping[str, str]  # a short hash for each input, under a name that people know
    setting: str  # stands for all of the inputs but the packages that are asked for by name
    of_wheels: str  # stands for what a source package is compiled on, and with

    @property
    def branch(self) -> str:
        """The part of the family that has this setting, which other projects cannot crowd."""
        return self.family + self.setting[:8]

    def changes_since(self, earlier: Mapping[str, str]) -> list[str]:
        names = dict.fromkeys([*self.parts, *earlier])
        return [name for name in names if self.parts.get(name) != earlier.get(name)]


def layer_key(
    request: Request,
    step: Step,
    inputs: Inputs,
    tree: Path,
    below: Mapping[str, object],
    versions: Mapping[str, str],
) -> LayerKey:
    """`below` is what the step stands on, and `versions` what its URLs name now."""
    install = request.recipe.install
    environ = installer_variables(install.pass_env)
    common: dict[str, object] = {
        **below,
        "installer": install.installer,
        "salt": install.salt,
        "source-dir": install.source_dir if step.uses_source_dir else None,
    }
    for name in (*INDEXES, *INDEXES_OF_UV):
        common[name] = mask_urls(environ.get(name, "")) or None
    for name in install.pass_env:
        common[name] = environ.get(name)
    common.update(step.env)
    common = {name: value for name, value in common.items() if value is not None}
    files = {file: _hash_file(tree / file) for file in inputs.files}
    outside = [common, step.env, versions, files]
    family = digest([step.name, type(step.action).__name__, request.arch])[:8]
    return LayerKey(
        key=digest([outside, inputs.identity]),
        family=family,
        parts=_short_hashes({**common, **versions, **inputs.parts, **files}),
        setting=digest([outside, _all_but_names(step)]),
        of_wheels=digest(["wheels", common, step.env, files, _build_settings(step)]),
    )


def _all_but_names(step: Step) -> object:
    action = step.action
    if not isinstance(action, InstallRequirements):
        return None
    lines = []
    for entry in action.possible_entries():
        if entry.target is None or entry.target.kind is not Kind.NAME:
            lines.append([mask_urls(str(entry.directive)), entry.is_constraint])
    own = sorted({wheel.name for wheel in action.own})
    return [lines, own, _build_settings(step)]


def _build_settings(step: Step) -> object:
    """pip's cache of wheels takes no account of these."""
    action = step.action
    if not isinstance(action, InstallRequirements):
        return None
    lines = [str(entry.directive) for entry in action.entries()]
    with_settings = [mask_urls(line) for line in lines if _BUILD_SETTING.search(line)]
    return [action.args, action.directory, with_settings]


def describe_changes(names: list[str]) -> str:
    shown = ", ".join(names[:_MOST_SHOWN])
    if len(names) > _MOST_SHOWN:
        shown += f" and {len(names) - _MOST_SHOWN} more"
    return f"{shown} changed"


def _hash_file(path: Path) -> object:
    """Its content and its run bit, but not its time."""
    tasks.checkpoint()
    if path.is_symlink():
        return ["link", os.readlink(path)]
    if not path.is_file():
        return None
    with open(path, "rb") as file:
        return [hashlib.file_digest(file, "sha256").hexdigest(), bool(path.stat().st_mode & 0o100)]


def _short_hashes(parts: Mapping[str, object]) -> dict[str, str]:
    """Where there are too many, the files of a directory count as one."""
    grouped: Mapping[str, object] = parts
    depth = max(name.count("/") for name in parts)
    while len(grouped) > _MOST_PARTS and depth >= 0:
        grouped = _grouped(parts, depth)
        depth -= 1
    named = list(grouped.items())[:_MOST_PARTS]
    return {mask(name)[-_LONGEST_NAME:]: digest(value)[:6] for name, value in named}


def _grouped(parts: Mapping[str, object], depth: int) -> dict[str, object]:
    groups: dict[str, list[object]] = {}
    for name, value in parts.items():
        pieces = name.split("/")
        group = name
        if len(pieces) > max(depth, 1):
            group = f"a file in {'/'.join(pieces[:depth]) or 'the source'}"
        groups.setdefault(group, []).append([name, value])
    return dict(groups)
