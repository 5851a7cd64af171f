"""Orders of two processes, forced by pausing them before their calls on the cache."""

import itertools
import os
import re
import shutil
import signal
from pathlib import Path

import pytest

from tests.support.artifacts import read
from tests.support.caches import save_cache
from tests.support.driver import WITH_A_LAYER
from tests.support.marks import first_is_quick

# These tests kill and suspend processes.
pytestmark = pytest.mark.usefixtures("sandbox")


MINUTE = 1 / 1440  # in days, which `fat.age` takes
READS = {"reads": True}


def number_of_calls(fat, about, *words, until=None):
    """How many calls of the command match `about`, up to the first that begins with `until`."""
    count = 0
    for line in fat.calls_on_cache(*words, reads=True):
        if not re.search(about, line) or line.startswith("write logs"):
            continue
        count += 1
        if until and line.startswith(until):
            break
    print(count, "calls of", *words)
    return count


def save_old_cache(fat):
    """Returns a function that puts the cache back as it is now, but old enough to be pruned."""
    fat.age(8)
    return save_cache(fat)


@pytest.mark.stress
def test_a_lookup_that_races_a_prune_misses_or_keeps_its_image(fat, small_base, tmp_dir):
    built = fat.built()
    image = Path(built.image)
    os.link(image, tmp_dir / "image")

    def restore():
        shutil.rmtree(fat.cache)
        fat.write(f"cache/used/{built.key}", "")
        os.link(tmp_dir / "image", image)
        fat.age(8)

    def places_to_pause(command):
        restore()
        return range(number_of_calls(fat, built.key, command, until="rename fat-") + 1)

    orders = [("lookup", "prune"), ("prune", "lookup")]
    cases = itertools.product(places_to_pause("lookup"), places_to_pause("prune"), orders, orders)
    outcomes = set()
    for case in cases:
        lookup_place, prune_place, order_of_starting, order_of_resuming = case
        places = {"lookup": lookup_place, "prune": prune_place}
        restore()
        calls = {}
        for command in order_of_starting:
            faults = {"nth": places[command], **READS}
            calls[command] = fat.paused(built.key, command, faults=faults)
        lookup = calls["lookup"]
        for command in order_of_resuming:
            calls[command].resume()
            if lookup.code is not None and lookup.status != "miss":
                assert image.exists(), case
        assert calls["prune"].code == 0
        outcomes.add(lookup.status)
    assert outcomes == {"hit", "miss"}


@pytest.mark.parametrize("paused, other", [("lookup", "prune"), ("prune", "lookup")])
def test_a_layered_hit_that_races_a_prune_keeps_every_layer(fat, small_base, paused, other):
    fat.recipe(WITH_A_LAYER)
    fat.env["FATSQSH_LAYERED"] = "1"
    layers = fat.built().layers
    restore = save_old_cache(fat)
    for place in range(number_of_calls(fat, "", paused)):
        restore()
        faults = {"nth": place, **READS}
        calls = {paused: fat.paused(".", paused, "--cache-timeout=1m", faults=faults)}
        calls[other] = fat(other)
        calls[paused].resume()
        assert calls["prune"].code == 0, place
        if calls["lookup"].status == "hit":
            assert all(map(os.path.exists, layers)), place
        else:
            assert calls["lookup"].status == "miss", place


@pytest.mark.stress
def test_a_build_that_races_the_prune_of_its_earlier_commit_is_whole(fat):
    """The build is real, since it mounts the commit that the prune may remove."""
    fat.env |= {"FATSQSH_LAYERED": "1", "FATSQSH_RUNTIME": "bwrap"}
    fat.tarball({"App/note": "earlier", "data": bytes(300_000)})
    fat.built()
    fat.tarball({"App/note": "one", "data": bytes(300_000)})
    restore = save_old_cache(fat)
    on_layers = " (deps|stacks|files|used)"  # between two such calls, a prune finds the same
    for place in range(number_of_calls(fat, on_layers, "build")):
        restore()
        faults = {"nth": place, **READS}
        build = fat.paused(on_layers, "build", "--cache-timeout=1m", faults=faults)
        assert fat("prune").code == 0
        assert build.resume().status == "built", place
        job = fat("run", "--", "sh", "-c", "test -s /opt/src/data && cat /note")
        assert (job.stdout, "building" in job.stderr) == ("one", False), place


