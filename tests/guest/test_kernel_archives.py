"""What a job publishes of a compiler's directory, and what the next job finds there.

The program that wraps a job's command runs here without a container, in a directory of the test.
"""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from fatsqsh.guest import kernel_cache
from tests.support.damage import flip_a_byte

TREE = "find . -mindepth 1 -printf '%y %m %p %l\\n' | sort"
FLASHINFER = "FLASHINFER_WORKSPACE_BASE"


class Jobs:
    def __init__(self, tmp_dir):
        self.home = tmp_dir
        self.disk = tmp_dir / "disk"
        self.store = tmp_dir / "store"
        self.store.mkdir()
        self.prefix = []

    def __call__(self, script, variable="MINE", code=0):
        """Run `script` in the variable's directory, on a node that has seen no job."""
        shutil.rmtree(self.disk / "kernels", ignore_errors=True)
        program = Path(kernel_cache.__file__).read_text().replace("/.fatsqsh", str(self.disk))
        settings = kernel_cache.Settings(
            str(self.store), {variable: "contents"}, False, 0o400, "/opt/src"
        )
        wrapper = [sys.executable, "-I", "-S", "-c", program, json.dumps(settings._asdict())]
        done = subprocess.run(
            [*self.prefix, *wrapper, "sh", "-ec", f'cd "${variable}"; {script}'],
            env={"PATH": "/usr/bin:/bin", "HOME": str(self.home)},
            capture_output=True,
            errors="surrogateescape",
        )
        assert done.returncode == code, done.stderr
        self.stderr = done.stderr
        return done.stdout


@pytest.fixture
def job(tmp_dir):
    return Jobs(tmp_dir)


def test_a_job_finds_the_directory_as_the_last_one_left_it(job):
    for change in (
        "mkdir -m 700 empty bad; echo 1 >bad/a; ln -s bad near; ln -s /usr far; ln -s no dangling",
        "echo 2 >two; ln -sfn two near; echo 3 >$(printf 'latin-\\351')",
        "rm -r bad far; mkdir far",
        "rm two; ln -s empty two",
    ):
        left = job(f"{change}; {TREE}")
        assert job(TREE) == left
        assert job.stderr == ""
    assert "d 700 ./empty" in left
    assert len(list(job.store.iterdir())) == 1


@pytest.mark.parametrize("code", [0, 3])
def test_a_directory_that_a_job_removes_stays_removed_however_the_job_ends(job, code):
    job("echo 1 >bad")
    job(f'rm -r "$PWD"; exit {code}', code=code)
    assert job("ls") == ""


@pytest.mark.parametrize("lose", [Path.unlink, lambda path: flip_a_byte(path, 40)])
def test_no_job_gets_additions_without_the_files_that_they_were_added_to(job, lose):
    job("mkdir one; seq 1000 >one/a")
    (first,) = job.store.iterdir()
    job("echo 2 >one/b")
    lose(first)
    assert job("ls; echo 3 >three") == ""
    assert job("ls") == "three\n"


def test_no_file_is_fetched_through_a_link_of_a_job_that_ran_at_the_same_time(job):
    outside = job.home / "outside"
    outside.mkdir()
    job("mkdir one")
    job("echo 1 >one/a")
    unseen = [path.rename(job.home / path.name) for path in list(job.store.iterdir())]
    job(f"ln -s {outside} one")
    for path in unseen:
        path.rename(job.store / path.name)
    assert job("ls") == "one\n"
    assert list(outside.iterdir()) == []


def test_only_finished_kernels_that_fit_any_host_are_published(job, sandbox):
    job.prefix = sandbox.enter
    job("""for name in whole dead open growing; do mkdir $name; echo 1 >$name/kernel; done
    touch dead/lock whole/kernel.lock gpu_p2p_access_cache_for_0,1.json; mkdir one.lock
    sleep 100 >open/half 2>&1 &
    until [ /proc/$!/fd/1 -ef open/half ]; do :; done
    while echo >>growing/half; do sleep 0.01; done >/dev/null 2>&1 &
    until [ -e growing/half ]; do :; done
    echo $! >"$HOME/writer"
    """)
    sandbox.run("sh", "-c", f"kill $(cat {job.home}/writer)")
    assert job("find . -mindepth 1").split() == ["./whole", "./whole/kernel"]


def test_kernels_that_would_crowd_the_disk_are_left_out_and_stay_for_other_nodes(job, sandbox):
    job("head -c 3M /dev/zero >large")
    sandbox.mount("tmpfs", job.disk, "size=4M")
    job.prefix = sandbox.enter
    assert job(f"head -c 2M /dev/zero >{job.disk}/result; ls; echo 1 >small") == ""
    assert "too little of this node's disk" in job.stderr
    job.prefix = []
    assert job("ls").split() == ["large", "small"]


def test_flashinfer_keeps_the_cubins_that_it_would_find_without_the_cache(job):
    cubins = ".cache/flashinfer/cubins"
    job(f"mkdir -p {cubins}; echo fetched >{cubins}/a", FLASHINFER)
    (job.home / cubins).mkdir(parents=True)
    (job.home / cubins / "a").write_text("baked\n")
    assert job(f"cat {cubins}/a; echo 1 >compiled", FLASHINFER) == "baked\n"
    assert job(f"cat {cubins}/a compiled", FLASHINFER) == "baked\n1\n"
