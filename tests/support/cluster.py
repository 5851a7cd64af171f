"""A real Slurm with two nodes, in namespaces of its own. With pyxis, where that is installed."""

import ctypes
import os
import shutil
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import pytest

from tests.support.accounts import USERS, add_accounts
from tests.support.driver import wait_until
from tests.support.sandbox import Sandbox


def _find_pyxis():
    for top in ("/usr/local/lib", "/usr/lib"):
        for path in Path(top).glob("**/slurm*/spank_pyxis.so"):
            return path
    return None


def _find_enroot_settings():
    for path in (Path("/usr/local/etc/enroot"), Path("/etc/enroot")):
        if path.is_dir():
            return path
    return None


def enroots_extra_hook(name):
    """The text of a hook that Enroot ships and does not turn on. None if it is not installed."""
    for top in ("/usr/local/share", "/usr/share"):
        for path in Path(top).glob(f"enroot/hooks.d/{name}"):
            return path.read_text()
    return None


PYXIS = _find_pyxis()
NEEDS_PYXIS = pytest.mark.skipif(not PYXIS, reason="pyxis is not installed")
NEEDS_IMPORTER = pytest.mark.skipif(
    not PYXIS or b"importer" not in PYXIS.read_bytes(), reason="pyxis 0.21 is not installed"
)
_ENROOT_SETTINGS = _find_enroot_settings()
_SETTINGS = """
ClusterName=tests
SlurmctldHost={host}(127.0.0.1)
SlurmUser=root
AuthInfo=socket={here}/munge.sock
StateSaveLocation={here}/state
SlurmdSpoolDir={here}/spool/%n
SlurmctldPidFile={here}/controller.pid
SlurmdPidFile={here}/%n.pid
SlurmctldLogFile={here}/controller.log
SlurmdLogFile={here}/%n.log
PlugStackConfig={here}/plugstack.conf
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
TmpFS=/run/tmp
MailProg=/bin/true
KillWait=10
ReturnToService=2
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
SchedulerParameters=batch_sched_delay=0,sched_interval=1,requeue_delay=1
GresTypes=gpu
NodeName=n1 NodeHostname={host} NodeAddr=127.0.0.1 Port=16818 CPUs=8 RealMemory=4000 Gres=gpu:2
NodeName=n2 NodeHostname={host} NodeAddr=127.0.0.1 Port=16819 CPUs=8 RealMemory=4000 Gres=gpu:2
PartitionName=cpu Nodes=n1,n2 Default=YES MaxTime=60
PartitionName=gpu Nodes=n1,n2
"""
# Each node has its own /run, its own place for Enroot's data, and a /dev/fuse that users may open.
_NODE = """
node=$0 uid=$1 home=$2
mount -t tmpfs -o mode=755 run /run
install -d -o $uid /run/enroot /run/pyxis/$uid
install -d -m 1777 /run/tmp
mkdir -p $home/.local
mount -t tmpfs -o uid=$uid data $home/.local
mknod -m 666 $home/.local/fuse c 10 229
mount --bind $home/.local/fuse /dev/fuse
exec slurmd -D -N $node
"""


