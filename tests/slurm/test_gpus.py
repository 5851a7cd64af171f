"""A step gets its own GPUs and their driver, however its image is started.

The GPUs are dummies. Enroot's own NVIDIA hook runs, and calls a mock of nvidia-container-cli.
"""

import os
import shutil

import pytest

from tests.support.artifacts import wheel
from tests.support.bases import use_base
from tests.support.cluster import NEEDS_PYXIS
from tests.support.job_steps import srun

MOCK = """#!/bin/sh
for root; do :; done
echo "$*" | grep -oE -e '--(device=[^ ]*|compute)' | xargs >"$root/tmp/driver"
"""
# The NVIDIA hook looks in this directory after the node's own, and before the image's stand-in.
LEND_MOCK = f"""#!/bin/sh -e
cat >"$ENROOT_ROOTFS/usr/bin/nvidia-container-cli" <<'END'
{MOCK}END
chmod +x "$ENROOT_ROOTFS/usr/bin/nvidia-container-cli"
"""
pytestmark = pytest.mark.skipif(
    bool(shutil.which("nvidia-container-cli")), reason="the real nvidia-container-cli is installed"
)
SHOW = ["sh", "-c", "echo $CUDA_VISIBLE_DEVICES: $(cat /tmp/driver 2>/dev/null)"]
WITH_DRIVER = "--device=all --compute"


def step(fat, way, options, command, **env):
    """Runs a step in one of the ways that there are to start an image."""
    if way in ("run", "enter"):
        return srun(fat, *options, "fatsqsh", way, "--strict", "--", *command, **env)
    if way.startswith("plain"):
        image = fat("lookup", *(["--launcher=hook"] if way == "plain stub" else [])).image
        return srun(fat, *options, f"--container-image={image}", *command, **env)
    return fat("srun", "--strict", f"--launcher={way}", *options, "--", *command, **env)


@NEEDS_PYXIS
@pytest.mark.parametrize("way", ["pyxis", "hook", "enter", "run", "plain", "plain stub"])
def test_a_step_with_gpus_gets_the_driver_and_any_other_does_not(fat, cluster, hook, way):
    fat.built()
    # The node lacks NVIDIA's tool, as one with another vendor's GPUs does.
    assert step(fat, way, ["--gres=gpu:1"], SHOW).stdout == "0:\n"
    with cluster.enroot_file("hooks.d/97-mock.sh", LEND_MOCK):
        job = step(fat, way, ["-N1", "-n2", "--gpus-per-task=1"], SHOW)
        assert sorted(job.stdout.splitlines()) == [f"{gpu}: {WITH_DRIVER}" for gpu in "01"], job
        assert step(fat, way, [], SHOW, CUDA_VISIBLE_DEVICES="0").stdout.endswith(":\n")
        declined = step(fat, way, ["--gres=gpu:1"], SHOW, NVIDIA_VISIBLE_DEVICES="void")
        assert declined.stdout == "0:\n"
        if way == "run":
            run = ["fatsqsh", "run", "--env=NVIDIA_VISIBLE_DEVICES=void", "--", *SHOW]
            assert srun(fat, "--gres=gpu:1", *run).stdout == "0:\n"


@pytest.mark.parametrize("way", ["run", "enter", pytest.param("pyxis", marks=NEEDS_PYXIS)])
def test_a_task_sees_its_own_gpu_whatever_the_image_says(fat, cluster, base, way):
    use_base(fat, base, "echo CUDA_VISIBLE_DEVICES=0,1 >etc/environment")
    fat.built()
    job = step(fat, way, ["-N1", "-n2", "--gpus-per-task=1"], SHOW)
    assert sorted(job.stdout.splitlines()) == ["0:", "1:"], job


def test_a_step_that_cannot_get_the_driver_of_its_gpus_fails(fat, sandbox, runtime):
    if os.geteuid():
        pytest.skip("only root can make a /dev of its own")
    devices = "cd /dev; cp -a null zero urandom fuse fd std* /mnt; touch /mnt/nvidiactl"
    sandbox.run("sh", "-ec", f"mount -t tmpfs dev /mnt; {devices}; mount --move /mnt /dev")
    fat.env |= {"SLURM_JOB_ID": "1", "SLURM_GPUS_ON_NODE": "1", "CUDA_VISIBLE_DEVICES": "0"}
    job = fat("run", "--", "echo", "ran")
    assert (job.code != 0, job.stdout) == (True, ""), job
    assert "has NVIDIA GPUs" in job.stderr
    assert fat("run", "--", "echo", "ran", NVIDIA_VISIBLE_DEVICES="void").stdout == "ran\n"


@NEEDS_PYXIS
@pytest.mark.parametrize("way", ["plain", "plain stub", "enter"])
def test_no_way_to_start_lets_the_home_shadow_a_baked_package(fat, cluster, hook, way):
    fat.recipe(None)
    fat.tarball(dict([wheel("app", "2.0")]))
    fat.built()
    fat.write("home/.local/lib/python3.11/site-packages/app.py", "VERSION = 'mine'")
    fat.env |= {"PYXIS_CONTAINER_MOUNTS": f"{fat.tmp_dir}/home:/root"}
    fat.env |= {"PYXIS_CONTAINER_REMAP_ROOT": "1", "PYXIS_CONTAINER_MOUNT_HOME": "0"}
    show = ["python3", "-c", "import app; print(app.VERSION)"]
    assert step(fat, way, [], show).stdout == "2.0\n"
    turned_on = {"PYXIS_CONTAINER_ENV": "PYTHONNOUSERSITE", "PYTHONNOUSERSITE": ""}
    assert step(fat, way, [], show, **turned_on).stdout == "mine\n"
