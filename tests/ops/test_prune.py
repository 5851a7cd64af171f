"""What prune removes, and what it spares."""

import os
import time
from pathlib import Path


def images_last_used(fat, *ages):
    """Keys of images that were last used so many days ago."""
    keys = [fat.built("--tarball-id", number).key for number in range(len(ages))]
    for key, days in zip(keys, ages, strict=True):
        fat.age(days, f"*{key}*")
    return keys


def image_keys(items):
    return [item["name"] for item in items if item["kind"] == "image"]


def reasons(items):
    return [(item["name"], item["reason"]) for item in items]


def test_by_age_with_a_dry_run_first(fat, small_base):
    old, young, used = images_last_used(fat, 9, 5, 9)
    fat("lookup", "--tarball-id", 2)
    before = fat.files()
    assert image_keys(fat("prune", "--dry-run").removed) == [old]
    assert fat.files() == before
    assert f"removed  image  {old}" in fat.text("prune").stdout
    assert not [name for name in fat.files() if old in name]
    assert image_keys(fat("prune", "--older-than", "0").removed) == [young]
    assert image_keys(fat.calls[-1].spared) == [used]


def test_the_last_use_is_the_newer_of_the_mark_and_the_image(fat, copy_of_built):
    built = copy_of_built()
    fat.age(9, f"*{built.key}*")
    os.utime(built.image)
    assert not fat("prune").removed


def test_a_budget_takes_the_least_recently_used_and_says_what_it_spared(fat, small_base):
    keys = images_last_used(fat, 4, 5, 3, 2, 0)
    size = (fat.cache / f"fat-{keys[0]}.sqsh").stat().st_size
    fat("pin", keys[1])
    fat.age(5, f"*{keys[1]}*")  # pinning counts as a use
    answer = fat("prune", "--max-size", int(3.5 * size))
    assert image_keys(answer.removed) == [keys[0], keys[2]]
    assert answer.size <= 3.5 * size
    assert reasons(answer.spared) == [(keys[1], "pinned")]
    fat("unpin", keys[1])
    answer = fat("prune", "--max-size", "0", "--quiet")
    assert image_keys(answer.removed) == [keys[1], keys[3]]
    assert "still" in answer.stderr
    assert answer.over_budget > size


def test_min_free_on_a_real_file_system(fat, no_container, sandbox, base):
    sandbox.mount("tmpfs", fat.cache, f"size={4 * base.stat().st_size},mode=755")
    fat.cache = sandbox.view(fat.cache)
    keys = images_last_used(fat, 2, 3, 1)
    assert image_keys(fat("prune", "--min-free", "40%").removed) == [keys[1]]


def test_a_file_system_with_no_byte_left_can_be_pruned(fat, no_container, sandbox, base):
    sandbox.mount("tmpfs", fat.cache, f"size={2 * base.stat().st_size},nr_inodes=60,mode=755")
    fat.cache = sandbox.view(fat.cache)
    keys = images_last_used(fat, 9)
    fat.shell("cd cache; cat /dev/zero >other; i=0; while touch other$i; do i=$((i + 1)); done")
    assert image_keys(fat("prune").removed) == keys


def test_layers_logs_and_replaced_images_count(fat, copy_of_built):
    size = Path(copy_of_built().image).stat().st_size
    fat.built("--refresh")
    fat.fallback("download", "--tarball", "/none")
    fat.age(1)
    answer = fat("prune", "--max-size", "0")
    assert {item["kind"] for item in answer.removed} == {"image", "deps", "log"}
    assert answer.freed > 2 * size
    assert fat.files() == []


def test_a_build_in_progress_is_spared(fat, small_base):
    (key,) = images_last_used(fat, 9)
    call = fat.paused("^fchmod", "build", "--refresh", "--tarball-id", 0)
    fat.age(9, f"*{key}*")
    answer = fat("prune", "--max-size", "0")
    assert not answer.removed
    assert (key, "being built") in reasons(answer.spared)
    assert call.resume().status == "built"


