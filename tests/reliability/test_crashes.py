"""A kill or an error at each call that changes the cache, in turn."""

import random
import re
import shutil
import signal
import sys
from collections import Counter
from pathlib import Path

import pytest

from fatsqsh.cache.layout import Cache
from fatsqsh.cache.verify import verify
from tests.support.artifacts import project, read
from tests.support.driver import QUICK, wait_until

FAULTS = ["kill", "ENOSPC", "EDQUOT", "EIO", "ESTALE"]
WRITES = r"\)(p?write|copy|f\w*sync|link|rename)|^\^write"
SAMPLES = [2, pytest.param(None, marks=pytest.mark.stress, id="all")]


@pytest.fixture(autouse=True)
def with_a_layer(fat):
    fat.recipe(QUICK + 'setup = ["echo 1 > /layer"]')
    fat.env["FATSQSH_TAKEOVER_AFTER"] = (
        "2s"  # for a claim whose holder died before it could sign it
    )


def calls_of(fat, command, *words):
    """A plan for each call that the command makes. Calls are counted by kind, which threads reorder less."""
    trace = fat.write("trace", "")
    assert fat(command, *words, faults={"trace": str(trace)}).code == 0
    kinds = Counter(
        line.split()[0]
        for line in trace.read_text().splitlines()
        if not line.startswith("write logs")
    )
    plans = [
        {"at": f"^(?!write logs){kind} ", "nth": nth}
        for kind in sorted(kinds)
        for nth in range(kinds[kind])
    ]
    return [*plans, {"at": "^write logs", "always": True}] if command == "build" else plans


def some(plans, count, seed):
    print(len(plans), "calls")
    return random.Random(seed).sample(plans, count) if count else plans


def assert_whole(fat, answer):
    cache = Cache(fat.cache)
    assert verify(cache, cache.image(answer.key), deep=True, repair=False) == ("ok", "checksum")
    assert (read(answer.image, "note"), read(answer.image, "layer")) == ("one", "1\n")


def assert_recovers(fat, sandbox, mounts):
    sandbox.wait_until_empty()
    if (found := fat("lookup")).skip_install:
        assert_whole(fat, found)
    assert_whole(fat, fat("build", "--strict"))
    fat.age(8)
    assert fat("prune").code == 0 and fat.files() == [] and not list(fat.cache.glob("*/*/"))
    assert not list(fat.work.iterdir()) and sandbox.mounts() == mounts


@pytest.mark.parametrize("count", SAMPLES)
@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize("refresh", [[], ["--refresh"]], ids=["first", "replacing"])
def test_a_build(fat, sandbox, refresh, fault, count):
    def prepare():
        shutil.rmtree(fat.cache, ignore_errors=True)
        return refresh and fat.built()

    prepare()
    mounts = sandbox.mounts()
    plans = [
        plan
        for plan in calls_of(fat, "build", *refresh)
        if fault in ("kill", "EIO") or re.search(WRITES, plan["at"])
    ]
    for plan in some(plans, count, f"{fault}{refresh}"):
        print(plan)
        old = prepare()
        call = fat("build", *refresh, faults=plan | {"do": fault})
        if fault != "kill":
            assert call.code == 0, call
            assert call.status in ("built", "hit") or call.cause in ("space", "filesystem"), call
        assert not old or Path(old.image).exists()
        assert_recovers(fat, sandbox, mounts)


@pytest.mark.parametrize("count", SAMPLES)
@pytest.mark.parametrize("fault", ["kill", "EIO"])
def test_a_prune(fat, sandbox, fault, count):
    def prepare():
        fat("build", "--strict")
        fat.age(8)

    prepare()
    mounts = sandbox.mounts()
    for plan in some(calls_of(fat, "prune"), count, fault):
        print(plan)
        prepare()
        fat("prune", faults=plan | {"do": fault})
        assert_recovers(fat, sandbox, mounts)


STEPS = [
    "download",
    "copy base",
    "setup",
    "requirements",
    "pack dependencies",
    "source",
    "wheels",
    "finish",
    "pack",
]
STEPS += ["check", "graft", "publish"]


@pytest.mark.parametrize(
    "step",
    [pytest.param(step, marks=[] if step == "wheels" else pytest.mark.stress) for step in STEPS],
)
def test_sigkill_during_each_step(fat, sandbox, web, step):
    fat.recipe(QUICK + 'setup = ["echo 1 > /layer"]\ncheck = ["true"]')
    fat.env["FATSQSH_TARBALL"] = web.put("app.tar.gz", project() | {"App/note": "one"})
    mounts = sandbox.mounts()
    call = fat.start(
        "build", faults={"at": "^link .* fat-", "do": "pause", "gate": f"{fat.tmp_dir}/never"}
    )
    call.wait_for(f"{step}: started").signal(signal.SIGKILL)
    call.wait()
    assert_recovers(fat, sandbox, mounts)


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_a_signal_ends_the_children_and_the_daemons(fat, sandbox, runtime, number):
    daemon = "import os; os.fork() or os.setsid() or os.system('sleep 999')"
    fat.recipe(f'[install]\nfinish = ["""python3 -c "{daemon}"; echo begun; sleep 999"""]')
    call = fat.start("build")
    wait_until(lambda: any(" begun" in log.read_text() for log in fat.cache.glob("logs/*")))
    call.signal(number)
    call.wait()
    sandbox.wait_until_empty()
    if number == signal.SIGKILL:
        assert list(fat.work.iterdir())
        fat("prune")
    assert not list(fat.work.iterdir()) and not [
        name for name in fat.files() if "tmp/" in name or "claim" in name
    ]


def test_what_a_finished_program_left_running_ends_with_a_killed_caller(fat, sandbox):
    caller = """from fatsqsh.support.process import *
with spawn(["sh", "-c", "sleep 999 &"]) as child:
    child.process.wait()
    os.kill(os.getpid(), signal.SIGKILL)"""
    assert fat.spawn(sys.executable, "-c", caller).wait().code == -signal.SIGKILL
    sandbox.wait_until_empty()


def test_the_purge_of_any_one_file_or_empty_directory(fat, tmp_dir):
    answer = fat.built()
    fat("pin", answer.key)
    whole = shutil.copytree(fat.cache, tmp_dir / "whole")
    for path in sorted(
        path.relative_to(whole)
        for path in whole.rglob("*")
        if path.is_file() or not any(path.iterdir())
    ):
        shutil.rmtree(fat.cache)
        victim = shutil.copytree(whole, fat.cache) / path
        victim.unlink() if victim.is_file() else victim.rmdir()
        assert fat("lookup").status == ("miss" if str(victim) == answer.image else "hit")
        assert fat("build", "--strict").code == fat("list").code == fat("prune").code == 0
