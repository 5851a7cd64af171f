"""A program: runs a command as a given user of a new user namespace. Takes UID GID COMMAND...

It does what `unshare --map-user` does, which Rocky 8 and Ubuntu 20.04 are too old to have. It
imports nothing of ours, so that it starts quickly.
"""

import ctypes
import os
import signal
import sys

_CLONE_NEWUSER = 0x10000000


def main(uid: str, gid: str, *command: str) -> None:
    settings = {
        "setgroups": "deny",
        "uid_map": f"{uid} {os.geteuid()} 1",
        "gid_map": f"{gid} {os.getegid()} 1",
    }
    if ctypes.CDLL(None, use_errno=True).unshare(_CLONE_NEWUSER):
        sys.exit(f"cannot make a user namespace: {os.strerror(ctypes.get_errno())}")
    for name, text in settings.items():
        with open(f"/proc/self/{name}", "w") as file:
            file.write(text)
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores these
        signal.signal(number, signal.SIG_DFL)
    os.execvp(command[0], command)


if __name__ == "__main__":
    main(*sys.argv[1:])
