"""Two ordinary users in one group.

Their accounts, and a /dev/fuse that they may open, exist only in a sandbox.
"""

import os
import stat
from pathlib import Path

USERS = {"first": 61001, "second": 61002}
GROUP = 61000


def add_accounts(sandbox, directory):
    directory.mkdir()
    sandbox.mount("tmpfs", directory)
    here = sandbox.view(directory)
    users = ""
    groups = ""
    for name, uid in USERS.items():
        users += f"{name}:x:{uid}:{uid}::{directory}/{name}:/bin/sh\n"
        groups += f"{name}:x:{uid}:\n"
    groups += f"team:x:{GROUP}:{','.join(USERS)}\n"
    for name, lines in (("passwd", users), ("group", groups)):
        (here / name).write_text(Path("/etc", name).read_text() + lines)
        sandbox.run("mount", "--bind", directory / name, f"/etc/{name}")
    os.mknod(here / "fuse", stat.S_IFCHR, os.stat("/dev/fuse").st_rdev)
    (here / "fuse").chmod(0o666)
    sandbox.run("mount", "--bind", directory / "fuse", "/dev/fuse")
    for name, uid in USERS.items():
        (here / name).mkdir()
        os.chown(here / name, uid, uid)


def as_user(name, umask="022"):
    """Words to put before a command, so that it runs as this user."""
    become = ["setpriv", f"--reuid={name}", f"--regid={name}", "--init-groups", "--inh-caps=-all"]
    return [*become, "sh", "-c", f'umask {umask}; export HOME=~{name}; exec "$@"', "sh"]


def give_to_group(directory, mode=0o2770):
    directory.mkdir(exist_ok=True)
    os.chown(directory, 0, GROUP)
    directory.chmod(mode)
