"""How events add up."""

from fatsqsh.cache.events import Event, EventKind
from fatsqsh.ops.statistics import Totals, add_up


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
