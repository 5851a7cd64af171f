"""Carries a request and its answer to `fatsqsh enter` on a job's nodes, in srun's environment.

The nodes then need not read the recipe, scan a checkout or look the key up. Any of those may have
changed while the job was queued, and only the caller has asked the remote servers.
"""

from __future__ import annotations

import base64
import os
import pickle
import zlib
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from fatsqsh.bake.read_request import hide_secrets, request_from
from fatsqsh.core import context
from fatsqsh.core.context import mask
from fatsqsh.core.errors import Failure
from fatsqsh.core.options import Values
from fatsqsh.core.process import in_parts
from fatsqsh.core.references import Url, parse_tarball
from fatsqsh.core.request import Answer, Request
from fatsqsh.core.variables import identify, keyed_values
from fatsqsh.portable.constants import HEADER_VARIABLE
from fatsqsh.portable.errors import Cause
from fatsqsh.portable.masking import mask_urls
from fatsqsh.portable.variables import passed_variables

CARRIED = "FATSQSH_CARRIED_"
# Has `enter` build a fat image at this path: see slurm/node_images.py. It is no argument, because
# other users see those, and could take the name.
LINK_VARIABLE = f"{CARRIED}IMAGE"
_TARBALL = "FATSQSH_TARBALL"

# The most bytes to carry with a checkout's list of files. Only a fallback without a snapshot reads
# that list, and Linux allows a program's variables 2 MiB in all.
_LONGEST_FOR_A_HIT = 100_000
_LONGEST_FOR_A_FALLBACK = 1_000_000


class Carried(NamedTuple):
    request: Request | None  # None if the recipe has a secret, and so may not be printed
    answer: Answer
    # What a build on the node needs of the caller's variables. The job does not get these.
    build_variables: Mapping[str, str]
    inherited: Sequence[str] = ()  # the variables that were left out for being secret


def carry(request: Request, answer: Answer, with_secrets: bool = True) -> Carried:
    """Without secrets, the result may be printed. The job must then inherit them from srun."""
    names = [*request.recipe.install.passed_names, "NETRC", HEADER_VARIABLE]
    variables = passed_variables(context.environ(), names)
    variables |= {one.name: one.value for one in request.variables if one.value}
    recipe = request.recipe
    recipe = recipe._replace(
        job_env=dict(recipe.job_env), job_cache=dict(recipe.job_cache), text=""
    )
    if answer.failure and not answer.failure.is_of_the_recipe:
        answer = answer._replace(failure=None)  # the caller has reported it
    carried = Carried(request._replace(recipe=recipe), answer, variables)
    return carried if with_secrets else _without_secrets(carried)


def _without_secrets(carried: Carried) -> Carried:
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
    if mask_urls(recipe) == recipe:
        return Carried(request, carried.answer, harmless, inherited)
    inherited += [name for name in context.environ() if name.startswith("FATSQSH_")]
    return Carried(None, carried.answer, harmless, inherited)


def _may_hold_secret(value: str) -> bool:
    # A proxy may be written as user:password@host, which does not look like a URL.
    has_login = "@" in value.partition("/")[0]
    return has_login or mask(value) != value


def as_variables(carried: Carried) -> dict[str, str]:
    text = _encode(carried)
    request = carried.request
    needs_list = not carried.answer.is_baked and not carried.answer.snapshot_slot
    longest = _LONGEST_FOR_A_FALLBACK if needs_list else _LONGEST_FOR_A_HIT
    if request and request.checkout and len(text) > longest:
        unlisted = request.checkout._replace(files=None, sizes={}, left_out=())
        text = _encode(carried._replace(request=request._replace(checkout=unlisted)))
    return {f"{CARRIED}KEY": carried.answer.key, **in_parts(f"{CARRIED}PART", text)}


def _encode(carried: Carried) -> str:
    return base64.b64encode(zlib.compress(pickle.dumps(carried))).decode()


def carried_call(values: Values) -> tuple[Request, Answer] | None:
    """What this node was handed, if anything. The call's context gets the build's variables."""
    call = context.current()
    parts: list[str] = []
    while part := call.environ.get(f"{CARRIED}PART_{len(parts) + 1}"):
        parts.append(part)
    if not parts:
        return None
    try:
        carried: Carried = pickle.loads(zlib.decompress(base64.b64decode("".join(parts))))
    except (ImportError, AttributeError, TypeError):
        problem = "this node has another release of fatsqsh than the one that made the srun line"
        raise Failure(Cause.RUNTIME, f"{problem}; submit the job again") from None
    call.environ = {**call.environ, **carried.build_variables}
    request = _with_inherited_secrets(carried, values)
    hide_secrets(request)
    if request.key != carried.answer.key:
        names = ", ".join(carried.inherited) or "FATSQSH_BASE and its kin"
        problem = f"the job's variables give the key {request.key}, not {carried.answer.key}"
        raise Failure(Cause.MISSING, f"{problem}; export {names} for srun, as for the call")
    return request, carried.answer


def _with_inherited_secrets(carried: Carried, values: Values) -> Request:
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
