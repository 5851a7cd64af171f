"""Root's view of a cache that anyone can write, in which each user has a private part."""

import os
from pathlib import Path

import pytest

from tests.support.accounts import USERS, as_user

pytestmark = pytest.mark.usefixtures("users")


@pytest.fixture
def images(fat):
    """Each user has an image of the same key. The first's is the older."""
    fat.cache.chmod(0o1777)
    images = {}
    for name in USERS:
        fat.age(2)
        images[name] = Path(fat.built(prefix=as_user(name)).image)
    return images


def test_list_stats_and_prune_cover_every_part(fat, images):
    size = images["second"].stat().st_size
    assert [image["owner"] for image in fat("list").images] == ["second", "first"]
    assert len([line for line in fat.text("list").stdout.splitlines() if "app.tar.gz" in line]) == 2
    stats = fat("stats")
    assert (stats.builds, stats.disk["image"] > 2 * size) == (2, True)
    assert USERS.keys() <= stats.by_user.keys()
    assert len(fat("verify").checked) == 2
    assert [image["owner"] for image in fat("list", prefix=as_user("first")).images] == ["first"]

    pruned = fat("prune", f"--max-size={size * 3 // 2}", "--force")
    assert [one["owner"] for one in pruned.removed if one["kind"] == "image"] == ["first"]
    assert [image.exists() for image in images.values()] == [False, True]
    assert size < pruned.size < size * 3 // 2
    assert fat("rm", images["second"].name).code == 0
    assert not images["second"].exists()
    for name, image in images.items():
        assert {path.lstat().st_uid for path in image.parent.rglob("*")} == {USERS[name]}


def test_no_link_of_a_user_is_followed_and_no_part_stops_the_others(fat, images):
    key = "0123456789abcdef"
    names = [f"fat-{key}.sqsh", f"{key}-00.sqsh", "20200101.node.0.jsonl", f"{key}.00.json"]
    victims = [fat.write(f"victim/{name}", "x" * 5000) for name in [*names, f"{key}.00.patch"]]
    for victim in victims:
        os.utime(victim, (0, 1))
    elsewhere = victims[0].parent
    plant = f"""cd {images["first"].parent}; rm -rf deps stats manifests patches tmp used
        for at in deps stats manifests patches tmp used ../user-5; do ln -s {elsewhere} $at; done
        ln -s {victims[0]} .; mkdir ../user-0; cp {victims[0]} ../user-0; chmod 0 logs"""
    assert fat.shell(f"set -e; {plant}", prefix=as_user("first")).code == 0
    fifo = f"mkfifo {images['second'].parent}/stats/20990101.node.0.jsonl"
    assert fat.shell(fifo, prefix=as_user("second")).code == 0

    assert fat("stats").builds == 1
    pruned = fat("prune", "--max-size=0", "--min-free=1", "--force")
    assert (pruned.code, f"user-{USERS['first']}" in pruned.errors[0]) == (1, True)
    assert not images["second"].exists()
    (images["first"].parent / "logs").chmod(0o700)
    fat("prune", "--max-size=0", "--force")
    assert key not in fat("list").stdout
    assert sorted(elsewhere.iterdir()) == sorted(victims)
    assert (fat.cache / "user-0" / names[0]).exists()