class Cluster:
    """Asks the running cluster about its jobs, as root."""

    def __init__(self, sandbox, directory):
        self.sandbox = sandbox
        self.directory = directory
        self.conf = directory / "slurm.conf"

    def run(self, *command):
        return self.sandbox.run("env", f"SLURM_CONF={self.conf}", *command).strip()

    def jobs(self, name, field="%i"):
        return self.run(
            "squeue", "--noheader", "--states=all", f"--name={name}", f"--format={field}"
        ).splitlines()

    def state(self, job):
        return self.run("squeue", "--noheader", "--states=all", f"--jobs={job}", "--format=%T")

    def wait_for_end(self, job):
        """Returns the job's final state."""

        def final_state():
            state = self.state(job)
            if state in ("PENDING", "RUNNING", "COMPLETING"):
                return None
            return state

        return wait_until(final_state)

    def is_idle(self):
        """sinfo fails until the controller listens, which counts as not idle."""
        states = self.run("sh", "-c", "sinfo -h -N -p cpu -o %T || true")
        return states.split() == ["idle", "idle"]

    def pyxis_options(self, options):
        return self._plugins(f"required {PYXIS} {options}\n")

    def without_pyxis(self):
        return self._plugins("")

    @contextmanager
    def _plugins(self, text):
        """Slurm reads plugstack.conf anew for every step, so no daemon has to restart."""
        file = self.directory / "plugstack.conf"
        before = file.read_text()
        file.write_text(text)
        try:
            yield
        finally:
            file.write_text(before)

    @contextmanager
    def enroot_file(self, name, text):
        """Add a file, such as a hook, to the site's configuration of Enroot."""
        file = self.directory / "enroot" / name
        file.write_text(text)
        file.chmod(0o755)
        try:
            yield
        finally:
            file.unlink()

    @contextmanager
    def without_fuse(self, node):
        """Only root may then open the node's /dev/fuse."""
        pid = (self.directory / f"{node}.pid").read_text().strip()
        device = f"/proc/{pid}/root/dev/fuse"
        self.run("chmod", "600", device)
        try:
            yield
        finally:
            self.run("chmod", "666", device)

    def processes(self):
        """The id and the command line of each live process of the user, on all nodes."""
        lines = self.run("ps", "-e", "-ww", "-o", "user=,state=,pid=,args=").splitlines()
        rows = [line.split(maxsplit=3) for line in lines]
        return {pid: words for user, state, pid, words in rows if user == "first" and state != "Z"}

    def call_on_its_network(self, work):
        """A namespace belongs to a thread, so the test's own thread stays where it is."""

        def enter_and_work():
            with open(f"/proc/{self.sandbox.init}/ns/net") as namespace:
                status = ctypes.CDLL(None).setns(namespace.fileno(), 0)
            assert status == 0
            return work()

        with ThreadPoolExecutor(1) as thread:
            return thread.submit(enter_and_work).result()

    @contextmanager
    def on_its_network(self, server):
        """Enter a server's context in the cluster's network namespace, so that it listens there."""
        with ExitStack() as stack:
            yield self.call_on_its_network(lambda: stack.enter_context(server))

    def kill_step(self, step):
        """Kill every process of the user's step of that number at once, as a cgroup would."""
        for pid in self.processes():
            with suppress(OSError):
                variables = self.sandbox.view(f"/proc/{pid}/environ").read_bytes().split(b"\0")
                if f"SLURM_STEP_ID={step}".encode() in variables:
                    self.run("sh", "-c", f"kill -KILL {pid} || true")


def missing():
    """Why there can be no cluster here, or nothing."""
    for name in ("munged", "slurmctld", "slurmd", "sbatch"):
        if not shutil.which(name):
            return f"{name} is not installed"
    if os.geteuid() != 0:
        return "Slurm needs root"
    return ""


def _write_configuration(here):
    for name in ("state", "spool/n1", "spool/n2"):
        (here / name).mkdir(parents=True)
    (here / "munge.key").write_bytes(os.urandom(128))
    (here / "munge.key").chmod(0o600)
    (here / "slurm.conf").write_text(
        _SETTINGS.format(here=here, host=socket.gethostname().partition(".")[0])
    )
    (here / "gres.conf").write_text("Name=gpu File=/dev/zero\nName=gpu File=/dev/full\n")
    (here / "plugstack.conf").write_text(f"required {PYXIS}\n" if PYXIS else "")


@contextmanager
def slurm_cluster(here):
    _write_configuration(here)
    with ExitStack() as daemons, Sandbox(network=True) as sandbox:
        cluster = Cluster(sandbox, here)
        add_accounts(sandbox, here / "accounts")
        if _ENROOT_SETTINGS:  # the cluster gets a copy, to which tests may add
            shutil.copytree(_ENROOT_SETTINGS, here / "enroot")
            sandbox.run("mount", "--bind", here / "enroot", _ENROOT_SETTINGS)
        sandbox.run("sh", "-c", "ip link set lo up && ip addr add 127.0.0.2/8 dev lo")

        def start(*command):
            env = ["env", "-i", f"PATH={os.environ['PATH']}", f"SLURM_CONF={cluster.conf}"]
            words = [*sandbox.enter, *env, *command]
            daemon = subprocess.Popen(words, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
            daemons.enter_context(daemon)

        start(
            "munged",
            "--foreground",
            "--force",
            f"--socket={here}/munge.sock",
            f"--key-file={here}/munge.key",
            f"--pid-file={here}/munge.pid",
            f"--seed-file={here}/munge.seed",
        )
        wait_until((here / "munge.sock").exists)
        start("slurmctld", "-D")
        home = f"{here}/accounts/first"
        for node in ("n1", "n2"):
            start("unshare", "--mount", "sh", "-ec", _NODE, node, str(USERS["first"]), home)
        wait_until(cluster.is_idle)
        yield cluster
