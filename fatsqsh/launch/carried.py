"""Hands a request and its answer to `fatsqsh enter` on a job's nodes, through srun's environment.

The nodes do not look the key up again, since only the caller has asked the remote servers.
"""

from __future__ import annotations

import os

from fatsqsh.bake.handover import Handover, received
from fatsqsh.bake.read_request import hide_secrets, request_from
from fatsqsh.core import context
from fatsqsh.core.causes import Cause
from fatsqsh.core.constants import HEADER_VARIABLE
from fatsqsh.core.context import mask
from fatsqsh.core.errors import Failure
from fatsqsh.core.masking import mask_urls
from fatsqsh.core.passed_variables import passed_variables
from fatsqsh.core.references import Url, parse_tarball
from fatsqsh.core.request import Answer, Request
from fatsqsh.core.values import Values
from fatsqsh.core.variables import identify, keyed_values

CARRIED = "FATSQSH_CARRIED_"
# Has `enter` build a fat image at this path: see slurm/node_images.py. It is no argument, because
# other users see those, and could take the name.
LINK_VARIABLE = f"{CARRIED}IMAGE"
_DOCUMENT = f"{CARRIED}PART"
_TARBALL = "FATSQSH_TARBALL"
# These say where the logins for a server or a registry are.
_LOGIN_FILES = (
    "NETRC",
    "ENROOT_CONFIG_PATH",
    "REGISTRY_AUTH_FILE",
    "DOCKER_CONFIG",
    "XDG_CONFIG_HOME",
)


def carry(request: Request, answer: Answer, with_secrets: bool = True) -> Handover:
    """Without secrets, the result may be printed. The job must then inherit them from srun."""
    names = [*request.recipe.install.passed_names, *_LOGIN_FILES, HEADER_VARIABLE]
    variables = passed_variables(context.environ(), names)
    variables |= {one.name: one.value for one in request.variables if one.value}
    if answer.failure and not answer.failure.is_of_the_recipe:
        answer = answer._replace(failure=None)  # the caller has reported it
    carried = Handover(request, answer, variables)
    return carried if with_secrets else _without_secrets(carried)


def _without_secrets(carried: Handover) -> Handover:
    request = carried.request
    assert request
    secret_names = {*request.recipe.install.passed_names, HEADER_VARIABLE}
    secret_names.update(one.name for one in request.variables if one.may_hold_a_login)
    harmless = {
        name: value
        for name, value in carried.build_variables.items()
        if name not in secret_names and not _may_hold_secret(value)
    }
    inherited = [name for name in carried.build_variables if name not in harmless]
    if inherited:
        request = request._replace(variables=())
    if isinstance(request.tarball, Url) and _may_hold_secret(request.tarball.address):
        request = request._replace(tarball=None)
        inherited.append(_TARBALL)
    recipe = repr(request.recipe)
    if mask_urls(recipe) == recipe and not (request.dockerfile and any(request.dockerfile.tokens)):
        return Handover(request, carried.answer, harmless, inherited)
    inherited += [name for name in context.environ() if name.startswith("FATSQSH_")]
    return Handover(None, carried.answer, harmless, inherited)


def _may_hold_secret(value: str) -> bool:
    # A proxy may be written as user:password@host, which does not look like a URL.
    has_login = "@" in value.partition("/")[0]
    return has_login or mask(value) != value


def as_variables(carried: Handover) -> dict[str, str]:
    answer = carried.answer
    assert answer
    needs_file_list = not answer.is_baked and not answer.snapshot_slot
    return {f"{CARRIED}KEY": answer.key, **carried.as_variables(_DOCUMENT, needs_file_list)}


def carried_call(values: Values) -> tuple[Request, Answer] | None:
    """What this node was handed, if anything. The call's context gets the build's variables."""
    carried = received(_DOCUMENT)
    if carried is None or carried.answer is None:
        return None
    call = context.current()
    call.environ = {**call.environ, **carried.build_variables}
    request = _with_inherited_secrets(carried, values)
    hide_secrets(request)
    if request.key != carried.answer.key:
        names = ", ".join(carried.inherited) or "FATSQSH_BASE and its kin"
        problem = f"the job's variables give the key {request.key}, not {carried.answer.key}"
        raise Failure(Cause.MISSING, f"{problem}; export {names} for srun, as for the call")
    return request, carried.answer


def _with_inherited_secrets(carried: Handover, values: Values) -> Request:
    request = carried.request
    if request is None:
        return request_from(values)
    if _TARBALL in carried.inherited:
        address = context.environ().get(_TARBALL) or os.devnull
        request = request._replace(tarball=parse_tarball(address))
    if carried.inherited and not request.variables:
        install = request.recipe.install
        request = request._replace(variables=identify(keyed_values(install), install))
    return request
