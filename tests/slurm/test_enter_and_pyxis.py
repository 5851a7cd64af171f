"""Our launcher gives each task what pyxis gives it, with a site's own hooks installed."""

import json
import re
from contextlib import ExitStack

import pytest

from tests.support import artifacts
from tests.support.cluster import PYXIS

pytestmark = [
    pytest.mark.xdist_group("slurm"),
    pytest.mark.skipif(not PYXIS, reason="pyxis is not installed"),
]

DESCRIBE = """
import json, os, pathlib, pwd
mounts = [line.split() for line in open("/proc/self/mountinfo")]
status = [line for line in open("/proc/self/status") if line.startswith(("CapEff", "Seccomp:"))]
view = {
    "variables": dict(os.environ),
    "mounts": sorted({f"{fields[4]} {fields[5][:2]}" for fields in mounts}),
    "user": [os.getuid(), os.getgid(), list(pwd.getpwuid(os.getuid())), status],
    "accounts": pathlib.Path("/etc/passwd").read_text(),
    "directory": os.getcwd(),
    "hook": pathlib.Path("/hooked").read_text(),
    "note": [pathlib.Path("/note").read_text(), os.stat("/note").st_uid],
}
pathlib.Path("/out", os.environ["SLURM_PROCID"]).write_text(json.dumps(view))
"""
HOOK = """#!/bin/sh
echo "$(id -u) ${SLURM_PROCID-hidden} $SLURM_JOB_UID $BOTH ${ENROOT_REMAP_ROOT:+root}" \\
    >>"$ENROOT_ROOTFS/hooked"
echo "FROM_HOOK=$SLURMD_NODENAME" >>"$ENROOT_ENVIRON"
"""
IMAGE = """
printf 'PYTORCH_VERSION=2\\nBOTH=image\\nKEPT=image\\n' >>etc/environment
printf 'mkdir -p "/work" 2> /dev/null\\ncd "/work" && unset OLDPWD || exit 1\\n' >etc/rc
printf '[ -s /etc/rc.local ] && . /etc/rc.local\\nexport ENTERED=1\\nexec "$@"\\n' >>etc/rc
"""
# These differ between any two steps, or are a launcher's own.
VARYING = re.compile(
    r"SLURM_(STEP_?ID|TASK_PID|.*PORT|LAUNCH)|_?SLURM_SPANK|FATSQSH_LAUNCHER|SHLVL$|_$"
)


@pytest.fixture
def site(cluster):
    with ExitStack() as files:
        for name, text in {
            "hooks.d/50-site.sh": HOOK,
            "mounts.d/50-site.fstab": "/usr/share /site none x-create=dir,bind,ro 0 0\n",
            "environ.d/50-site.env": "FROM_SITE=job ${SLURM_JOB_ID}\n",
        }.items():
            files.enter_context(cluster.enroot_file(name, text))
        yield


def view_of(file):
    view = json.loads(file.read_text())
    variables = view["variables"].items()
    view["variables"] = {name: text for name, text in variables if not VARYING.match(name)}
    return view


@pytest.mark.parametrize(
    "options",
    [
        "--container-env=KEPT,LANGUAGE --container-mount-home",
        "--no-container-remap-root --container-mount-home --container-workdir=/site",
        "--container-entrypoint --container-mounts=tmpfs:/scratch,/usr/share:/shared:ro",
    ],
)
def test_each_task_gets_what_pyxis_gives(fat, base, site, options):
    image = artifacts.changed_base(base, fat.tmp_dir / "torch.sqsh", IMAGE)
    fat.env |= {"FATSQSH_BASE": image, "BOTH": "job", "KEPT": "job", "LANG": "C", "LANGUAGE": "de"}
    fat.built()
    # Enroot cannot mount the user's own home, which has a mount in it for each node's data.
    script = f"""export XDG_DATA_HOME=$HOME/.local/share HOME=$PWD/home
    mkdir home
    for launcher in pyxis enroot; do
        mkdir $launcher
        fatsqsh srun --launcher=$launcher --container-mounts=./$launcher:/out {options} \\
            -- python3 -c "$DESCRIBE"
    done"""
    done = fat.spawn("salloc", "-Q", "-N2", "-n4", "sh", "-ec", script, DESCRIBE=DESCRIBE).wait()
    assert done.code == 0, done
    for rank in "0123":
        theirs = view_of(fat.tmp_dir / "pyxis" / rank)
        ours = view_of(fat.tmp_dir / "enroot" / rank)
        assert ours["variables"]["RANK"] == rank
        assert ours["note"][0] == "one"
        for aspect in theirs:
            assert ours[aspect] == theirs[aspect]
