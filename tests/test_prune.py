"""What prune removes, and what it spares."""

import os
import time
from pathlib import Path

from tests.support.driver import QUICK


def entries(fat, *ages):
    """Keys of images that were last used so many days ago."""
    keys = [fat.built("--tarball-id", number).key for number in range(len(ages))]
    for key, days in zip(keys, ages, strict=True):
        fat.age(days, f"*{key}*")
    return keys


def images(items):
    return [item["name"] for item in items if item["kind"] == "image"]


def test_by_age_with_a_dry_run_first(fat):
    old, young, used = entries(fat, 9, 5, 9)
    fat("lookup", "--tarball-id", 2)
    before = fat.files()
    assert images(fat("prune", "--dry-run").removed) == [old] and fat.files() == before
    assert f"removed  image  {old}" in fat.text("prune").stdout and not [
        name for name in fat.files() if old in name
    ]
    assert images(fat("prune", "--older-than", "0").removed) == [young]
    assert images(fat.calls[-1].spared) == [used]


def test_the_last_use_is_the_newer_of_the_mark_and_the_image(fat):
    (key,) = entries(fat, 9)
    os.utime(fat.cache / f"fat-{key}.sqsh")
    assert not fat("prune").removed


def test_a_budget_takes_the_least_recently_used_and_says_what_it_spared(fat):
    keys = entries(fat, 4, 5, 3, 2, 0)
    size = (fat.cache / f"fat-{keys[0]}.sqsh").stat().st_size
    fat("pin", keys[1])
    answer = fat("prune", "--max-size", int(3.5 * size))
    assert images(answer.removed) == [keys[0], keys[2]] and answer.size <= 3.5 * size
    assert [(item["name"], item["reason"]) for item in answer.spared] == [(keys[1], "pinned")]
    fat("unpin", keys[1])
    answer = fat("prune", "--max-size", "0", "--quiet")
    assert (
        images(answer.removed) == [keys[1], keys[3]]
        and "still" in answer.stderr
        and answer.over_budget > size
    )


def test_min_free_on_a_real_file_system(fat, sandbox, base):
    sandbox.mount("tmpfs", fat.cache, f"size={4 * base.stat().st_size},mode=755")
    fat.cache = sandbox.view(fat.cache)
    keys = entries(fat, 2, 3, 1)
    assert images(fat("prune", "--min-free", "40%").removed) == [keys[1]]


def test_a_file_system_with_no_byte_left_can_be_pruned(fat, sandbox, base):
    sandbox.mount("tmpfs", fat.cache, f"size={2 * base.stat().st_size},nr_inodes=60,mode=755")
    fat.cache = sandbox.view(fat.cache)
    keys = entries(fat, 9)
    fat.shell("cd cache; cat /dev/zero >other; i=0; while touch other$i; do i=$((i + 1)); done")
    assert images(fat("prune").removed) == keys


def test_layers_logs_and_replaced_images_count(fat):
    fat.recipe(QUICK + 'setup = ["true"]')
    size = Path(fat.built().image).stat().st_size
    fat.built("--refresh")
    fat.fallback("download", "--tarball", "/none")
    fat.age(1)
    answer = fat("prune", "--max-size", "0")
    assert {item["kind"] for item in answer.removed} == {
        "image",
        "deps",
        "log",
    } and answer.freed > 2 * size
    assert fat.files() == []


def test_a_build_in_progress_is_spared(fat):
    (key,) = entries(fat, 9)
    call = fat.paused("^fchmod", "build", "--refresh", "--tarball-id", 0)
    fat.age(9, f"*{key}*")
    answer = fat("prune", "--max-size", "0")
    assert not answer.removed and (key, "being built") in [
        (item["name"], item["reason"]) for item in answer.spared
    ]
    assert call.resume().status == "built"


def test_what_is_not_ours_stays_and_no_link_is_followed(fat):
    entries(fat, 9)
    key = "0" * 16
    precious = [
        fat.write(f"outside/{name}", "x") for name in (f"{key}.log", f"{key}-0.sqsh", "image")
    ]
    precious += [
        fat.write(f"cache/{name}", "x")
        for name in ("notes", "fat-x.sqsh", "tmp/mine", f"fat-{key}.json/x")
    ]
    for link, target in ((f"fat-{key}.sqsh", "image"), ("deps", ""), (f"used/{key}.prune", "")):
        (fat.cache / link).symlink_to(fat.tmp_dir / "outside" / target)
    for path in precious:
        os.utime(path, (time.time() - 10**7,) * 2)
    fat.age(99)
    assert len(images(fat("prune", "--max-size", "0").removed)) == 1
    assert all(path.exists() for path in precious) and (fat.cache / f"fat-{key}.sqsh").is_symlink()