def test_what_is_not_ours_stays_and_no_link_is_followed(fat, small_base):
    images_last_used(fat, 9)
    key = "0" * 16
    outside = [f"outside/{key}.log", f"outside/{key}-0.sqsh", "outside/image"]
    inside = ["cache/notes", "cache/fat-x.sqsh", "cache/tmp/mine", f"cache/fat-{key}.json/x"]
    precious = [fat.write(name, "x") for name in outside + inside]
    (fat.cache / f"fat-{key}.sqsh").symlink_to(fat.tmp_dir / "outside/image")
    (fat.cache / "deps").symlink_to(fat.tmp_dir / "outside")
    (fat.cache / f"used/{key}.prune").symlink_to(fat.tmp_dir / "outside")
    long_ago = time.time() - 10**7
    for path in precious:
        os.utime(path, (long_ago, long_ago))
    fat.age(99)
    assert len(image_keys(fat("prune", "--max-size", "0").removed)) == 1
    for path in precious:
        assert path.exists()
    assert (fat.cache / f"fat-{key}.sqsh").is_symlink()


def rebuilt(fat, *ages):
    """A key in use that was built so many days ago, and its replaced images, oldest first."""
    links = []
    for days in ages:
        key = fat.built("--refresh").key
        (link,) = set(fat.cache.glob("held/*")) - set(links)
        fat.age(days, link.name)
        links.append(link)
    return key, [f"held/{link.name}" for link in links[:-1]]


def test_a_replaced_image_ages_from_when_it_was_replaced(fat, small_base):
    key, replaced = rebuilt(fat, 30, 20, 3, 0)
    fat("pin", key)
    assert image_keys(fat("prune").removed) == replaced[:1]
    answer = fat("prune", "--max-size", "0")
    assert image_keys(answer.removed) == replaced[1:2]
    assert (replaced[2], "used within the hour") in reasons(answer.spared)
    assert fat("lookup").status == "hit"


def test_a_replaced_image_is_spared_for_a_job_that_was_leased_before(fat, small_base):
    key, replaced = rebuilt(fat, 30, 20, 10)
    fat.write(f"cache/used/{key}.lease.elsewhere.7", "")
    fat.age(15, "*.lease.*")
    answer = fat("prune")
    assert image_keys(answer.removed) == replaced[:1]
    assert reasons(answer.spared) == [(replaced[1], "leased to job 7 on elsewhere")]
    assert fat("list").replaced[0]["leases"] == [{"cluster": "elsewhere", "job": "7"}]


def test_list_stats_and_prune_agree_on_replaced_images(fat, small_base):
    _, (name,) = rebuilt(fat, 30, 20)
    size = (fat.cache / name).stat().st_size
    listing = fat("list")
    statistics = fat("stats")
    answer = fat("prune")
    assert [(image["name"], image["size"]) for image in listing.replaced] == [(name, size)]
    assert statistics.replaced_size == size
    assert listing.images[0]["size"] == statistics.disk["image"]
    assert answer.freed == size
    assert answer.removed[0]["replaced"]
    assert answer.size == sum(fat("stats").disk.values())


def test_a_purged_image_lives_on_for_its_jobs_until_its_last_use_is_old(fat, small_base):
    key, _ = rebuilt(fat, 30)
    (fat.cache / f"fat-{key}.sqsh").unlink()
    assert not fat("prune").removed
    fat.age(9)
    fat("prune")
    assert not [name for name in fat.files() if key in name]


def test_prune_does_not_empty_the_cache_for_space_that_it_cannot_free(fat, small_base):
    old = fat.built("--tarball-id=old").key
    fat.age(8)
    young = fat.built().key
    fat.age(1, f"*{young}*")
    pruned = fat("prune", "--min-free=100%", "--strict")
    assert (pruned.code, pruned.out_of_reach) == (1, True)
    assert "out of reach" in pruned.stderr
    assert [row["name"] for row in pruned.removed if row["kind"] == "image"] == [old]
    assert fat("prune", "--min-free=100%", FATSQSH_STRICT=1).code == 0
    assert fat("prune", "--strict").code == 0
    assert fat("prune", "--strict", "--cache-dir=absent").code == 1
