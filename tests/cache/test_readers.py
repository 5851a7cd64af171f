"""No file of the cache is more readable than anything that it was made from."""

import stat

import pytest

from tests.support import artifacts
from tests.support.accounts import as_user, give_to_group
from tests.support.checkouts import FILES, Checkout
from tests.support.driver import WITH_A_LAYER


@pytest.fixture(autouse=True)
def open_cache(fat, no_container, small_image):
    fat.cache.mkdir()
    fat.cache.chmod(0o2755)
    fat.recipe(WITH_A_LAYER)
    base = fat.write("bases/base.sqsh", small_image.read_bytes())
    fat.env["FATSQSH_BASE"] = str(base)


def readable(fat, by):
    """The files with contents, less the statistics, which hold only keys and times."""
    paths = [path for path in fat.cache.rglob("*") if path.is_file() and path.stat().st_size]
    names = [str(path.relative_to(fat.cache)) for path in paths if path.stat().st_mode & by]
    return [
        name
        for name in names
        if not name.startswith(("stats/", "locks/", "pins/", "sums/", "files/", "read-ahead/"))
    ]


def make_every_kind_of_file(fat):
    layered = fat.built("--layered")
    fat("pin", layered.key)
    assert "stubs/" in fat("lookup", "--launcher=hook").image
    fat.built()
    return fat.built("--refresh")


def private_file(name, mode):
    return lambda fat, web: (fat.tmp_dir / name).chmod(mode)


def private_in_checkout(name, mode):
    return lambda fat, web: (Checkout(fat, FILES).use().path / name).chmod(mode)


def download(user="", query="", header=None, netrc=""):
    def arrange(fat, web):
        url = web.put("app.tgz", artifacts.tarball({"App/note": "one"}))
        fat.env["FATSQSH_TARBALL"] = url.replace("://", f"://{user}") + query
        fat.env["FATSQSH_TARBALL_HEADER"] = header
        fat.write(".netrc", netrc).chmod(0o600)

    return arrange


def with_secret(fat, web):
    fat.recipe(WITH_A_LAYER + 'secrets = ["TOKEN"]')
    fat.env["TOKEN"] = "open-sesame"


FOR_THE_OWNER = {
    "base": private_file("bases/base.sqsh", 0o600),
    "base's directory": private_file("bases", 0o700),
    "tarball": private_file("app.tar.gz", 0o600),
    "checkout": private_in_checkout(".", 0o700),
    "checkout's file": private_in_checkout("lines.txt", 0o600),
}
FOR_THE_GROUP = {
    "checkout's directory": private_in_checkout("pkg", 0o750),
    "password": download(user="me:open-sesame@"),
    "token": download(query="?job_token=open-sesame"),
    "header": download(header="Authorization: Bearer open-sesame"),
    "netrc": download(netrc="machine 127.0.0.1 login me password open-sesame"),
    "index": lambda fat, web: fat.env.update(PIP_INDEX_URL="http://me:open-sesame@127.0.0.1:9"),
    "index in environ.d": lambda fat, web: fat.write(
        ".config/enroot/environ.d/a.env", "UV_INDEX=http://127.0.0.1:9/a-token-in-the-path/"
    ),
    "secret": with_secret,
}


@pytest.mark.parametrize("private", FOR_THE_OWNER | FOR_THE_GROUP)
def test_what_is_made_from_a_private_input_is_private(fat, web, private):
    (FOR_THE_OWNER | FOR_THE_GROUP)[private](fat, web)
    make_every_kind_of_file(fat)
    # These are made from an input that is open: a pin's copy of the base, and a snapshot.
    is_open = ("sources/",) if private.startswith("base") else ("base/",)
    assert [name for name in readable(fat, stat.S_IROTH) if not name.startswith(is_open)] == []
    for_group = [name for name in readable(fat, stat.S_IRGRP) if not name.startswith(is_open)]
    assert bool(for_group) == (private in FOR_THE_GROUP)


def test_a_login_lets_in_no_group_that_the_cache_merely_happens_to_have(fat, web):
    fat.cache.chmod(0o755)
    FOR_THE_GROUP["password"](fat, web)
    make_every_kind_of_file(fat)
    assert [name for name in readable(fat, stat.S_IRGRP) if not name.startswith("base/")] == []


def test_a_private_entry_keeps_no_other_reader_from_looking_at_the_cache(fat, users):
    fat.cache.chmod(0o2755)
    fat.env["FATSQSH_BASE"] = str(artifacts.slim_base())
    (fat.tmp_dir / "app.tar.gz").chmod(0o600)
    private = fat.built("--layered")
    fat.prefix = as_user("second")
    assert private.key in fat("list").stdout
    assert fat("stats").code == 0
    assert fat("explain", "--tarball-id=another").state == "absent"


def test_a_private_recipe_counts_and_its_layers_serve_no_open_image(fat):
    (fat.tmp_dir / "recipe.toml").chmod(0o600)
    fat.built("--layered")
    assert readable(fat, stat.S_IRGRP | stat.S_IROTH) == []
    (fat.tmp_dir / "recipe.toml").chmod(0o644)
    for layer in fat.built("--layered", "--tarball-id=open").layers[1:]:
        assert layer.removeprefix(f"{fat.cache}/") in readable(fat, stat.S_IROTH)


def test_a_directory_above_both_an_input_and_the_cache_hides_nothing(fat):
    fat.tmp_dir.chmod(0o700)
    assert f"fat-{fat.built().key}.sqsh" in readable(fat, stat.S_IROTH)


def test_a_group_that_writes_the_cache_reads_all_of_it(fat, users):
    give_to_group(fat.cache, 0o2775)
    fat.env["FATSQSH_BASE"] = str(artifacts.slim_base())
    (fat.tmp_dir / "app.tar.gz").chmod(0o600)
    fat.built("--layered")
    assert readable(fat, stat.S_IROTH) == []
    assert fat("verify", "--deep", prefix=as_user("second")).damaged == 0


@pytest.mark.parametrize("private", ["keys/creds.txt", "keys"])
def test_an_untracked_file_for_its_owner_alone_never_reaches_that_group(fat, private):
    fat.cache.chmod(0o2775)
    checkout = Checkout(fat, FILES).use()
    checkout.write({"keys/creds.txt": "open-sesame"})
    (checkout.path / private).chmod(0o700)
    assert "only you can read keys/creds.txt" in fat.fallback("tarball").reason
    fat.built("--live", "--layered")
    assert not any(b"open-sesame" in (fat.cache / name).read_bytes() for name in fat.files())
    checkout.write({".gitignore": "creds.txt"})
    fat.built()
