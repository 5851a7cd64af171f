"""Print the 16 hex digits of a request's key.

Example:
  fatsqsh key --base base.sqsh --tarball "$URL" --recipe fatsqsh.toml
"""

from argparse import Namespace

from fatsqsh.cli.asking import REQUEST, request_from
from fatsqsh.cli.console import say
from fatsqsh.model.references import LocalFile

OPTIONS = REQUEST


def run(arguments: Namespace) -> int:
    request = request_from(arguments)
    for file in [request.base] if request.tarball_id else [request.base, request.tarball]:
        if isinstance(file, LocalFile) and not file.state:
            say(f"fatsqsh: {file} does not exist; the key will be another once it does")
    print(request.key)
    return 0
