"""What people read: the tables of list, prune and stats."""

from pathlib import Path

import pytest

from fatsqsh.cli.list_cache import short_addresses
from fatsqsh.cli.tables import print_table
from tests.support.driver import QUICK

COMMIT = "0123456789abcdef0123456789abcdef01234567"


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


def test_list_and_stats_after_two_commits(fat, small_base):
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


def test_a_removal_that_two_prunes_see_counts_once(fat, copy_of_built):
    copy_of_built()
    fat.age(8)
    late = fat.paused("^mkdir used/.*prune/", "prune")
    assert fat("prune").removed
    assert late.resume().removed
    assert fat("stats").pruned == 1


def test_a_table_shows_control_characters_as_escapes(capsys):
    print_table(("NAME",), [("a\x1b[2J\nb\u202e é",)])
    assert capsys.readouterr().out == "NAME\na\\x1b[2J\\nb\\u202e é\n"
