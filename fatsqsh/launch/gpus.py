"""A step's GPUs: the variables that name them, and whether a runtime can bring their driver.

What has Enroot mount the driver is baked into the image: see core/job_variables.py.
"""

import os
from collections.abc import Mapping

from fatsqsh.core.causes import Cause
from fatsqsh.core.errors import Failure
from fatsqsh.core.request import RuntimeName

# Without cgroups, only these keep a task off other jobs' GPUs. The task's values therefore reach
# the container under every launcher, and override the image's.
GPU_VARIABLES = (
    "CUDA_VISIBLE_DEVICES",
    "CUDA_DEVICE_ORDER",
    "CUDA_MPS_ACTIVE_THREAD_PERCENTAGE",
    "CUDA_MPS_PIPE_DIRECTORY",
    "NVIDIA_VISIBLE_DEVICES",
    "ROCR_VISIBLE_DEVICES",
    "HIP_VISIBLE_DEVICES",
    "GPU_DEVICE_ORDINAL",
    "ZE_AFFINITY_MASK",
)


def require_driver(runtime: RuntimeName, environ: Mapping[str, str]) -> None:
    """bubblewrap has no hook for NVIDIA's driver, so a step's program would run on the CPU."""
    has_gpus = environ.get("SLURM_JOB_ID") and environ.get("CUDA_VISIBLE_DEVICES")
    wants_driver = has_gpus and environ.get("NVIDIA_VISIBLE_DEVICES") != "void"
    if runtime is RuntimeName.BWRAP and wants_driver and os.path.exists("/dev/nvidiactl"):
        problem = "this step has NVIDIA GPUs, and bubblewrap cannot give it their driver"
        advice = "use Enroot, or set NVIDIA_VISIBLE_DEVICES=void to run without the driver"
        raise Failure(Cause.RUNTIME, f"{problem}; {advice}")
