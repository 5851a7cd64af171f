"""Real parallel programs, on two nodes with several tasks each, through `fatsqsh enter`."""

import os
import shutil
import subprocess
import sysconfig
from ctypes.util import find_library
from pathlib import Path

import pytest

from scripts.debian import BUILD, debian_base
from tests.support.cluster import NEEDS_PYXIS, PYXIS, enroots_extra_hook
from tests.support.driver import QUICK
from tests.support.marks import stress

# The ranks of a node meet in a window of shared memory, and then all of them add up.
SUM = r"""
#include <mpi.h>
#include <stdio.h>
#include <unistd.h>

int main(void) {
    int rank, local, neighbours, total, *shared, unit;
    char path[64];
    MPI_Aint size;
    MPI_Comm node;
    MPI_Win window;

    MPI_Init(NULL, NULL);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_split_type(MPI_COMM_WORLD, MPI_COMM_TYPE_SHARED, 0, MPI_INFO_NULL, &node);
    MPI_Comm_rank(node, &local);
    MPI_Comm_size(node, &neighbours);
    MPI_Win_allocate_shared(sizeof(int), sizeof(int), MPI_INFO_NULL, node, &shared, &window);
    *shared = getpid();
    MPI_Win_fence(0, window);
    MPI_Win_shared_query(window, (local + 1) % neighbours, &size, &unit, &shared);
    /* Only a rank of the same container may follow this link, as UCX does to share memory. */
    sprintf(path, "/proc/%d/fd/1", *shared);
    int is_reachable = access(path, F_OK) == 0;
    MPI_Allreduce(&rank, &total, 1, MPI_INT, MPI_SUM, MPI_COMM_WORLD);
    printf("sum %d, %d on this node, reachable %d\n", total, neighbours, is_reachable);
    MPI_Win_free(&window);
    return MPI_Finalize();
}
"""
ALL_REDUCE = """
import os, torch, torch.distributed as distributed
distributed.init_process_group("gloo", rank=int(os.environ["SLURM_PROCID"]), world_size=4)
total = torch.tensor([distributed.get_rank()])
distributed.all_reduce(total)
os.write(1, b"%d\\n" % total.item())
distributed.destroy_process_group()
"""
# Both nodes are one machine, so UCX shares memory between them too. Only System V's kind
# reaches across containers. With TCP, MPICH 4.0 hangs in MPI_Finalize, also under srun alone.
TRANSPORTS = {2: "sysv,self", 1: "posix,self"}


@pytest.mark.skipif(not shutil.which("mpicc.mpich"), reason="MPICH is not installed")
@pytest.mark.parametrize(
    "nodes, launcher", [(2, "enroot"), (1, "enroot"), pytest.param(2, "hook", marks=NEEDS_PYXIS)]
)
def test_mpi(fat, layered, hook, nodes, launcher):
    fat.env["FATSQSH_LAUNCHER"] = launcher
    source = fat.write("sum.c", SUM)
    subprocess.run(["mpicc.mpich", source, "-o", fat.tmp_dir / "sum"], check=True)
    libraries = f"/usr/lib/{sysconfig.get_config_var('MULTIARCH')}"
    mounts = f"--container-mounts={fat.tmp_dir}:/ci,{libraries}:{libraries}:ro"
    step = ["--mpi=pmi2", f"-N{nodes}", f"--ntasks-per-node={4 // nodes}", mounts]
    done = fat("srun", *step, "--", "/ci/sum", UCX_TLS=TRANSPORTS[nodes])
    assert done.code == 0, done
    assert done.stdout == f"sum 6, {4 // nodes} on this node, reachable 1\n" * 4


@pytest.mark.stress
def test_torch_distributed(fat, cluster):
    """PyTorch is large, so it is mounted."""
    torch = Path(os.environ.get("FATSQSH_TEST_TORCH") or BUILD / "torch")
    if not torch.is_dir():
        pytest.skip(f"{torch} does not hold PyTorch for Python 3.11; `make stress` puts it there")
    fat.env |= {
        "FATSQSH_BASE": shutil.copy(debian_base(), fat.tmp_dir),
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": "29500",
        "GLOO_SOCKET_IFNAME": "lo",
    }
    step = ["--layered", "--strict", "-N2", "-n4", f"--container-mounts={torch}:/torch:ro"]
    done = fat("srun", *step, "--", "env", "PYTHONPATH=/torch", "python3", "-c", ALL_REDUCE)
    assert done.stdout == "6\n" * 4, done


PMIX_INIT = """
import ctypes, os
pmix = ctypes.CDLL("libpmix.so.2")
status = pmix.PMIx_Init(ctypes.create_string_buffer(512), None, ctypes.c_size_t(0))
os.write(1, b"%d %s\\n" % (status, open("/note", "rb").read()))
pmix.PMIx_Finalize(None, ctypes.c_size_t(0))
"""
PMI_HOOK = enroots_extra_hook("50-slurm-pmi.sh")


@pytest.mark.skipif(not PMI_HOOK or not PYXIS, reason="Enroot and pyxis are not installed")
@pytest.mark.skipif(not find_library("pmix"), reason="libpmix is not installed")
@pytest.mark.parametrize("launcher", ["pyxis", "enroot", "hook"])
@pytest.mark.parametrize(
    "chosen_by, cache",
    [
        ("option", "--strict"),
        stress("site", "--cache-dir=/proc/none"),
    ],
)
def test_pmix(fat, cluster, hook, launcher, chosen_by, cache):
    """The fallback is not root then, and its steps must still be able to act as root does."""
    fat.recipe(QUICK + 'setup = ["touch /theirs; chown 5:5 /theirs"]')
    libraries = f"/usr/lib/{sysconfig.get_config_var('MULTIARCH')}"
    step = [
        f"--launcher={launcher}",
        cache,
        "-N2",
        "-n4",
        f"--container-mounts={libraries}:{libraries}:ro",
    ]
    fat.built()
    if chosen_by == "option":
        step.append("--mpi=pmix")
    else:
        settings = cluster.conf.read_text().replace("MpiDefault=none", "MpiDefault=pmix")
        fat.env["SLURM_CONF"] = fat.write("slurm.conf", settings)
    with cluster.enroot_file("hooks.d/50-slurm-pmi.sh", PMI_HOOK):
        done = fat("srun", *step, "--", "python3", "-c", PMIX_INIT)
    assert done.stdout == "0 one\n" * 4, done.stderr
