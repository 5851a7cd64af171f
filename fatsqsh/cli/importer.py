"""`fatsqsh-importer`, the program for the `importer=` setting of pyxis 0.21 and later."""

import os
import subprocess
import sys
from pathlib import Path

from fatsqsh.cli.console import Plain, say
from fatsqsh.core import context, process
from fatsqsh.core.errors import Failure, UsageError

_USAGE = "usage: fatsqsh-importer get URI | release"


def main() -> None:
    match sys.argv[1:]:
        case ["get", uri]:
            status = _get(uri)
        case ["release"]:  # pyxis calls this more than once
            _file_of_this_step().unlink(missing_ok=True)
            status = 0
        case ["-h" | "--help"]:
            print(_USAGE)
            status = 0
        case _:
            say(_USAGE)
            status = 2
    sys.stdout.flush()
    os._exit(status)  # a thread may still be waiting for a cache that hangs


def _get(uri: str) -> int:
    if uri.startswith("docker://") and (cached := _from_cache(uri)):
        print(cached)
        return 0
    output = _file_of_this_step()
    env = {**context.environ(), "PATH": process.clean_environment()["PATH"]}
    command = ["enroot", "import", "--output", str(output), uri]
    try:
        output.parent.mkdir(0o700, parents=True, exist_ok=True)
        output.unlink(missing_ok=True)
        if subprocess.run(command, env=env, stdout=sys.stderr).returncode:
            return 1  # Enroot has said why
    except OSError as error:
        say(f"fatsqsh: error: {error}")
        return 1
    print(output)
    return 0


def _from_cache(uri: str) -> str | None:
    from fatsqsh.bake.importing import import_for_pyxis  # `release` has no use for it

    with context.using(context.Context(Plain())):
        try:
            return import_for_pyxis(uri, {}, strict=True, for_step=True)
        except UsageError as error:
            say(f"fatsqsh: importing without the cache: {error}")
        except Exception as error:
            say(f"fatsqsh: importing without the cache: {Failure.of(error)}")
        finally:
            context.listener().close()
    return None


def _file_of_this_step() -> Path:
    """Where pyxis itself would have imported the image."""
    environ = context.environ()
    directory = Path(environ.get("PYXIS_RUNTIME_PATH", "/run/pyxis"), str(os.getuid()))
    return directory / f"{environ.get('SLURM_JOB_ID')}.{environ.get('SLURM_STEP_ID')}.squashfs"
