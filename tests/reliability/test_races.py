"""Each order of two processes, forced by pausing them before their calls on the cache."""

import itertools
import os
import random
import shutil
import signal
from pathlib import Path

import pytest

from tests.support.artifacts import read

READS = {"reads": True}
SAMPLES = [14, pytest.param(None, marks=pytest.mark.stress, id="all")]


def number_of_calls(fat, about, *words, until=None):
    trace = fat.write("trace", "")
    fat(*words, faults={"trace": str(trace), **READS})
    lines = [
        line
        for line in trace.read_text().splitlines()
        if about in line and not line.startswith("write logs")
    ]
    return next(
        (index + 1 for index, line in enumerate(lines) if until and line.startswith(until)),
        len(lines),
    )


def orders(first, second, count):
    """Where each of two processes pauses, which of them starts, and which goes on first."""
    every = list(itertools.product(range(first + 1), range(second + 1), (0, 1), (0, 1)))
    print(len(every), "orders")
    return random.Random(1).sample(every, count) if count else every


@pytest.mark.parametrize("count", SAMPLES)
def test_a_lookup_that_races_a_prune_misses_or_keeps_its_image(fat, tmp_dir, count):
    built = fat.built()
    key, image = built.key, Path(built.image)
    os.link(image, tmp_dir / "image")

    def restore():
        shutil.rmtree(fat.cache)
        fat.write(f"cache/used/{key}", "")
        os.link(tmp_dir / "image", image)
        fat.age(8)

    counts = [
        restore() or number_of_calls(fat, key, command, until="rename fat-")
        for command in ("lookup", "prune")
    ]
    outcomes = set()
    for *places, starts, goes_on in orders(*counts, count):
        restore()
        calls = {}
        for index in (starts, 1 - starts):
            calls[index] = fat.paused(
                key, ("lookup", "prune")[index], faults={"nth": places[index], **READS}
            )
        for index in (goes_on, 1 - goes_on):
            calls[index].resume()
            assert calls[0].code is None or calls[0].status == "miss" or image.exists(), (
                places,
                starts,
                goes_on,
            )
        assert calls[1].code == 0
        outcomes.add(calls[0].status)
    assert outcomes == {"hit", "miss"}


def test_two_prunes_cannot_use_each_others_trap(fat):
    image = Path(fat.built().image)
    fat.age(8)
    late = fat.paused("^rename fat-", "prune")
    second = fat.paused("^mkdir used/.*prune/", "prune")
    assert fat("lookup").status == "hit"
    assert not second.resume().errors and not late.resume().errors and image.exists()


@pytest.mark.parametrize("count", [4, SAMPLES[1]])
def test_a_refresh_never_hides_the_image(fat, count):
    built = fat.built()
    places = range(number_of_calls(fat, built.key, "build", "--refresh"))
    print(len(places), "places")
    for place in random.Random(1).sample(places, count) if count else places:
        refresh = fat.paused(
            f"^(?!write logs).*{built.key}",
            "build",
            "--refresh",
            "--cache-timeout=1m",
            faults={"nth": place, **READS},
        )
        assert fat("lookup").status == "hit" and fat("prune", "--max-size", "0").code == 0
        assert read(built.image, "note") == "one" and refresh.resume().status == "built", place


@pytest.mark.parametrize("count", [4, SAMPLES[1]])
@pytest.mark.parametrize("command", ["lookup", "prune"])
def test_a_first_build_while_another_command_stands_anywhere(fat, count, command):
    """A purge has taken the image, and left its old mark and its second link."""

    def restore():
        Path(fat("build").image).unlink()
        fat.age(8)

    key = fat("key").stdout.strip()
    places = range(restore() or number_of_calls(fat, key, command))
    for place in random.Random(1).sample(places, min(count, len(places))) if count else places:
        restore()
        other = fat.paused(key, command, "--cache-timeout=1m", faults={"nth": place, **READS})
        built = fat.built()
        assert other.resume().code == 0 and read(built.image, "note") == "one", place
        assert fat.manifest(built)["key"] == key, place


@pytest.mark.parametrize(
    "at", ["^fchmod", "^link ", r"^rename tmp/\S+ fat-\w+.sqsh", r"^rename tmp/\S+ fat-\w+.json"]
)
def test_a_builder_that_wakes_never_replaces_newer_content(fat, web, at):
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
    assert (
        sleeper.resume().skip_install
        and read(newer.image, "note") == "3"
        and fat.manifest(newer) == manifest
    )


@pytest.mark.parametrize("seconds", [-600, 600])
def test_clocks_that_are_ten_minutes_apart(fat, seconds):
    wrong = {"clock": seconds, "flock": "nothing"}
    builder = fat.paused("^fchmod", "build")
    fat.fallback("lock-timeout", "--lock-timeout", "1s", faults=wrong)
    assert not fat("prune", "--older-than", "0", faults=wrong).removed
    assert builder.resume().status == "built"
    fat.age(55 / 1440)
    assert not fat("prune", "--older-than", "0", faults=wrong).removed
    fat.recipe('[install]\nfinish = ["false"]')
    fat.fallback("recipe")
    fat.fallback("remembered", faults=wrong)
    fat.age(11 / 1440)
    fat.fallback("recipe", faults=wrong)