def test_a_caller_that_wins_the_claim_after_a_build_looks_again(fat, small_base):
    late = fat.paused(" locks/", "build", faults=READS)
    fat.built()
    assert late.resume().status == "hit"
    assert " building " not in late.stderr


def test_two_prunes_cannot_use_each_others_trap(fat, small_base):
    image = Path(fat.built().image)
    fat.age(8)
    late = fat.paused("^rename fat-", "prune")
    second = fat.paused("^mkdir used/.*prune/", "prune")
    assert fat("lookup").status == "hit"
    assert not second.resume().errors
    assert not late.resume().errors
    assert image.exists()


@pytest.mark.stress
def test_a_refresh_never_hides_the_image(fat, small_base):
    built = fat.built()
    for place in range(number_of_calls(fat, built.key, "build", "--refresh")):
        refresh = fat.paused(
            f"^(?!write logs).*{built.key}",
            "build",
            "--refresh",
            "--cache-timeout=1m",
            faults={"nth": place, **READS},
        )
        assert fat("lookup").status == "hit"
        assert fat("prune", "--max-size", "0").code == 0
        assert read(built.image, "note") == "one", place
        assert refresh.resume().status == "built", place


@pytest.mark.parametrize("command", first_is_quick(["lookup", "prune"]))
def test_a_first_build_while_another_command_stands_anywhere(fat, small_base, command):
    """A purge has taken the image, and left its old mark and its second link."""

    def restore():
        Path(fat("build").image).unlink()
        fat.age(8)

    key = fat("key").stdout.strip()
    restore()
    places = range(number_of_calls(fat, key, command))
    for place in places:
        restore()
        other = fat.paused(key, command, "--cache-timeout=1m", faults={"nth": place, **READS})
        built = fat.built()
        assert other.resume().code == 0, place
        assert read(built.image, "note") == "one", place
        assert fat.manifest(built)["key"] == key, place


@pytest.mark.parametrize(
    "at", ["^fchmod", "^link ", r"^rename tmp/\S+ fat-\w+.sqsh", r"^rename tmp/\S+ fat-\w+.json"]
)
def test_a_builder_that_wakes_never_replaces_newer_content(fat, small_base, web, at):
    fat.env |= {
        "FATSQSH_TARBALL": web.put("app.tar.gz", {"App/note": "1"}),
        "FATSQSH_TAKEOVER_AFTER": "1s",
    }
    fat.built()
    web.put("app.tar.gz", {"App/note": "2"})
    sleeper = fat.paused(at, "build")
    sleeper.signal(signal.SIGSTOP)
    web.put("app.tar.gz", {"App/note": "3"})
    newer = fat.built()
    manifest = fat.manifest(newer)
    sleeper.signal(signal.SIGCONT)
    assert sleeper.resume().skip_install
    assert read(newer.image, "note") == "3"
    assert fat.manifest(newer) == manifest


@pytest.mark.parametrize("seconds", [-600, 600])
def test_clocks_that_are_ten_minutes_apart(fat, small_base, seconds):
    wrong = {"clock": seconds, "flock": "nothing"}
    builder = fat.paused("^fchmod", "build")
    fat.fallback("lock-timeout", "--lock-timeout", "1s", faults=wrong)
    assert not fat("prune", "--older-than", "0", faults=wrong).removed
    assert builder.resume().status == "built"
    fat.age(55 * MINUTE)
    assert not fat("prune", "--older-than", "0", faults=wrong).removed
    fat.recipe('[install]\nfinish = ["false"]')
    fat.fallback("recipe")
    fat.fallback("remembered", faults=wrong)
    fat.age(11 * MINUTE)
    fat.fallback("recipe", faults=wrong)
