"""`--kernel-cache`: what a job starts with, what it publishes, and whose kernels it takes."""

import os
import re
import signal

import pytest

from tests.support.accounts import as_user
from tests.support.checkouts import FILES, Checkout
from tests.support.damage import flip_a_byte
from tests.support.driver import QUICK
from tests.support.marks import first_is_quick

LIST = 'cat "$TRITON_CACHE_DIR"/*/kernel'


@pytest.fixture(autouse=True)
def with_kernel_cache(fat):
    fat.env |= {"FATSQSH_KERNEL_CACHE": "1", "FATSQSH_LAYERED": "1"}


def compiling(name, variable="TRITON_CACHE_DIR"):
    return f'mkdir -p "${variable}/{name}" && echo {name} >"${variable}/{name}/kernel"'


def job(fat, script, *options, **keywords):
    return fat("run", *options, "--", "sh", "-c", script, **keywords)


def test_the_next_job_starts_with_the_kernels_and_publishes_only_new_ones(fat, runtime):
    kernel = '"$TRITON_CACHE_DIR/one/kernel"'
    describe = f"ls -gG --full-time {kernel}"
    first = job(fat, f"{compiling('one')}; chmod +x {kernel}; {describe}")
    assert job(fat, describe).stdout == first.stdout != ""
    assert len(list(fat.cache.glob("kernels/*/*"))) == 1
    job(fat, compiling("two"))
    assert job(fat, LIST).stdout == "one\ntwo\n"
    assert job(fat, "echo [$TRITON_CACHE_DIR]", "--no-kernel-cache").stdout == "[]\n"
    assert fat("stats").code == 0
    fat.age(99)
    fat("prune")
    assert fat.files() == []


def test_only_caches_addressed_by_contents_reach_the_next_commit(fat):
    tables = '[job-cache]\nMINE = "contents"\nOURS = "commit"'
    fat.recipe(f'{QUICK}setup = ["echo 1 >/layer"]\n{tables}')
    by_contents = ["TRITON_CACHE_DIR", "SGLANG_DG_CACHE_DIR", "MINE"]
    names = [*by_contents, "TORCHINDUCTOR_CACHE_DIR", "FLASHINFER_WORKSPACE_BASE", "OURS"]
    show = "; ".join(f'ls "${name}"' for name in names)
    job(fat, "; ".join(compiling(name, name) for name in names))
    assert job(fat, show).stdout.split() == names
    fat.tarball({"App/note": "two"})
    assert job(fat, show).stdout.split() == by_contents
    fat.recipe(f'{QUICK}setup = ["echo 2 >/layer"]\n{tables}')
    assert job(fat, show).stdout == ""


def test_a_job_whose_code_may_change_shares_only_caches_addressed_by_contents(fat):
    names = ["TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR"]
    script = "; ".join(f'ls "${name}"; {compiling(name, name)}' for name in names)
    fat.recipe('[install]\nsetup = ["echo 1 >/layer"]')
    Checkout(fat, FILES).use()
    assert job(fat, script, "--live").stdout == ""
    assert job(fat, script, "--live").stdout == "TRITON_CACHE_DIR\n"
    fat.env["FATSQSH_SOURCE"] = None  # the job then runs the caller's directory
    fat.recipe('[install]\nneeds-source = false\nsetup = ["echo 1 >/layer"]')
    job(fat, script)
    assert job(fat, script).stdout == "TRITON_CACHE_DIR\n"


@pytest.mark.parametrize("source_dir", first_is_quick(["/opt/src", "/tmp/src"]))
def test_code_on_a_mount_gets_no_kernels_of_the_commit_and_data_does(fat, runtime, source_dir):
    fat.recipe(f'{QUICK}source-dir = "{source_dir}"')
    mine = fat.write("my code/train.py", "").parent
    show = 'ls "$TORCHINDUCTOR_CACHE_DIR"'
    job(fat, compiling("one", "TORCHINDUCTOR_CACHE_DIR"))
    with_data = job(fat, f"{show} # {source_dir}/App/train.py", f"--mount={mine}:/data")
    assert with_data.stdout == "one\n", with_data
    for script, options in [
        (f"{show} # /work/train.py", []),
        (show, ["--env=PYTHONPATH=/work"]),
        (show, [f"--mount={mine}:{source_dir}"]),
    ]:
        edited = job(fat, script, f"--mount={mine}:/work", *options)
        assert (edited.code, edited.stdout) == (0, ""), edited


def test_a_job_by_key_has_the_recipes_caches_and_the_requests_kernels(fat):
    fat.recipe(QUICK + '[job-cache]\nMINE = "commit"')
    key = job(fat, f"{compiling('one', 'MINE')}; echo $FATSQSH_KEY").stdout.strip()
    fat.recipe(None)
    fat.env |= {"FATSQSH_TARBALL": None, "FATSQSH_BASE": None}
    assert job(fat, 'cat "$MINE/one/kernel"', "--key", key).stdout == "one\n"


@pytest.mark.parametrize("command", first_is_quick(["rm", "refresh"]))
def test_rm_and_refresh_clear_a_keys_kernels_and_spare_another_commits_own(fat, command):
    job(fat, compiling("own", "VLLM_CACHE_ROOT"))
    of_another_commit = set(fat.cache.glob("kernels/*/*"))
    fat.tarball({"App/note": "two"})
    script = f"{compiling('one')}; {compiling('own', 'VLLM_CACHE_ROOT')}; echo $FATSQSH_KEY"
    key = job(fat, script).stdout.strip()
    assert len(set(fat.cache.glob("kernels/*/*"))) == 3
    assert (fat("rm", key) if command == "rm" else fat.built("--refresh")).code == 0
    assert set(fat.cache.glob("kernels/*/*")) == of_another_commit


