"""A kill or an error at each call that changes the cache, in turn.

Every call is tried with a builder that starts no container. Each kind of fault is also tried on a
real build, where it finds mounts and processes to leave behind.
"""

import itertools
import os
import re
import signal
from collections import Counter
from pathlib import Path

import pytest

from fatsqsh.cache.directory import Cache
from fatsqsh.cache.inventory import Inventory
from fatsqsh.cache.layout import SQUASHFS_KINDS
from fatsqsh.cache.verify import VerifyState, verify
from tests.support.artifacts import project, read
from tests.support.caches import save_cache
from tests.support.driver import WITH_A_LAYER
from tests.support.marks import first_is_quick

# These tests kill processes.
pytestmark = pytest.mark.usefixtures("sandbox")

WRITES = ("write", "pwrite", "copy_file_range", "fsync", "fdatasync", "link", "rename")
WRITE_ERRORS = ["ENOSPC", "EDQUOT", "EIO", "ESTALE"]
# Two threads may both find a directory missing and try again, so a run may lack a few calls.
MOST_CALLS_THAT_VARY = 2


@pytest.fixture(autouse=True)
def with_a_layer(fat):
    fat.recipe(WITH_A_LAYER)
    # A holder that is killed before it has signed its claim can only be waited out.
    fat.env["FATSQSH_TAKEOVER_AFTER"] = "1s"
    # The runtime makes no call on the cache, and this one starts faster.
    fat.env["FATSQSH_RUNTIME"] = "bwrap"


def points_of(calls):
    """The name of each call, and where a plan for faults.py finds it.

    The calls are counted by name, because threads change the order among names from run to run.
    Writes to a log or a claim are not counted, since their number depends on the time taken.
    """
    uncounted = "write (logs|locks)"
    counts = Counter(line.split()[0] for line in calls if not re.match(uncounted, line))
    for name, count in sorted(counts.items()):
        for nth in range(count):
            yield name, {"at": f"^(?!{uncounted}){name} ", "nth": nth}
    for signing in sorted({line for line in calls if line.startswith("write locks")}):
        yield "write", {"at": f"^{signing}"}
    if any(line.startswith("write logs") for line in calls):
        yield "write", {"at": "^write logs", "always": True}


def plans_for(calls, fault):
    """As an "error", the calls that write take their errors in turn, and all others get EIO."""
    errors = itertools.cycle(WRITE_ERRORS)
    for name, point in points_of(calls):
        if fault != "error":
            yield point | {"do": fault}
        elif name in WRITES:
            yield point | {"do": next(errors)}
        else:
            yield point | {"do": "EIO"}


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


def assert_recovers(fat, mounts):
    fat.sandbox.wait_until_empty()
    found = fat("lookup")
    if found.status == "hit":
        assert_whole(fat, found)
    assert_whole(fat, fat("build", "--strict"))
    fat.age(8)
    assert fat("prune").code == 0
    assert fat.files() == []
    assert not list(fat.cache.glob("*/*/"))
    assert not list(fat.work.iterdir())
    assert fat.sandbox.mounts() == mounts


class Trial:
    """Runs a command with one fault after another, each time on the cache as it is now."""

    def __init__(self, fat, *words, kept=()):
        self.fat = fat
        self.words = words
        self.kept = kept  # the files that no fault may take away
        self.restore = save_cache(fat)
        self.mounts = fat.sandbox.mounts()
        self.recovered = set()

    def try_every_call(self, fault):
        plans = list(plans_for(self.fat.calls_on_cache(*self.words), fault))
        print(len(plans), "calls")
        missed = [plan for plan in plans if not self.strikes(plan)]
        assert len(missed) <= MOST_CALLS_THAT_VARY < len(plans), missed

    def strikes(self, plan):
        """Check all that the fault leaves. False if the command never made the planned call."""
        print(plan)
        self.restore()
        gate = self.fat.tmp_dir / "struck"
        gate.unlink(missing_ok=True)
        call = self.fat(*self.words, faults=plan | {"gate": str(gate)})
        if self.words[0] == "build" and plan["do"] != "kill":
            assert call.code == 0, call
            if call.status not in ("built", "hit"):
                assert call.cause in ("space", "filesystem"), call
        assert all(map(os.path.exists, self.kept))
        self.assert_left_whole()
        return gate.exists()

    def assert_left_whole(self):
        """Many faults leave the same files. The build that recovers from those is run once."""
        self.fat.sandbox.wait_until_empty()
        state = left_behind(self.fat)
        if state not in self.recovered:
            self.recovered.add(state)
            assert_recovers(self.fat, self.mounts)
            return
        assert self.fat.sandbox.mounts() == self.mounts
        cache = Cache(self.fat.cache)
        for item in Inventory(cache).images(*SQUASHFS_KINDS):
            verdict = verify(cache, cache.slot(item.name), deep=True, repair=False)
            assert verdict.state == VerifyState.OK or "lies on" in verdict.detail


