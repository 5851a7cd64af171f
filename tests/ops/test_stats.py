"""`stats`: how events are recorded, and how they add up."""

import shutil
import subprocess
from pathlib import Path

import pytest

from fatsqsh.cache import events
from fatsqsh.cache.directory import Cache
from fatsqsh.cache.events import Event, EventKind
from fatsqsh.ops.statistics import Totals, add_up
from tests.support.accounts import as_user
from tests.support.driver import QUICK


def event(kind, key="a", **details):
    return Event(0, EventKind(kind), key, **details)


def test_no_events():
    assert add_up([]) == Totals(0, 0, 0, {}, 0, 0, 0)


def test_each_kind_is_counted():
    totals = add_up([event("hit")] * 3 + [event("miss")] * 2 + [event("pruned")])
    assert totals.hits == 3
    assert totals.misses == 2
    assert totals.pruned == 1


def test_the_most_frequent_cause_comes_first():
    totals = add_up(event("fallback", cause=cause) for cause in ("base", "space", "space"))
    assert list(totals.fallbacks.items()) == [("space", 2), ("base", 1)]


def test_a_build_that_two_callers_record_is_one_build():
    assert add_up(event("built", image=image) for image in ("x", "x", "y")).builds == 2


def test_a_job_saves_once_for_each_key():
    hits = [event("hit", key, job="7", saved=1800, gpus=4) for key in ("a", "a", "b")]
    totals = add_up(hits)
    assert totals.seconds_saved == 3600
    assert totals.gpu_hours_saved == 4


def test_the_job_that_built_an_image_saves_nothing_by_it():
    history = [event("built", job="7", saved=0), event("hit", job="7", saved=60)]
    assert add_up(history).seconds_saved == 0


def test_a_job_that_first_missed_still_saves():
    history = [event("miss", job="7"), event("hit", job="7", saved=60)]
    assert add_up(history).seconds_saved == 60


def test_hits_outside_a_job_each_save_time_but_no_gpus():
    totals = add_up([event("hit", saved=60)] * 2)
    assert totals.seconds_saved == 120
    assert totals.gpu_hours_saved == 0


def test_stats_count_each_job_once(fat):
    fat("lookup")
    answer = fat.built()
    fat("lookup", "--tarball-id", "other")
    fat.fallback("base", "--base", "/none.sqsh")
    for job in (1, 1, 2):
        fat("lookup", SLURM_JOB_ID=job, SLURM_GPUS_ON_NODE=8, SLURM_NNODES=900)
    stats = fat("stats")
    seconds = fat.manifest(answer)["install-seconds"]
    assert stats.hits == 3
    assert stats.misses == 1
    assert stats.builds == 1
    assert stats.fallbacks == {"base": 1}
    assert stats.seconds_saved == pytest.approx(2 * seconds)
    assert stats.gpu_hours_saved == pytest.approx(4 * seconds)  # each job has 7,200 GPUs
    assert stats.disk["image"] > Path(answer.image).stat().st_size
    assert "GPU-hours" in fat.text("stats").stdout


@pytest.mark.skipif(not shutil.which("promtool"), reason="promtool is not installed")
def test_promtool_accepts_the_metrics(fat, copy_of_built):
    copy_of_built()
    fat.fallback("base", "--base", "/none.sqsh")
    text = fat("stats", "--format", "prometheus").stdout
    assert 'fatsqsh_fallbacks{cause="base"} 1' in text
    subprocess.run(["promtool", "check", "metrics"], input=text, text=True, check=True)


def test_counting_is_bounded_and_passes_over_damage(fat, monkeypatch):
    fat.write(
        "cache/stats/20000101.node.0.jsonl", 'torn {"ti\n{"time": "x", "event": [], "key": 1}\n'
    )
    monkeypatch.setattr(events, "LARGEST_FILE", 1000)
    for _ in range(100):
        events.record(Cache(fat.cache), Event.now(EventKind.MISS, "k"))
    assert 10 < fat("stats").misses < 30
    fat("prune")
    assert len(list(fat.cache.glob("stats/*"))) == 1


def test_counting_never_fails_a_job(fat, small_base):
    fat.write("cache/stats", "a file in the way")
    fat.built()
    assert fat("lookup").status == "hit"


def test_space_is_counted_once_for_its_user_and_its_project(fat, users):
    fat.recipe(QUICK + 'setup = ["echo shared >/layer"]')
    keys = {}
    for user in ("first", "second"):
        fat.tarball({"App/note": user}, f"{user}s-1.2.tar.gz")
        keys[user] = fat.built("--layered", prefix=as_user(user)).key
    assert {image["owner"]: image["key"] for image in fat("list").images} == keys
    stats = fat("stats")
    assert set(stats.by_user) == {"first", "second"}
    assert set(stats.by_project) == {"firsts", "seconds", "(shared)"}
    assert stats.by_project["(shared)"] == stats.disk["deps"]
    assert sum(stats.by_user.values()) == sum(stats.by_project.values()) == sum(stats.disk.values())
    assert "second " in fat.text("stats", "--by", "user").stdout
    assert 'fatsqsh_user_bytes{user="first"}' in fat("stats", "--format", "prometheus").stdout

    fat("pin", keys["first"], prefix=as_user("first"))
    assert "pinned by first" in fat("unpin", keys["first"], prefix=as_user("second")).stderr
    assert "built by first" in fat("rm", keys["first"], prefix=as_user("second")).stderr
    assert "built by" not in fat("rm", keys["second"], prefix=as_user("second")).stderr
