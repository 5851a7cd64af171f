import shutil
from contextlib import ExitStack

import pytest

from tests.support import accounts
from tests.support.cluster import PYXIS, missing, slurm_cluster
from tests.support.registry import LOGIN, registry_server
from tests.support.web import web_server

SITE_HOOK = """#!/bin/sh
echo "$(id -u) ${SLURM_PROCID-hidden} $SLURM_JOB_UID $BOTH ${ENROOT_REMAP_ROOT:+root}" \\
    >>"$ENROOT_ROOTFS/hooked"
echo "FROM_HOOK=$SLURMD_NODENAME" >>"$ENROOT_ENVIRON"
"""


@pytest.fixture(scope="session")
def running_cluster(session_dir):
    reason = missing()
    if reason:
        pytest.skip(reason)
    with slurm_cluster(session_dir / "slurm") as cluster:
        yield cluster


@pytest.fixture
def cluster(running_cluster, fat, installed):
    """`fat` then runs as an ordinary user on the cluster's login node."""
    fat.sandbox = running_cluster.sandbox
    fat.prefix = accounts.as_user("first")
    fat.program = [str(installed / "fatsqsh")]
    fat.env |= {
        "SLURM_CONF": running_cluster.conf,
        "PATH": f"{installed}:/usr/local/bin:/usr/bin:/bin",
    }
    for directory in (fat.tmp_dir, fat.cache, fat.work):
        accounts.give_to_group(directory, 0o2775)
    yield running_cluster
    running_cluster.run("scancel", "--user=first")


@pytest.fixture
def mounting_pyxis(cluster):
    """For this test, pyxis mounts images and does not unpack them."""
    if not PYXIS or b"use_squashfuse" not in PYXIS.read_bytes():
        pytest.skip("pyxis 0.22 or later is not installed")
    with cluster.pyxis_options("use_squashfuse=1"):
        yield


@pytest.fixture
def web(cluster, fat):
    """The usual server, moved to the cluster's network. It serves the request's tarball too."""
    with cluster.on_its_network(web_server(fat.tmp_dir / "site")) as server:
        fat.env |= {"PIP_NO_INDEX": None, "PIP_INDEX_URL": f"{server.url}/simple/"}
        fat.env["FATSQSH_TARBALL"] = server.put("note.tar.gz", {"App/note": "one"})
        yield server


@pytest.fixture
def layered(cluster, fat):
    """The answer of a layered build of the request, which `enter` then finds."""
    fat.env["FATSQSH_LAYERED"] = "1"
    return fat.built()


@pytest.fixture(scope="session")
def registry_on_cluster(running_cluster, session_dir, base):
    if not shutil.which("docker-registry"):
        pytest.skip("docker-registry is not installed")
    with running_cluster.on_its_network(registry_server(session_dir / "its-registry", base)) as one:
        yield one


@pytest.fixture
def push(cluster, fat, registry_on_cluster):
    """A function that pushes the base under a name, with BASE=value among its variables."""
    login = f"machine 127.0.0.1 login {LOGIN[0]} password {LOGIN[1]}\n"
    fat.env["ENROOT_CONFIG_PATH"] = fat.write("enroot/.credentials", login).parent

    def push(name, value):
        setting = ["--config.env", f"BASE={value}"]
        return cluster.call_on_its_network(lambda: registry_on_cluster.push(name, *setting))

    return push


@pytest.fixture
def hook(fat, cluster):
    """For this test, a site that has pyxis has our Enroot hook too."""
    with ExitStack() as files:
        if PYXIS:
            files.enter_context(cluster.enroot_file("hooks.d/00-fatsqsh.sh", fat("hook").stdout))
        yield


@pytest.fixture
def site(cluster):
    """For this test, the site gives Enroot a hook, a mount and a variable of its own."""
    with ExitStack() as files:
        for name, text in {
            "hooks.d/50-site.sh": SITE_HOOK,
            "mounts.d/50-site.fstab": "/usr/share /site none x-create=dir,bind,ro 0 0\n",
            "environ.d/50-site.env": "FROM_SITE=job ${SLURM_JOB_ID}\n",
        }.items():
            files.enter_context(cluster.enroot_file(name, text))
        yield
