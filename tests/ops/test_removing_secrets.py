"""After `rm --with-layers`, a key's content is in no file of the cache, or its holder is named."""

import random
import subprocess
import tempfile

import pytest

from fatsqsh.cache.catalog import manifest_of
from fatsqsh.cache.directory import Cache
from fatsqsh.cache.kernels import store_of
from tests.support.checkouts import Checkout
from tests.support.driver import QUICK
from tests.support.projects import BACKEND, static_project

TOKEN = "hunter2-0123456789"
LEAKY = QUICK + f'setup = ["echo {TOKEN} > /layer"]\n'
NOISE = random.Random(0).randbytes(400_000)  # which makes a commit worth sharing


def files_with_the_token(fat):
    """Images are unpacked for the search."""

    def has_it(path):
        with tempfile.TemporaryDirectory() as directory:
            subprocess.run(["unsquashfs", "-f", "-d", directory, path], capture_output=True)
            return subprocess.run(["grep", "-rqF", TOKEN, path, directory]).returncode == 0

    return [path for path in fat.cache.rglob("*") if path.is_file() and has_it(path)]


def test_the_snapshot_of_a_key_that_was_never_built_can_be_removed(fat, small_base):
    Checkout(fat, {"token": TOKEN}).use()
    assert fat("rm", fat("lookup").key).code == 0
    assert files_with_the_token(fat) == []


@pytest.mark.parametrize("kind", ["--layered", "--no-layered"])
def test_the_layers_are_found_after_a_plain_rm(fat, small_base, kind):
    fat.recipe(LEAKY)
    key = fat.built(kind).key
    fat("rm", key)
    assert any(path.parent.name == "deps" for path in files_with_the_token(fat))
    assert fat("rm", "--with-layers", key).code == 0
    assert files_with_the_token(fat) == []


def test_the_layers_of_a_replaced_fat_image_go(fat, small_base, web):
    fat.recipe(f'[[step]]\nrun = ["echo {TOKEN} > /layer"]\ninputs = ["App/note"]')
    fat.env["FATSQSH_TARBALL"] = web.put("app.tar.gz", {"App/note": "one"})
    fat.built()
    web.put("app.tar.gz", {"App/note": "two"})
    key = fat.built().key
    assert len(list(fat.cache.glob("deps/*"))) == 2
    assert fat("rm", "--with-layers", key).code == 0
    assert files_with_the_token(fat) == []


def test_what_a_failed_and_a_killed_build_left_goes(fat, small_base):
    fat.recipe(LEAKY)
    fat.tarball({"App/other": "the recipe's last step fails on this"})
    key = fat.fallback("recipe").key
    assert "deps" in {path.parent.name for path in files_with_the_token(fat)}
    fat("build", "--refresh", faults={"at": "^link tmp/deps", "do": "kill"})
    assert "tmp" in {path.parent.name for path in files_with_the_token(fat)}
    assert fat("rm", "--with-layers", key).code == 0
    assert files_with_the_token(fat) == []


def test_the_kernels_that_any_user_compiled_on_it_go(fat, small_base):
    fat.recipe(LEAKY)
    key = fat.built().key
    cache = Cache(fat.cache)
    store = store_of(cache, manifest_of(cache, key), is_of_group=True)
    fat.write(store.with_name(store.name.replace("group", "61002")) / "contents-a.zip", TOKEN)
    unrelated = fat.write(f"cache/kernels/61002-{'0' * 16}/contents-a.zip", "")
    assert fat("rm", "--with-layers", key).code == 0
    assert files_with_the_token(fat) == []
    assert unrelated.exists()


def test_a_fat_image_that_was_grafted_on_the_commit_is_named(fat, small_base):
    fat.tarball({"App/note": "one", "data": NOISE, "token": TOKEN})
    first = fat.built("--layered").key
    fat.tarball({"App/note": "two", "data": NOISE}, "next.tar.gz")
    fat.built("--layered")
    second = fat.built().key
    fat.age(8, f"*stack-{second}*")
    fat.age(8, f"stacks/{second}.*")
    assert f"stack-{second}" in [item["name"] for item in fat("prune").removed]
    removal = fat("rm", "--with-layers", first)
    assert (removal.code, removal.holders) == (1, [second])


@pytest.mark.stress
def test_its_compiled_wheels_go_and_other_packages_stay(fat, web):
    web.put(*BACKEND)
    fat.recipe(None)
    keys = {}
    for name, code in (("harmless", ""), ("leaky", f"# {TOKEN}")):
        files = static_project(f"{name}-1.0", name=name) | {f"{name}-1.0/{name}.py": code}
        web.put(f"{name}-1.0.tar.gz", files)
        fat.tarball({"requirements.txt": name}, f"{name}.tar.gz")
        keys[name] = fat.built("--layered").key
    assert "wheels" in {path.parent.name for path in files_with_the_token(fat)}
    assert fat("rm", "--with-layers", keys["leaky"]).code == 0
    assert files_with_the_token(fat) == []
    assert len(list(fat.cache.glob("wheels/*"))) == 1
