"""A kill or an error at each call that changes the cache, in turn."""

import itertools
import os
import random
import re
import shutil
import signal
import subprocess
from collections import Counter
from pathlib import Path

import pytest

from fatsqsh.cache.directory import Cache
from fatsqsh.cache.inventory import Inventory
from fatsqsh.cache.layout import SQUASHFS_KINDS
from fatsqsh.cache.verify import VerifyState, verify
from fatsqsh.core.files import remove_tree
from tests.support.artifacts import project, read
from tests.support.driver import QUICK

# These tests kill and suspend processes.
pytestmark = pytest.mark.usefixtures("sandbox")


FAULTS = ["kill", "error"]
WRITE_ERRORS = ["ENOSPC", "EDQUOT", "EIO", "ESTALE"]
WRITES = r"\)(p?write|copy|f\w*sync|link|rename)|^\^write"
SAMPLES = [2, pytest.param(None, marks=pytest.mark.stress, id="all")]


@pytest.fixture(autouse=True)
def with_a_layer(fat):
    fat.recipe(QUICK + 'setup = ["echo 1 > /layer"]')
    # A holder that is killed before it has signed its claim can only be waited out.
    fat.env["FATSQSH_TAKEOVER_AFTER"] = "2s"
    # The runtime makes no call on the cache, and this one starts faster.
    fat.env["FATSQSH_RUNTIME"] = "bwrap"


def stress(case):
    return pytest.param(case, marks=pytest.mark.stress)


def calls_of(fat, command, *words):
    """A plan for faulty.py for each call that the command makes.

    The calls are counted by kind, because threads change the order among kinds from run to run.
    """
    trace = fat.write("trace", "")
    assert fat(command, *words, faults={"trace": str(trace)}).code == 0
    lines = trace.read_text().splitlines()
    counts = Counter(line.split()[0] for line in lines if not line.startswith("write logs"))
    plans = []
    for kind, count in sorted(counts.items()):
        plans += [{"at": f"^(?!write logs){kind} ", "nth": nth} for nth in range(count)]
    if command == "build":
        plans.append({"at": "^write logs", "always": True})
    return plans


def with_faults(plans, fault):
    """The calls that write take their errors in turn, and every other call gets EIO."""
    if fault == "kill":
        return [plan | {"do": "kill"} for plan in plans]
    errors = itertools.cycle(WRITE_ERRORS)
    return [
        plan | {"do": next(errors) if re.search(WRITES, plan["at"]) else "EIO"} for plan in plans
    ]


def sample(plans, count, seed):
    """`count` of the plans, or with None all of them."""
    print(len(plans), "calls")
    if count is None:
        return plans
    return random.Random(seed).sample(plans, count)


def assert_whole(fat, answer):
    cache = Cache(fat.cache)
    slots = [cache.image(answer.key)]
    if "layers" in answer.json:
        slots = [cache.layer(Path(layer).stem) for layer in answer.layers[1:-1]]
        slots.append(cache.stack(answer.key))
    for slot in slots:
        verdict = verify(cache, slot, deep=True, repair=False)
        assert verdict.state == VerifyState.OK
        assert verdict.detail == "checksum"
    # A commit that is stored whole has its files in the layer below its own.
    assert "one" in (read(slot.path, "note") for slot in slots[-2:])
    assert read(slots[0].path, "layer") == "1\n"


def left_behind(fat):
    """All that the next call can find, apart from the random parts of names and the logs' text."""
    found = []
    for path in [*fat.cache.rglob("*"), *fat.work.glob("*")]:
        name = re.sub(r"[0-9a-f]{16}-\d+\.\w+|[0-9a-f]{12}\b", "", str(path))
        size = path.stat().st_size
        if path.is_dir() or path.suffix in (".log", ".json", ".jsonl") or "claim" in name:
            size = bool(size)
        found.append((name, path.stat().st_mode, path.stat().st_nlink, size))
    return tuple(sorted(found))


def assert_left_whole(fat, sandbox, mounts, recovered):
    """Many faults leave the same files. The build that recovers from those is run once."""
    sandbox.wait_until_empty()
    state = left_behind(fat)
    if state not in recovered:
        recovered.add(state)
        assert_recovers(fat, sandbox, mounts)
        return
    assert sandbox.mounts() == mounts
    cache = Cache(fat.cache)
    for item in Inventory(cache).images(*SQUASHFS_KINDS):
        verdict = verify(cache, cache.slot(item.name), deep=True, repair=False)
        assert verdict.state == VerifyState.OK or "lies on" in verdict.detail


class Start:
    """A cache as it is now, to which the test can go back without building it again."""

    def __init__(self, fat):
        self.fat = fat
        self.saved = fat.tmp_dir / "start"
        if fat.cache.exists():
            subprocess.run(["cp", "-a", fat.cache, self.saved], check=True)

    def restore(self):
        for directory in (self.fat.cache, self.fat.work):
            remove_tree(directory)
        self.fat.work.mkdir()
        if self.saved.exists():
            subprocess.run(["cp", "-a", self.saved, self.fat.cache], check=True)


