"""A real Slurm with two nodes, in namespaces of its own. With pyxis, where that is installed."""

import ctypes
import os
import shutil
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path

from tests.support.accounts import USERS, add_accounts
from tests.support.driver import wait_until
from tests.support.sandbox import Sandbox

PYXIS = next(
    (
        path
        for top in ("/usr/local/lib", "/usr/lib")
        for path in Path(top).glob("**/slurm*/spank_pyxis.so")
    ),
    None,
)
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
# Each node has its own /run and its own place for Enroot's data.
_NODE = """mount -t tmpfs -o mode=755 run /run; install -d -o $1 /run/enroot
mkdir -p $2/.local; mount -t tmpfs -o uid=$1 data $2/.local; exec slurmd -D -N $0"""


class Cluster:
    def __init__(self, sandbox, directory):
        self.sandbox, self.directory, self.conf = sandbox, directory, directory / "slurm.conf"

    def run(self, *command):
        return self.sandbox.run("env", f"SLURM_CONF={self.conf}", *command).strip()

    def jobs(self, name, field="%i"):
        return self.run(
            "squeue", "--noheader", "--states=all", f"--name={name}", f"--format={field}"
        ).splitlines()

    def state(self, job):
        return self.run("squeue", "--noheader", "--states=all", f"--jobs={job}", "--format=%T")

    def wait_for_end(self, job):
        return wait_until(
            lambda: (state := self.state(job)) not in ("PENDING", "RUNNING", "COMPLETING") and state
        )

    @contextmanager
    def on_its_network(self, server):
        """Enter a context manager from a thread in the cluster's network namespace, so that it listens there."""

        def enter():
            with open(f"/proc/{self.sandbox.init}/ns/net") as namespace:
                assert ctypes.CDLL(None).setns(namespace.fileno(), 0) == 0
            return stack.enter_context(server)

        with ExitStack() as stack, ThreadPoolExecutor(1) as thread:
            yield thread.submit(enter).result()


def missing():
    """Why there can be no cluster here, or nothing."""
    absent = [
        name for name in ("munged", "slurmctld", "slurmd", "sbatch") if not shutil.which(name)
    ]
    return f"{absent[0]} is not installed" if absent else "Slurm needs root" if os.geteuid() else ""


@contextmanager
def slurm_cluster(here):
    for name in ("state", "spool/n1", "spool/n2"):
        (here / name).mkdir(parents=True)
    (here / "munge.key").write_bytes(os.urandom(128))
    (here / "munge.key").chmod(0o600)
    (here / "slurm.conf").write_text(
        _SETTINGS.format(here=here, host=socket.gethostname().partition(".")[0])
    )
    (here / "gres.conf").write_text("Name=gpu File=/dev/zero\nName=gpu File=/dev/full\n")
    (here / "plugstack.conf").write_text(f"required {PYXIS}\n" if PYXIS else "")
    with ExitStack() as daemons, Sandbox(network=True) as sandbox:
        cluster = Cluster(sandbox, here)
        add_accounts(sandbox, here / "accounts")
        sandbox.run("sh", "-c", "ip link set lo up && ip addr add 127.0.0.2/8 dev lo")

        def start(*command):
            words = [
                *sandbox.enter,
                "env",
                "-i",
                f"PATH={os.environ['PATH']}",
                f"SLURM_CONF={cluster.conf}",
                *command,
            ]
            daemons.enter_context(
                subprocess.Popen(words, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
            )

        files = {"socket": "sock", "key-file": "key", "pid-file": "pid", "seed-file": "seed"}
        start(
            "munged",
            "--foreground",
            "--force",
            *(f"--{name}={here}/munge.{end}" for name, end in files.items()),
        )
        wait_until((here / "munge.sock").exists)
        start("slurmctld", "-D")
        for node in ("n1", "n2"):
            start(
                "unshare",
                "--mount",
                "sh",
                "-ec",
                _NODE,
                node,
                str(USERS["first"]),
                f"{here}/accounts/first",
            )
        wait_until(
            lambda: (
                cluster.run("sh", "-c", "sinfo -h -N -p cpu -o %T || true").split()
                == ["idle", "idle"]
            )
        )
        yield cluster
