"""Real parallel programs, on two nodes with several tasks each, through `fatsqsh enter`."""

import os
import shutil
import subprocess
import sysconfig

import pytest

from scripts.debian import debian_base

pytestmark = pytest.mark.xdist_group("slurm")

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
@pytest.mark.parametrize("nodes", TRANSPORTS)
def test_mpi(fat, layered, nodes):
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
    """PyTorch is large, so it is mounted: pip install --target $FATSQSH_TEST_TORCH torch."""
    torch = os.environ.get("FATSQSH_TEST_TORCH")
    if not torch:
        pytest.skip("FATSQSH_TEST_TORCH does not name a directory with PyTorch for Python 3.11")
    fat.env |= {
        "FATSQSH_BASE": shutil.copy(debian_base(), fat.tmp_dir),
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": "29500",
        "GLOO_SOCKET_IFNAME": "lo",
    }
    step = ["--layered", "--strict", "-N2", "-n4", f"--container-mounts={torch}:/torch:ro"]
    done = fat("srun", *step, "--", "env", "PYTHONPATH=/torch", "python3", "-c", ALL_REDUCE)
    assert done.stdout == "6\n" * 4, done
