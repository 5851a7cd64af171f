"""What people read: a build's lines, and the tables of list, prune and stats."""

import re
import sys
from pathlib import Path

import pytest

from fatsqsh.cli.list_cache import short_addresses
from tests.support.driver import QUICK

COMMIT = "0123456789abcdef0123456789abcdef01234567"


def test_a_build_has_one_line_for_each_step_that_matters(fat):
    fat.recipe('[install]\nfinish = ["echo $((6 * 7)) things"]')
    never_slow = "from fatsqsh.cli import console; console.SLOW_SECONDS = 999"
    program = f"{never_slow}; from fatsqsh.cli.main import main; main()"
    log = fat.spawn(sys.executable, "-c", program, "build").wait().stderr
    assert re.findall(r"\d\d (.*): (?:started|done)", log) == ["finish"]
    assert "42 things" not in log


def test_verbose_shows_the_output_as_it_comes_and_masked(fat):
    fat.recipe('[install]\nsecrets = ["WORD"]\nfinish = ["echo it is $WORD; echo end; sleep 999"]')
    build = fat.start("build", "--verbose", WORD="open-sesame").wait_for("  | end")
    assert "  | it is " in build.stderr
    assert "open-sesame" not in build.stderr
    assert "copy base: started" in build.stderr


def test_a_directory_as_the_tarball_points_to_source(fat):
    assert "--source" in fat.fallback("download", "--tarball", fat.tmp_dir).reason


@pytest.mark.parametrize(
    "addresses, short",
    [
        (["https://h/a/app.tgz"] * 2, ["app.tgz"] * 2),
        (["https://h/1/x/app.tgz", "https://h/2/x/app.tgz"], ["1/app.tgz", "2/app.tgz"]),
        (["https://h/x?p=a&ref=1", "https://h/x?p=a&ref=2"], ["x?ref=1", "x?ref=2"]),
        ([f"https://h/{COMMIT}/a", "https://h/main/a", "/b"], ["01234567/a", "main/a", "b"]),
        ([f"/{COMMIT}0", f"/{COMMIT}1"], [f"{COMMIT}0", f"{COMMIT}1"]),
        (["/ci/1/repo/", "/ci/2/repo/"], ["1/repo/", "2/repo/"]),
    ],
)
def test_an_address_keeps_what_tells_it_apart(addresses, short):
    assert short_addresses(addresses) == short


def test_list_and_stats_after_two_commits(fat):
    fat.recipe(QUICK + 'setup = ["true"]\n[[step]]\nrun = ["true"]\nprofile = "ray"')
    fat.tarball({"App/note": "one"}, "first/app.tar.gz")
    fat.built()
    fat.tarball({"App/note": "two"}, "second/app.tar.gz")
    manifest = Path(fat.built("--profile=ray", "--layered").layers[-1]).with_suffix(".json")
    manifest.chmod(0o644)
    manifest.write_text(manifest.read_text().replace("/second/", "/se\\u001b[2Jcond/"))
    _, second, first, *_ = fat.text("list").stdout.splitlines()
    assert second.split()[1:3] == ["se\\x1b[2Jcond/...", "ray"]
    assert first.split()[1:3] == ["first/...", "-"]
    assert fat("stats").layers_reused == 1
    assert "1 of 3 (33%)" in fat.text("stats").stdout


def test_prune_sums_up_logs(fat):
    for number in range(30):
        fat.write(f"cache/logs/{number:016x}.abc.log", "x")
    lines = fat.text("prune", "--max-size=0").stdout.splitlines()
    assert lines[1:] == ["Spared 30 logs (30 B): used within the hour."]
    assert len(fat("prune", "--max-size=0").spared) == 30
    fat.age(8)
    assert len(fat.text("prune").stdout.splitlines()) == 3


def test_a_removal_that_two_prunes_see_counts_once(fat):
    fat.built()
    fat.age(8)
    late = fat.paused("^mkdir used/.*prune/", "prune")
    assert fat("prune").removed
    assert late.resume().removed
    assert fat("stats").pruned == 1
