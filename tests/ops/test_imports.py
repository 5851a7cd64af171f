"""Imports go by their image's name."""

import shutil
from pathlib import Path

import pytest

from tests.support.registry import LOGIN, registry_server


@pytest.mark.skipif(not shutil.which("docker-registry"), reason="docker-registry is not installed")
def test_list_stats_pin_prune_and_rm(fat, no_container, small_image):
    login = f"machine 127.0.0.1 login {LOGIN[0]} password {LOGIN[1]}\n"
    fat.write(".config/enroot/.credentials", login)
    fat.env["FATSQSH_RUNTIME"] = "bwrap"
    with registry_server(fat.tmp_dir / "registry", small_image) as registry:
        kept, other = registry.push("kept:1"), registry.push("other:1")
        paths = {name: Path(fat("import", name).stdout.strip()) for name in (kept, other)}
        key = fat.built("--layered", "--base", kept).key
    assert {one["image"]: Path(one["path"]) for one in fat("list").imports} == paths
    assert fat("stats").imports.keys() == paths.keys()
    for command in ("list", "stats"):
        assert other in fat.text(command).stdout

    spared = fat.text("rm", kept)
    assert (spared.code, f"{kept}: under a layered entry" in " ".join(spared.stdout.split())) == (
        1,
        True,
    )
    assert fat("pin", kept.replace("/", "#"), "--note=for the course").keys == [kept]
    assert f"pinned {kept}: for the course" in fat.text("list").stdout
    fat("rm", key)
    fat.age(8)
    assert other in fat.text("prune").stdout
    assert [path.exists() for path in paths.values()] == [True, False]
    assert fat("rm", kept).code == 1
    assert not fat("unpin", kept).pinned
    assert [one["image"] for one in fat("rm", kept).removed] == [kept]
    assert not paths[kept].exists()
    gone = fat("rm", kept)
    assert (gone.code, "has no import of" in gone.stderr) == (1, True)
