"""One set of job scripts gives the same results on a stub as on the plain image, under pyxis."""

import pytest

from tests.support import artifacts
from tests.support.cluster import NEEDS_PYXIS
from tests.support.driver import wait_until

pytestmark = NEEDS_PYXIS

# Each script has `$new`, which starts a container of the image, and `$named`, which takes a name.
PRELUDE = """
mkdir $KIND; cd $KIND
step="srun --overlap --container-remap-root --container-writable --container-mounts=.:/here"
new="$step --container-image=$IMAGE"
named="$step --container-name=$KIND-$SLURM_JOB_ID"
appears() { while [ ! -e $1 ]; do kill -0 $!; sleep 0.1; done; }
"""
# The sleeps give the hook's processes time to end, should they think that the container has.
UNNAMED = {
    "top directories": """$new sh -ec 'mkdir /new; ln /etc/passwd /new/link; rm -r /root
        mv /new /newer; python3 -c "import os; os.rename(\\"/etc/group\\", \\"/usr/group\\")"
        echo two >/note; cat /note; ls -A / /newer'""",
    "read-only": """srun --container-image=$IMAGE --container-readonly sh -c '
        for file in /usr/new /new /tmp/new; do true >$file && echo $file; done 2>&1'""",
    "a mount namespace of its own": """$new python3 -c 'import ctypes, os, time
assert ctypes.CDLL(None).unshare(0x20000) == 0
time.sleep(2)
os.execvp("ls", ["ls", "/usr/lib"])'""",
    "a signal to every process": """$new sh -ec 'trap "" TERM USR1
        for process in /proc/[0-9]*; do
            case $(cat $process/comm) in squashfuse_ll) kill -TERM ${process#/proc/} || true;; esac
        done 2>/dev/null
        sleep 1; ls /usr/lib'""",
    "every Python killed": """$new sh -ec 'echo kept >/usr/kept
        for process in /proc/[0-9]*; do
            case $(cat $process/comm) in python*) kill -KILL ${process#/proc/} || true;; esac
        done 2>/dev/null
        touch /here/up; while [ ! -e /here/done ]; do sleep 0.1; done
        sleep 1; cat /usr/kept; ls /usr/lib' &
    appears up; $new true; touch done; wait $!""",
}
NAMED = {
    "variables and mounts of an earlier step": """
    $named --container-image=$IMAGE sh -ec 'echo COLOUR=red >>/etc/environment
        echo "/usr/share /shared none x-create=dir,bind 0 0" >>/etc/fstab'
    $named sh -ec 'echo $COLOUR; ls -d /shared/misc'""",
    "four steps at once": """
    $named --container-image=$IMAGE true
    for step in 1 2 3 4; do
        $named:no_exec sh -ec 'meet() { touch /here/$1$0
                for n in 1 2 3 4; do while [ ! -e /here/$1$n ]; do sleep 0.1; done; done; }
            ls /usr/all /usr/all/1 2>/dev/null || meet looked
            mkdir -p /usr/all && echo $0 >/usr/all/$0 || true; meet wrote
            cat /usr/all/1 /usr/all/2 /usr/all/3 /usr/all/4' $step >out$step &
    done
    wait; cat out?""",
    "saved by a later step": """
    $named --container-image=$IMAGE sh -c 'echo kept >/usr/kept; rm /usr/bin/id'
    $named --container-save=$PWD/saved.sqsh true
    unsquashfs -cat saved.sqsh note usr/kept
    $step --container-image=./saved.sqsh sh -c 'cat /usr/kept; ls /usr/bin'""",
}


@pytest.fixture
def images(fat, cluster, hook):
    return {"stub": fat.built("--launcher=hook").image, "plain": fat.built().image}


def start_job(fat, script, kind, image, **env):
    job = ["salloc", "-Q", "sh", "-ec", PRELUDE + script]
    return fat.spawn(*job, KIND=kind, IMAGE=image, **env)


def compare(fat, images, script, **env):
    stub, plain = (start_job(fat, script, *pair, **env).wait() for pair in images.items())
    assert (plain.code, bool(plain.stdout)) == (0, True), plain
    assert (stub.code, stub.stdout) == (0, plain.stdout), stub.stderr


@pytest.mark.parametrize("name", UNNAMED | NAMED)
def test_where_pyxis_unpacks(fat, images, name):
    compare(fat, images, (UNNAMED | NAMED)[name])


@pytest.mark.parametrize("unpack", ["0", "1"], ids=["mounted", "unpacked"])
@pytest.mark.parametrize("name", ["read-only", "every Python killed"])
def test_where_pyxis_mounts(fat, images, mounting_pyxis, name, unpack):
    compare(fat, images, UNNAMED[name], FATSQSH_UNPACK=unpack)
    wait_until(lambda: not list(fat.work.iterdir()))


@pytest.mark.parametrize("kind", ["stub", "plain"])
def test_a_step_that_joins_outlasts_the_first_step(fat, cluster, images, kind):
    script = """
    $named --container-image=$IMAGE sh -c 'touch /here/first; exec sleep 600' &
    appears first
    $named:exec sh -ec 'touch /here/second; while [ ! -e /here/killed ]; do sleep 0.1; done
        python3 -c "import decimal"; cat /note'"""
    job = start_job(fat, script, kind, images[kind])
    wait_until(lambda: (fat.tmp_dir / kind / "second").exists() or job.code is not None)
    cluster.kill_step(0)
    fat.write(f"{kind}/killed", "")
    assert job.wait().stdout == "one", job.stderr


def test_a_named_container_outlasts_a_prune_of_its_entry(fat, images):
    name = f"--container-name={fat.tmp_dir.name}"
    step = ["srun", "--nodelist=n1", name]
    assert fat.spawn(*step, f"--container-image={images['stub']}", "true").wait().code == 0
    fat.age(8)
    fat("prune")
    done = fat.spawn(*step, "cat", "/note").wait()
    assert done.stdout == "one", done.stderr


def test_a_saved_stub_is_whole_or_else_not_written(fat, images):
    saved = fat.tmp_dir / "saved.sqsh"
    step = ["srun", f"--container-image={images['stub']}", f"--container-save={saved}", "true"]
    refused = fat.spawn(*step).wait()
    assert "failed to export" in refused.stderr
    assert "FATSQSH_UNPACK=1" in refused.stderr
    assert not saved.exists()
    fat.spawn(*step, FATSQSH_UNPACK=1).wait()
    assert artifacts.read(saved, "note") == "one"
