"""Outside /tmp, what a job writes is on disk afterwards, or the write has failed at once."""

import json
import os

import pytest

from tests.support.accounts import USERS
from tests.support.checkouts import Checkout
from tests.support.cluster import NEEDS_PYXIS
from tests.support.marks import stress

pytestmark = pytest.mark.on_disk  # or every directory of the test would be below /tmp

KEPT = "kept"
FAILS = "fails at once"
SCRATCH = "goes with the job"
# A directory as the job names it; where that is on the host; a write there, live and frozen.
PLACES = [
    (".", "checkout", KEPT, FAILS),
    ("/opt/src/App", "checkout/App", KEPT, FAILS),
    ("runs", "checkout/runs", KEPT, KEPT),  # git ignores it
    ("linked", "elsewhere", KEPT, KEPT),
    ("$SUBMITTED_FROM/App/deep", "checkout/App/deep", KEPT, KEPT),
    ("~/runs", "home/runs", KEPT, KEPT),
    ("~/.cache/huggingface", "models/huggingface", KEPT, KEPT),  # ~/.cache is a link
    ("/mounted", "mounted", KEPT, KEPT),
    ("/read-only", "read-only", FAILS, FAILS),
    ("../outputs", "outputs", FAILS, FAILS),
    ("/scratch/runs/exp1", None, FAILS, FAILS),
    ("/usr/lib", None, FAILS, FAILS),
    ("/var/tmp", None, FAILS, FAILS),
    ("/tmp", None, SCRATCH, SCRATCH),
]
WRITE = """
import json, os, sys
written = []
for place in sys.argv[2:]:
    directory = os.path.expandvars(os.path.expanduser(place))
    try:
        os.makedirs(directory, exist_ok=True)
        with open(f"{directory}/{sys.argv[1]}", "w") as file:
            file.write("saved")
        written.append(place)
    except OSError:
        pass
print(json.dumps({"written": written, "uid": os.getuid()}))
"""
WAYS = {
    "run": "fatsqsh run",
    "srun": "fatsqsh srun",
    "enter": "srun fatsqsh enter",
    "pyxis": "fatsqsh srun --no-layered",
    "hook": "fatsqsh srun --launcher=hook",
}


@pytest.fixture
def job(fat, cluster, hook):
    """A function that writes to places from a project's directory, and returns what the job saw."""
    checkout = Checkout(fat, {"App/note": "one", ".gitignore": "runs/\nresult-*\n"})
    for name in ("checkout/runs", "elsewhere", "home", "models", "mounted", "read-only", "outputs"):
        (fat.tmp_dir / name).mkdir()
    (checkout.path / "linked").symlink_to(fat.tmp_dir / "elsewhere")
    (fat.tmp_dir / "home/.cache").symlink_to("../models")
    checkout.write({"fatsqsh.toml": 'mounts = ["../read-only:/read-only:ro"]'})
    for path in fat.tmp_dir.rglob("*"):
        os.lchown(path, USERS["first"], USERS["first"])
    fat.env["FATSQSH_TARBALL"] = None

    def job(line, name, places):
        script = f"""export XDG_DATA_HOME=$HOME/.local/share HOME=$PWD/home; cd checkout
            salloc -Q {line} --mount=../mounted:/mounted --env=SUBMITTED_FROM=$PWD -- \\
                python3 -c "$WRITE" "$@" """
        done = fat.spawn("sh", "-ec", script, "sh", name, *places, WRITE=WRITE).wait()
        assert done.code == 0, done
        return json.loads(done.stdout)

    return job


def cases():
    for way in WAYS:
        marks = [NEEDS_PYXIS] if way in ("pyxis", "hook") else []
        yield pytest.param(way, "--strict", marks=marks, id=f"{way}-hit")
        marks = [*marks, *stress().marks]
        yield pytest.param(way, "--cache-dir=/proc/none", marks=marks, id=f"{way}-fallback")


@pytest.mark.parametrize("way, cache", list(cases()))
def test_where_a_write_goes(fat, job, way, cache):
    for column, checkout in enumerate(["--live", "--no-live"], 2):
        if way == "enter" and cache == "--strict":
            assert fat.shell(f"cd checkout; fatsqsh build --layered {checkout}").code == 0
        name = f"result{checkout}"
        seen = job(f"{WAYS[way]} {cache} {checkout}", name, [place[0] for place in PLACES])
        assert seen["uid"] == USERS["first"]
        outcomes = {}
        for place, on_host, *_ in PLACES:
            is_on_disk = on_host and (fat.tmp_dir / on_host / name).exists()
            is_written = place in seen["written"]
            outcomes[place] = (KEPT if is_on_disk else SCRATCH) if is_written else FAILS
        assert outcomes == {place[0]: place[column] for place in PLACES}


@pytest.mark.parametrize(
    "way", ["run", "srun", *(pytest.param(way, marks=NEEDS_PYXIS) for way in ("pyxis", "hook"))]
)
def test_the_flags_that_give_root_a_writable_image_and_no_home(fat, job, way):
    flags = "--container-writable --container-remap-root --no-container-mount-home"
    seen = job(f"{WAYS[way]} {flags}", "result-root", ["/usr/lib", "~/runs"])
    assert seen == {"written": ["/usr/lib", "~/runs"], "uid": 0}
    assert not (fat.tmp_dir / "home/runs").exists()


@NEEDS_PYXIS
@pytest.mark.parametrize("way", ["srun", "pyxis", "hook"])
def test_a_sites_defaults_and_a_users_profile_change_nothing(fat, cluster, hook, way):
    home = cluster.directory / "accounts/first"
    profile = cluster.sandbox.view(home / ".profile")
    site = "ENROOT_ROOTFS_WRITABLE y\nENROOT_REMAP_ROOT y\nENROOT_MOUNT_HOME y\n"
    show = "echo $(id -u) ${FROM_PROFILE-unread} $(ls ~/.profile); touch /usr/lib/x"
    profile.write_text("export FROM_PROFILE=1")
    try:
        with cluster.enroot_file("enroot.conf.d/site.conf", site):
            job = fat.shell(f'{WAYS[way]} -- sh -c "$SHOW"', SHOW=show)
    finally:
        profile.unlink()
    assert job.stdout == f"{USERS['first']} unread {home}/.profile\n", job.stderr
    assert "Read-only file system" in job.stderr


@pytest.mark.parametrize("way", ["srun", pytest.param("pyxis", marks=NEEDS_PYXIS)])
def test_a_directory_that_only_the_login_node_has_fails_no_job(fat, cluster, way):
    """The nodes do not see what is mounted on the login node after their start."""
    cluster.sandbox.mount("tmpfs", fat.tmp_dir / "workspace", "mode=1777")
    workspace = fat.tmp_dir / "workspace/ci"
    job = fat.shell(f"mkdir {workspace}; cd {workspace}; {WAYS[way]} -- cat /note")
    assert job.stdout == "one", job
    if way == "srun":  # a live checkout is the one directory that a job cannot do without
        script = f"cd {workspace}; mkdir App; echo one >App/note; fatsqsh srun --source=. -- true"
        live = fat.shell(script, FATSQSH_TARBALL=None)
        assert "is not on this node; --no-live runs a copy" in live.stderr, live
    cluster.sandbox.run("umount", "--lazy", workspace.parent)
