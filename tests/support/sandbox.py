"""PID and mount namespaces of their own, for tests that kill processes or mount things."""

import os
import subprocess
import sys
from pathlib import Path

from tests.support.driver import children, wait_until

# It reaps orphans, and takes the namespace with it when the test lets go of its input.
_INIT = "import signal, sys; signal.signal(signal.SIGCHLD, signal.SIG_IGN); print(flush=True); sys.stdin.read()"


class Sandbox:
    def __init__(self, network=False):
        kinds = ["--pid", "--mount", *(["--net"] if network else [])]
        mapped = ["--map-root-user"] if os.geteuid() else []
        command = [
            "unshare",
            *kinds,
            *mapped,
            "--fork",
            "--kill-child",
            "--mount-proc",
            sys.executable,
            "-c",
            _INIT,
        ]
        self._holder = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        assert self._holder.stdout.readline(), "cannot make a PID namespace"
        (self.init,) = children(self._holder.pid)
        user = ["--user", "--preserve-credentials"] if mapped else []
        self.enter = ["nsenter", *kinds, *user, "--target", str(self.init)]

    def run(self, *command):
        return subprocess.run(
            [*self.enter, *map(str, command)], check=True, stdout=subprocess.PIPE, text=True
        ).stdout

    def mount(self, kind, directory, options="rw"):
        directory.mkdir(parents=True, exist_ok=True)
        self.run("mount", "-t", kind, "-o", options, kind, directory)

    def view(self, path):
        """`path` as the sandbox sees it."""
        return Path(f"/proc/{self.init}/root{path}")

    def mounts(self):
        return Path(f"/proc/{self.init}/mounts").read_text()

    def wait_until_empty(self):
        wait_until(
            lambda: [name for name in os.listdir(self.view("/proc")) if name.isdecimal()] == ["1"]
        )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._holder.communicate()
