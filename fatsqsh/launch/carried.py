"""Carries a request and its answer from `fatsqsh srun` to `fatsqsh enter`, in the environment.

The nodes then need not read the recipe, scan a checkout or look the key up. Any of those may have
changed while the job was queued, and only `fatsqsh srun` has asked the remote servers.
"""

from __future__ import annotations

import base64
import pickle
import zlib
from typing import NamedTuple

from fatsqsh.core import context
from fatsqsh.core.context import hide_variables
from fatsqsh.core.errors import Failure
from fatsqsh.core.process import fits_one_variable, in_parts
from fatsqsh.core.request import Answer, Request
from fatsqsh.portable.errors import Cause

CARRIED = "FATSQSH_CARRIED_"


class Carried(NamedTuple):
    request: Request
    answer: Answer


def carry(request: Request, answer: Answer) -> dict[str, str]:
    """The variables to add to srun's environment. They may hold the tarball's password."""
    text = _encode(request, answer)
    if request.checkout and not fits_one_variable(text):
        # A large checkout's file list would not fit in the environment. A node that has to install
        # reads the files from the snapshot.
        from fatsqsh.sources.checkout import keep_snapshot  # only `fatsqsh srun` needs this

        keep_snapshot(request)
        unlisted = request.checkout._replace(files=None, sizes={}, left_out=())
        text = _encode(request._replace(checkout=unlisted), answer)
    return {f"{CARRIED}KEY": request.key, **in_parts(f"{CARRIED}PART", text)}


def _encode(request: Request, answer: Answer) -> str:
    recipe = request.recipe
    recipe = recipe._replace(
        job_env=dict(recipe.job_env), job_cache=dict(recipe.job_cache), text=""
    )
    carried = Carried(request._replace(recipe=recipe), answer._replace(failure=None))
    data = zlib.compress(pickle.dumps(carried))
    return base64.b64encode(data).decode()


def carried_call() -> Carried | None:
    environ = context.environ()
    parts: list[str] = []
    while part := environ.get(f"{CARRIED}PART_{len(parts) + 1}"):
        parts.append(part)
    if not parts:
        return None
    try:
        carried: Carried = pickle.loads(zlib.decompress(base64.b64decode("".join(parts))))
    except (ImportError, AttributeError, TypeError):
        problem = "this node has another release of fatsqsh than the one that ran `fatsqsh srun`"
        raise Failure(Cause.RUNTIME, f"{problem}; submit the job again") from None
    hide_variables(*carried.request.recipe.install.passed_names)
    return carried