def a_first_image(fat):
    return Trial(fat, "build")


def a_replaced_image(fat):
    old = fat.built()
    fat.age(1 / 24, "used/*")  # a fresh mark would not be written again
    return Trial(fat, "build", "--refresh", kept=old.json.get("layers", [old.image]))


def first_layers(fat):
    fat.env["FATSQSH_LAYERED"] = "1"
    return a_first_image(fat)


def replaced_layers(fat):
    fat.env["FATSQSH_LAYERED"] = "1"
    return a_replaced_image(fat)


def a_large_commit(fat):
    fat.tarball({"App/note": "one", "data": bytes(300_000)})
    return first_layers(fat)


def a_large_commits_difference(fat):
    fat.tarball({"App/note": "earlier", "data": bytes(300_000)})
    fat.built("--layered")
    return a_large_commit(fat)


# Each prepares the cache and the request for one kind of build, and gives its trial.
BUILDS = [
    a_first_image,
    a_replaced_image,
    first_layers,
    replaced_layers,
    a_large_commit,
    a_large_commits_difference,
]


@pytest.mark.parametrize("fault", first_is_quick(["kill", "error"]))
@pytest.mark.parametrize("prepare", first_is_quick(BUILDS))
def test_a_fault_at_each_call_of_a_build(fat, small_base, prepare, fault):
    prepare(fat).try_every_call(fault)


@pytest.mark.parametrize("fault", first_is_quick(["kill", "EIO"]))
@pytest.mark.parametrize("layered", first_is_quick(["0", "1"]), ids=["fat", "layered"])
def test_a_fault_at_each_call_of_a_prune(fat, small_base, layered, fault):
    fat.env["FATSQSH_LAYERED"] = layered
    fat.built()
    fat.age(8)
    Trial(fat, "prune").try_every_call(fault)


@pytest.mark.parametrize("prepare", BUILDS)
def test_the_stand_in_makes_the_calls_of_a_real_build(fat, no_container, prepare):
    trial = prepare(fat)

    def calls():
        """Without the parts of their paths that differ between any two builds."""
        trial.restore()
        lines = fat.calls_on_cache(*trial.words)
        return {re.sub(r"\.\S*|[0-9a-f]{12,}", "", line) for line in lines}

    without_container = calls()
    fat.builder = None
    assert calls() == without_container
    assert any(call.startswith("link tmp/") for call in without_container)


# In a real build, all but the first of these calls come while a root is mounted.
REAL_POINTS = {
    "copying the base": {"at": "^(pwrite|copy_file_range) tmp/[0-9a-f]{16}", "nth": 1},
    "a heartbeat": {"at": "^write locks/[0-9a-f]{16}", "nth": 1},
    "the log": {"at": "^write logs", "nth": 10, "always": True},
    "publishing a layer": {"at": "^link tmp/deps"},
    "publishing the image": {"at": "^link tmp/[0-9a-f]{16}"},
}


@pytest.mark.parametrize(
    "prepare, point, fault",
    [
        (a_first_image, "copying the base", "kill"),
        (a_first_image, "copying the base", "ENOSPC"),
        (a_first_image, "a heartbeat", "kill"),
        (a_first_image, "a heartbeat", "ESTALE"),
        (a_replaced_image, "the log", "EDQUOT"),
        (a_replaced_image, "publishing a layer", "EIO"),
        (first_layers, "publishing a layer", "ENOSPC"),
        (replaced_layers, "publishing a layer", "kill"),
        (a_large_commit, "publishing the image", "ESTALE"),
    ],
)
def test_each_kind_of_fault_in_a_real_build(fat, prepare, point, fault):
    assert prepare(fat).strikes(REAL_POINTS[point] | {"do": fault})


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
    "check",
    "graft",
    "publish",
]


@pytest.mark.parametrize("step", STEPS)
@pytest.mark.stress
def test_sigkill_during_each_step(fat, sandbox, web, step):
    fat.recipe(WITH_A_LAYER + 'check = ["true"]')
    fat.env["FATSQSH_TARBALL"] = web.put("app.tar.gz", project() | {"App/note": "one"})
    mounts = sandbox.mounts()
    call = fat.start(
        "build",
        "--verbose",
        faults={"at": "^link .* fat-", "do": "pause", "gate": f"{fat.tmp_dir}/never"},
    )
    call.wait_for(f"{step}: started").signal(signal.SIGKILL)
    call.wait()
    assert_recovers(fat, mounts)


@pytest.mark.parametrize("layered", first_is_quick(["0", "1"]), ids=["fat", "layered"])
def test_the_purge_of_any_one_file_or_empty_directory(fat, small_base, layered):
    fat.env["FATSQSH_LAYERED"] = layered
    answer = fat.built()
    fat("pin", answer.key)
    restore = save_cache(fat)
    purgeable = [path for path in fat.cache.rglob("*") if path.is_file() or not any(path.iterdir())]
    for victim in sorted(purgeable):
        restore()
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
