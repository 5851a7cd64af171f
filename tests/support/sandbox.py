"""PID and mount namespaces of their own, for tests that kill processes or mount things."""

import os
import subprocess
import sys
from pathlib import Path

from tests.support.driver import children, wait_until

# The namespace's first process. It reaps orphans, and prints a line once it is ready. When the
# test closes its input it ends, and the kernel then kills all that is left in the namespace.
_INIT = """
import signal, sys
signal.signal(signal.SIGCHLD, signal.SIG_IGN)
print(flush=True)
sys.stdin.read()
"""


class Sandbox:
    """`enter` has the words to put before a command, so that it runs inside."""

    def __init__(self, network=False):
        namespaces = ["--pid", "--mount"]
        if network:
            namespaces.append("--net")
        unshare = ["unshare", *namespaces, "--fork", "--kill-child", "--mount-proc"]
        nsenter = ["nsenter", *namespaces]
        if os.geteuid() != 0:
            unshare.append("--map-root-user")
            nsenter += ["--user", "--preserve-credentials"]
        command = [*unshare, sys.executable, "-c", _INIT]
        self._holder = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        ready = self._holder.stdout.readline()
        assert ready, "cannot make a PID namespace"
        (self.init,) = children(self._holder.pid)
        self.enter = [*nsenter, "--target", str(self.init)]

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
        """Wait until only the first process is left."""

        def pids():
            return [name for name in os.listdir(self.view("/proc")) if name.isdecimal()]

        wait_until(lambda: pids() == ["1"])

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._holder.communicate()
