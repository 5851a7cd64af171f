"""Computes the key of a step's layer, and names the inputs that changed since an earlier one."""

from __future__ import annotations

import hashlib
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from fatsqsh.container.site import installer_variables, uses_login_shell
from fatsqsh.core import tasks
from fatsqsh.core.context import mask
from fatsqsh.core.masking import mask_urls
from fatsqsh.core.passed_variables import CONNECTION
from fatsqsh.core.request import Request, digest
from fatsqsh.core.units import show_some
from fatsqsh.core.variables import identify
from fatsqsh.guest.requirements import Flag, TargetKind
from fatsqsh.guest.steps import Inputs, InstallRequirements, Step
from fatsqsh.plan.plan import Plan

# Raise this number when the stamps of earlier layers would be misread, so that none is reused.
# The entries that lie on those layers name them by their files, and keep working.
_LAYER_FORMAT = {"fatsqsh's format of layers": 2}
# Each job reads its layers' stamps, so a stamp lists only so many inputs, by names so long.
_MAX_PARTS = 250
_MAX_NAME_LENGTH = 120
_BUILD_SETTING = re.compile(f"{Flag.CONFIG_SETTINGS.value}|{Flag.GLOBAL_OPTION.value}")
_COMMIT_OR_NUMBER = re.compile(r"[0-9a-f]{7,}|[0-9.]*[0-9]")


class LayerKey(NamedTuple):
    key: str
    step_identity: str  # the same for this step in other commits
    parts: Mapping[str, str]  # a short hash of each input, by a name that can be shown to users
    # Only a recipe's step has these two.
    install_options: str = ""  # a digest of all inputs except the packages required by name
    wheels_key: str = ""  # a digest of the layers, variables and options for compiling wheels

    @property
    def name_prefix(self) -> str:
        """Marks this step's layers with these options, so other projects' cannot crowd them out."""
        return self.step_identity + self.install_options[:8]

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
    """`below` identifies the base and lower layers; `versions` is each URL's current version."""
    install = request.recipe.install
    common: dict[str, object] = {
        **below,
        "installer": install.installer,
        "salt": install.salt,
        "source-dir": install.source_dir if step.uses_source_dir else None,
        "ENROOT_LOGIN_SHELL": None if uses_login_shell() else "off",
    }
    common.update(index_identities(request, install.pass_env))
    common.update(step.env)
    common = {name: value for name, value in common.items() if value is not None}
    files = {file: _hash_file(tree / file) for file in inputs.files}
    shared_inputs = [_LAYER_FORMAT, common, step.env, versions, files]
    step_identity = digest([step.name, type(step.action).__name__, request.arch])[:8]
    return LayerKey(
        key=digest([shared_inputs, inputs.identity]),
        step_identity=step_identity,
        parts=_short_hashes({**_LAYER_FORMAT, **common, **versions, **inputs.parts, **files}),
        install_options=digest([shared_inputs, _inputs_except_package_names(step)]),
        wheels_key=digest(["wheels", common, step.env, files, _build_settings(step)]),
    )


def key_of_parts(groups: Sequence[Mapping[str, object]], place: object) -> LayerKey:
    """The key of a Dockerfile's step. Each group has inputs by names that can be shown to users."""
    parts = {name: value for group in [_LAYER_FORMAT, *groups] for name, value in group.items()}
    return LayerKey(digest([_LAYER_FORMAT, groups]), digest(place)[:8], _short_hashes(parts))


def index_identities(request: Request, pass_env: Sequence[str]) -> dict[str, str]:
    """Unlike an image's key, a layer's is computed on the builder, so it has the site's indexes."""
    variables = identify(installer_variables(pass_env, request.variables), request.recipe.install)
    return {one.name: one.identity for one in variables if one.name not in CONNECTION}


def project_identity(request: Request, plan: Plan) -> str:
    """Identifies a project across commits, so that a rebuild is explained by its own layers."""
    place = None
    if request.checkout:
        place = request.checkout.path
    elif request.tarball:
        place = _COMMIT_OR_NUMBER.sub("", str(request.tarball))
    return digest([place, sorted({wheel.name for wheel in plan.wheels})])


def _inputs_except_package_names(step: Step) -> object:
    action = step.action
    if not isinstance(action, InstallRequirements):
        return None
    lines = []
    for entry in action.possible_entries():
        if entry.target is None or entry.target.kind is not TargetKind.NAME:
            lines.append([mask_urls(str(entry.directive)), entry.is_constraint])
    source_names = sorted({wheel.name for wheel in action.source_wheels})
    return [lines, source_names, _build_settings(step)]


def _build_settings(step: Step) -> object:
    """The options that affect compiled wheels, which pip's wheel cache ignores.

    An index is among them, since build requirements come from it.
    """
    action = step.action
    if not isinstance(action, InstallRequirements):
        return None
    lines = [str(entry.directive) for entry in action.entries()]
    with_settings = [line for line in lines if _BUILD_SETTING.search(line)]
    options = [str(entry.directive) for entry in action.options_for_builds()]
    return [action.args, action.directory, list(map(mask_urls, [*with_settings, *options]))]


def describe_changes(names: list[str]) -> str:
    return f"{show_some(names)} changed"


def _hash_file(path: Path) -> object:
    """Identify a file by its content and executable bit, but not its mtime."""
    tasks.checkpoint()
    if path.is_symlink():
        return ["link", os.readlink(path)]
    if not path.is_file():
        return None
    with open(path, "rb") as file:
        return [hashlib.file_digest(file, "sha256").hexdigest(), bool(path.stat().st_mode & 0o100)]


def _short_hashes(parts: Mapping[str, object]) -> dict[str, str]:
    """Hash each input. If there are too many, the files of a directory share one hash."""
    grouped: Mapping[str, object] = parts
    depth = max(name.count("/") for name in parts)
    while len(grouped) > _MAX_PARTS and depth >= 0:
        grouped = _grouped(parts, depth)
        depth -= 1
    named = list(grouped.items())[:_MAX_PARTS]
    return {mask(name)[-_MAX_NAME_LENGTH:]: digest(value)[:6] for name, value in named}


def _grouped(parts: Mapping[str, object], depth: int) -> dict[str, object]:
    groups: dict[str, list[object]] = {}
    for name, value in parts.items():
        pieces = name.split("/")
        group = name
        if len(pieces) > max(depth, 1):
            group = f"a file in {'/'.join(pieces[:depth]) or 'the source'}"
        groups.setdefault(group, []).append([name, value])
    return dict(groups)
