"""What `run` and `srun` both give a job's container, besides the image."""

from __future__ import annotations

import json
from urllib.parse import urlsplit

from fatsqsh.guest.download import netrc_login
from fatsqsh.model.references import Url
from fatsqsh.model.request import Request
from fatsqsh.model.result import Result
from fatsqsh.runtime.host_mounts import mount_path, mount_variables
from fatsqsh.runtime.protocol import Mount
from fatsqsh.runtime.script import install_script

# Shell text that installs and then becomes the command in "$@".
START = 'eval "$FATSQSH_SCRIPT" || exit; unset FATSQSH_SCRIPT FATSQSH_INSTALLER_ENV; exec "$@"'


def job_inputs(request: Request, result: Result) -> tuple[dict[str, str], list[Mount]]:
    """Variables and mounts. A hit gets no mounts: a path that a node lacks would fail it."""
    variables = result.variables() | {"FATSQSH_SCRIPT": install_script(request)}
    if result.skip_install:
        return variables, []
    installer, mounts = mount_variables(request.recipe.install.pass_env)
    if isinstance(request.tarball, Url):
        login = netrc_login(urlsplit(request.tarball.secret).hostname or "")
        installer |= {"FATSQSH_TARBALL": request.tarball.secret, "FATSQSH_TARBALL_LOGIN": login}
    else:
        path = request.tarball.path
        installer["FATSQSH_TARBALL"] = mount_path(path, mounts) if request.tarball.state else path
    return variables | {"FATSQSH_INSTALLER_ENV": json.dumps(installer)}, mounts
