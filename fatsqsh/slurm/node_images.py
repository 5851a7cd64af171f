"""A fallback for an srun line that only pyxis can run: each node builds a fat image for pyxis.

A step of its own does that, with one task on each of the job's nodes. The task links its image to a
path that is the same on all nodes, and keeps it until its standard input closes.
"""

from __future__ import annotations

import os
import signal
import subprocess
import sys
from collections.abc import Sequence
from contextlib import suppress

from fatsqsh.container.workdir import work_directory
from fatsqsh.core import context, report
from fatsqsh.core.causes import Cause
from fatsqsh.core.errors import Failure
from fatsqsh.core.files import remove, unique
from fatsqsh.core.request import Answer, Request
from fatsqsh.launch.carried import LINK_VARIABLE, as_variables, carry
from fatsqsh.slurm.control import client_environment

_READY = "fatsqsh-image-is-ready"


def build_on_each_node(request: Request, answer: Answer, flag: str, program: Sequence[str]) -> str:
    """The images' path. They last until this process, or the program that it execs, has ended."""
    job = context.environ().get("SLURM_JOB_ID")
    nodes = int(context.environ().get("SLURM_JOB_NUM_NODES") or 1)
    if not job:
        problem = f"{flag} needs pyxis, which can fall back only inside an allocation"
        raise Failure(Cause.SLURM, f"{problem}; leave it out, or run this under sbatch or salloc")
    link = f"/tmp/fatsqsh-{unique()}{unique()}.sqsh"
    command = ["srun", f"--jobid={job}", f"--nodes={nodes}", f"--ntasks={nodes}", "--overlap"]
    command += ["--ntasks-per-node=1", "--mpi=none", "--kill-on-bad-exit=1", "--export=ALL"]
    command += ["--job-name=fatsqsh", *program, "enter", "--no-config", "--", "true"]
    environment = client_environment() | as_variables(carry(request, answer))
    # The write end stays open across our exec of the job's own srun.
    read_end, write_end = os.pipe()
    os.set_inheritable(write_end, True)
    step = subprocess.Popen(
        command,
        env=environment | {LINK_VARIABLE: link},
        stdin=read_end,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        errors="replace",
        start_new_session=True,
    )
    os.close(read_end)
    try:
        _wait_until_ready(step, nodes)
    except BaseException:
        step.terminate()
        raise
    return link


def _wait_until_ready(step: subprocess.Popen[str], nodes: int) -> None:
    assert step.stdout
    for line in step.stdout:
        if line.strip() != _READY:
            report.relay(line.rstrip())
            continue
        nodes -= 1
        if not nodes:
            return
    raise Failure(Cause.SLURM, "a node could not build the image; its error is above")


def build_and_keep(request: Request, link: str) -> None:
    """The task on one node."""
    from fatsqsh.bake.fallback import build_on_node  # the caller of srun does not load the builder

    with work_directory(request.settings.work_dir) as work:
        (image,) = build_on_node(request, work, layered=False)
        with suppress(FileExistsError):  # two nodes may share their /tmp
            os.symlink(image, link)
        try:
            print(_READY, flush=True)
            sys.stdin.read()
        finally:
            signal.signal(signal.SIGTERM, signal.SIG_IGN)  # the job's end must not stop the removal
            remove(link)
