"""Gets a checkout inside a job's container: from its snapshot, or else from its directory."""

from __future__ import annotations

import os
import shutil
from pathlib import Path

from fatsqsh.guest.errors import Cause, InstallError
from fatsqsh.guest.request import JobCheckout
from fatsqsh.guest.source_variables import CHECKOUT_VARIABLE


def find_checkout(checkout: JobCheckout) -> Path:
    """A launcher's own `srun` line may mount either at the path that it has on the host."""
    places = [os.environ.get(CHECKOUT_VARIABLE, ""), checkout.snapshot, checkout.directory]
    for place in places:
        if os.path.isfile(place) or (os.path.isdir(place) and checkout.names is not None):
            return Path(place)
    wanted = checkout.snapshot or checkout.directory
    message = f"the checkout is not in the container; add {wanted} to --container-mounts"
    raise InstallError(Cause.DOWNLOAD, message)


def copy_checkout(checkout: JobCheckout, directory: Path, tree: Path) -> None:
    """The files that it had when the call was made, with the modes and times of a snapshot."""
    print(f"fatsqsh: no snapshot is here; using {checkout.directory} as it is now", flush=True)
    tree.mkdir()
    for name in checkout.names or ():
        source = directory / name
        target = tree / name
        if not source.is_symlink() and not source.is_file():
            continue
        target.parent.mkdir(parents=True, exist_ok=True)
        if target.parent.resolve() != tree.resolve() / os.path.dirname(name):
            continue  # a link has taken the place of a directory
        shutil.copyfile(source, target, follow_symlinks=False)
        if not target.is_symlink():
            target.chmod(0o755 if source.stat().st_mode & 0o100 else 0o644)
        os.utime(target, (checkout.time, checkout.time), follow_symlinks=False)
    for path, _, _ in os.walk(tree):
        os.chmod(path, 0o755)