@pytest.mark.parametrize("table", ['A = "always"', '"a b" = "commit"', "A = 1"])
def test_a_wrong_job_cache_table_is_refused(fat, table):
    fat.recipe(f"[job-cache]\n{table}")
    refused = fat.text("key")
    assert refused.code == 2
    assert "[job-cache]" in refused.stderr


def test_a_variable_of_the_job_wins_and_nothing_else_changes(fat):
    fat.recipe(QUICK + '[job-env]\nCUDA_CACHE_PATH = "/cuda"')
    look = "env; cat /proc/self/status; exit 7"
    given = "--env=TRITON_CACHE_DIR=/triton"

    def seen(*options):
        done = job(fat, look, given, *options)
        assert done.code == 7
        lines = re.findall(r"^(?:\w+=|Sig[BI]).*", done.stdout, re.MULTILINE)
        return {line for line in lines if not re.search("/.fatsqsh/kernels|INDUCTOR", line)}

    fat.built()
    wrapped = seen()
    assert {"CUDA_CACHE_PATH=/cuda", "TRITON_CACHE_DIR=/triton"} < wrapped
    assert wrapped == seen("--no-kernel-cache")
    assert fat("run", "--", "no-such-program").code == 127


@pytest.mark.parametrize("ending", first_is_quick(["exit 1", "kill -KILL $$", "kill -KILL $PPID"]))
def test_a_job_that_fails_or_is_killed_publishes_nothing(fat, sandbox, ending):
    assert job(fat, f"{compiling('one')}; {ending}").code in (1, 137)
    sandbox.wait_until_empty()
    assert not list(fat.cache.glob("kernels/*/*"))


def test_a_signal_reaches_the_command_once(fat):
    script = "trap 'echo got' USR1; trap 'exit 5' TERM; echo ready; while :; do sleep 0.1; done"
    running = fat.start("run", "--", "sh", "-c", script).wait_for("ready\n")
    running.signal(signal.SIGUSR1)
    running.wait_for("got\n").signal(signal.SIGTERM)
    assert (running.wait().code, running.stdout) == (5, "ready\ngot\n")


def test_sixteen_jobs_that_publish_at_once_lose_nothing(fat, tmp_dir):
    fat.built()
    gate = fat.write("gate/closed", "")
    names = [f"k{number:02}" for number in range(16)]
    wait = "echo ready; while [ -e /gate/closed ]; do sleep 0.3; done"
    jobs = [
        fat.start("run", f"--mount={gate.parent}:/gate", "--", "sh", "-c", script)
        for script in (f"{compiling(name)}; {compiling('same')}; {wait}" for name in names)
    ]
    for one in jobs:
        one.wait_for("ready")
    gate.unlink()
    assert [one.wait().code for one in jobs] == [0] * 16
    assert job(fat, LIST).stdout.split() == [*names, "same"]


def test_damaged_kernels_are_left_out_and_compiled_again(fat):
    job(fat, 'cat /usr/bin/ls >"$TRITON_CACHE_DIR/large"')
    (archive,) = fat.cache.glob("kernels/*/*.zip")
    flip_a_byte(archive)
    second = job(fat, 'ls "$TRITON_CACHE_DIR"')
    assert (second.code, second.stdout) == (0, "")
    assert "leaving out the kernels" in second.stderr


def test_a_store_that_cannot_be_used_fails_no_job(fat):
    fat.built()
    (fat.cache / "kernels").touch()
    done = job(fat, "cat /note")
    assert (done.code, done.stdout) == (0, "one")
    assert "without the kernel cache" in done.stderr


def test_a_fallback_has_a_kernel_cache_too(fat):
    fat.write("cache/locks", "no build can take a lock")
    script = f"{compiling('one')}; {compiling('own', 'VLLM_CACHE_ROOT')}"
    assert "falling back" in job(fat, script).stderr
    # Two fallbacks of one key may install different code.
    assert job(fat, f'{LIST}; ls "$VLLM_CACHE_ROOT"').stdout == "one\n"


def test_a_user_takes_only_their_own_kernels_unless_the_owner_opts_in(fat, users):
    first, second = as_user("first"), as_user("second")
    job(fat, compiling("private"), prefix=first)
    assert job(fat, LIST, prefix=first).stdout == "private\n"
    assert job(fat, LIST, prefix=second).stdout == ""
    # Not even when the first user puts them into the second user's store.
    (archive,) = fat.cache.glob("kernels/*/*.zip")
    (other,) = set(fat.cache.glob("kernels/*")) - {archive.parent}
    archive.chmod(0o444)
    os.link(archive, other / archive.name)
    fat.spawn("touch", fat.cache / "share-kernels", prefix=first).wait()
    assert job(fat, LIST, prefix=second).stdout == ""
    os.chown(fat.cache / "share-kernels", fat.cache.stat().st_uid, -1)
    job(fat, compiling("shared"), prefix=first)
    assert job(fat, LIST, prefix=second).stdout == "shared\n"
