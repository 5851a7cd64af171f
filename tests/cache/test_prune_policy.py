"""Prune's policy, on items that exist only in memory."""

import pytest

from fatsqsh.cache.inventory import Item, Lease
from fatsqsh.cache.layout import Kind
from fatsqsh.cache.prune import Reason, decide, lease_holds
from fatsqsh.core.errors import UsageError
from fatsqsh.core.units import DAY, HOUR, parse_disk_share

NOW = 1000 * DAY


def item(name, unused, kind=Kind.IMAGE, **fields):
    return Item(kind, name, size=100, last_use=NOW - unused, **fields)


def lease(job, age=0):
    return Lease("alps", job, NOW - age, path="")


def decisions(*items, older_than=7 * DAY, excess=0, jobs=(), newer=()):
    return decide(
        items, NOW, older_than, excess, lambda cluster: set(jobs), lambda item: item.name in newer
    )


def reasons(*items, **options):
    return [(decision.item.name, decision.reason) for decision in decisions(*items, **options)]


def test_only_what_is_older_than_the_limit_is_due():
    items = [item("at the limit", 7 * DAY), item("past it", 7 * DAY + 1)]
    assert reasons(*items) == [("past it", Reason.TOO_OLD)]


@pytest.mark.parametrize(
    "excess, names", [(0, ""), (1, "a"), (100, "a"), (101, "ab"), (999, "abc")]
)
def test_a_budget_takes_the_least_recently_used_and_no_more(excess, names):
    items = [item("b", 2 * DAY), item("c", DAY), item("a", 3 * DAY)]
    assert reasons(*items, excess=excess) == [(name, Reason.OVER_BUDGET) for name in names]


def test_what_is_too_old_counts_towards_the_budget():
    items = [item("old", 9 * DAY), item("young", DAY)]
    assert reasons(*items, excess=100) == [("old", Reason.TOO_OLD)]


def test_what_is_spared_does_not_count_towards_the_budget():
    items = [item("pinned", 2 * DAY, pinned=True), item("next", DAY)]
    assert reasons(*items, excess=1) == [("pinned", Reason.PINNED), ("next", Reason.OVER_BUDGET)]


@pytest.mark.parametrize(
    "spared, reason",
    [
        (item("a", DAY, pinned=True), Reason.PINNED),
        (item("a", DAY, busy=True), Reason.BEING_BUILT),
        (item("a", DAY, Kind.LEFTOVER, busy=True), Reason.BEING_BUILT),
        (item("a", DAY, leases=[lease("6"), lease("7")]), Reason.LEASED),
        (item("a", HOUR - 1), Reason.RECENTLY_USED),
        (item("newer", DAY), Reason.NEWER_FORMAT),
    ],
)
def test_each_reason_to_spare_beats_age_and_budget(spared, reason):
    (decision,) = decisions(spared, older_than=0, excess=999, jobs=["7"], newer=["newer"])
    assert decision.reason == reason
    assert not decision.remove


def test_a_lease_names_its_job():
    (decision,) = decisions(item("a", 9 * DAY, leases=[lease("7")]), jobs=["7"])
    assert decision.wording == "leased to job 7 on alps"


def test_the_lease_of_a_job_that_has_ended_spares_nothing():
    (decision,) = decisions(item("a", 9 * DAY, leases=[lease("7")]), jobs=["8"])
    assert decision.remove


def test_a_lease_that_cannot_be_checked_holds_for_thirty_days():
    assert lease_holds(lease("7", age=29 * DAY), NOW, lambda cluster: None)
    assert not lease_holds(lease("7", age=31 * DAY), NOW, lambda cluster: None)


def test_a_leftover_goes_first_however_young():
    items = [item("image", DAY), item("unfinished", 1, Kind.LEFTOVER)]
    assert reasons(*items, excess=1) == [("unfinished", Reason.LEFT_OVER)]


def test_the_files_of_an_image_that_is_gone_go_at_once():
    assert reasons(Item(Kind.IMAGE, "a"), older_than=2 * NOW) == [("a", Reason.LEFT_OVER)]


@pytest.mark.parametrize("text, size", [("10%", 100), ("2.5 %", 25), ("100%", 1000), ("2K", 2048)])
def test_free_space_is_a_size_or_a_share(text, size):
    assert parse_disk_share(text).of(total=1000) == size


def test_a_share_above_the_whole_is_refused():
    with pytest.raises(UsageError):
        parse_disk_share("101%")