def assert_recovers(fat, sandbox, mounts):
    sandbox.wait_until_empty()
    found = fat("lookup")
    if found.status == "hit":
        assert_whole(fat, found)
    assert_whole(fat, fat("build", "--strict"))
    fat.age(8)
    assert fat("prune").code == 0
    assert fat.files() == []
    assert not list(fat.cache.glob("*/*/"))
    assert not list(fat.work.iterdir())
    assert sandbox.mounts() == mounts


@pytest.mark.parametrize("count", SAMPLES)
@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize("refresh", [[], ["--refresh"]], ids=["first", "replacing"])
@pytest.mark.sampled
def test_a_build(fat, sandbox, refresh, fault, count):
    try_builds(fat, sandbox, refresh, fault, count)


@pytest.mark.parametrize("count", [1, stress(None)])
@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize("refresh", [[], ["--refresh"]], ids=["first", "replacing"])
@pytest.mark.stress
def test_a_layered_build(fat, sandbox, refresh, fault, count):
    fat.env["FATSQSH_LAYERED"] = "1"
    try_builds(fat, sandbox, refresh, fault, count)


@pytest.mark.parametrize("count", [1, stress(12)])
@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize("stored", ["whole", "as a difference"])
@pytest.mark.sampled
def test_a_large_commit(fat, sandbox, stored, fault, count):
    fat.env["FATSQSH_LAYERED"] = "1"
    if stored != "whole":
        fat.tarball({"App/note": "earlier", "data": bytes(300_000)})
        fat.built()
    fat.tarball({"App/note": "one", "data": bytes(300_000)})
    try_builds(fat, sandbox, [], fault, count)


def try_builds(fat, sandbox, refresh, fault, count):
    old = None  # the image that the build is to replace
    if refresh:
        old = fat.built()
        fat.age(1 / 24, "used/*")  # a fresh mark would not be written again
    start = Start(fat)
    recovered = set()
    mounts = sandbox.mounts()
    plans = with_faults(calls_of(fat, "build", *refresh), fault)
    for plan in sample(plans, count, f"{fault}{refresh}"):
        print(plan)
        start.restore()
        call = fat("build", *refresh, faults=plan)
        if fault != "kill":
            assert call.code == 0, call
            if call.status not in ("built", "hit"):
                assert call.cause in ("space", "filesystem"), call
        if old:
            assert all(map(os.path.exists, old.json.get("layers", [old.image])))
        assert_left_whole(fat, sandbox, mounts, recovered)


@pytest.mark.parametrize("count", SAMPLES)
@pytest.mark.parametrize("fault", ["kill", "EIO"])
@pytest.mark.parametrize("layered", ["0", "1"], ids=["fat", "layered"])
@pytest.mark.stress
def test_a_prune(fat, sandbox, layered, fault, count):
    fat.env["FATSQSH_LAYERED"] = layered
    fat.built()
    fat.age(8)
    start = Start(fat)
    recovered = set()
    mounts = sandbox.mounts()
    for plan in sample(calls_of(fat, "prune"), count, fault):
        print(plan)
        start.restore()
        fat("prune", faults=plan | {"do": fault})
        assert_left_whole(fat, sandbox, mounts, recovered)


STEPS = [
    stress("download"),
    stress("copy base"),
    stress("setup"),
    stress("requirements"),
    stress("pack dependencies"),
    stress("source"),
    "wheels",
    stress("finish"),
    stress("pack"),
    stress("check"),
    stress("graft"),
    stress("publish"),
]


@pytest.mark.parametrize("step", STEPS)
@pytest.mark.stress
def test_sigkill_during_each_step(fat, sandbox, web, step):
    fat.recipe(QUICK + 'setup = ["echo 1 > /layer"]\ncheck = ["true"]')
    fat.env["FATSQSH_TARBALL"] = web.put("app.tar.gz", project() | {"App/note": "one"})
    mounts = sandbox.mounts()
    call = fat.start(
        "build",
        "--verbose",
        faults={"at": "^link .* fat-", "do": "pause", "gate": f"{fat.tmp_dir}/never"},
    )
    call.wait_for(f"{step}: started").signal(signal.SIGKILL)
    call.wait()
    assert_recovers(fat, sandbox, mounts)


@pytest.mark.parametrize("layered", ["0", stress("1")], ids=["fat", "layered"])
@pytest.mark.stress
def test_the_purge_of_any_one_file_or_empty_directory(fat, tmp_dir, layered):
    fat.env["FATSQSH_LAYERED"] = layered
    answer = fat.built()
    fat("pin", answer.key)
    whole = shutil.copytree(fat.cache, tmp_dir / "whole")
    purgeable = [path for path in whole.rglob("*") if path.is_file() or not any(path.iterdir())]
    for path in sorted(purgeable):
        shutil.rmtree(fat.cache)
        shutil.copytree(whole, fat.cache)
        victim = fat.cache / path.relative_to(whole)
        if victim.is_file():
            victim.unlink()
        else:
            victim.rmdir()
        if str(victim) in answer.json.get("layers", [answer.image]):
            assert fat("lookup").status == "miss"
        else:
            assert fat("lookup").status == "hit", victim
        assert fat("build", "--strict").code == 0, victim
        assert fat("list").code == 0, victim
        assert fat("prune").code == 0, victim
