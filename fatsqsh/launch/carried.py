"""Carries a request from `fatsqsh srun` to `fatsqsh enter`, in the environment of the tasks.

The nodes then neither read the recipe nor scan a checkout, which may both have changed since.
"""

from __future__ import annotations

import base64
import pickle
import zlib

from fatsqsh.launch.parts import fits_one_variable, in_parts
from fatsqsh.model.checkout import Checkout
from fatsqsh.model.request import Request
from fatsqsh.support import context
from fatsqsh.support.masking import hide_variables

CARRIED = "FATSQSH_CARRIED_"


def carry(request: Request) -> dict[str, str]:
    """The variables may hold the tarball's password."""
    text = _encode(request)
    if request.checkout and not fits_one_variable(text):
        # The list of a large checkout's files would not fit in a program's environment. A node
        # that has to install finds them in the snapshot.
        from fatsqsh.sources.checkout import keep_snapshot  # here, since no task needs it

        keep_snapshot(request)
        unlisted = Checkout(request.checkout.path, request.checkout.content, sizes={})
        text = _encode(request._replace(checkout=unlisted))
    return {f"{CARRIED}KEY": request.key, **in_parts(f"{CARRIED}PART", text)}


def _encode(request: Request) -> str:
    recipe = request.recipe._replace(job_env=dict(request.recipe.job_env), text="")
    data = zlib.compress(pickle.dumps(request._replace(recipe=recipe)))
    return base64.b64encode(data).decode()


def carried_request() -> Request | None:
    environ = context.environ()
    parts: list[str] = []
    while part := environ.get(f"{CARRIED}PART_{len(parts) + 1}"):
        parts.append(part)
    if not parts:
        return None
    request: Request = pickle.loads(zlib.decompress(base64.b64decode("".join(parts))))
    hide_variables(*request.recipe.install.passed_names)
    return request
