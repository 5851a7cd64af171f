"""What gives one key, and what gives two."""

import json
import os

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from fatsqsh.core.errors import UsageError
from fatsqsh.core.recipe import parse_recipe
from fatsqsh.core.references import LocalFile, parse_arch, parse_base, parse_sha256, parse_tarball
from fatsqsh.core.request import Request, Settings
from fatsqsh.core.units import parse_duration, parse_size
from tests.support.driver import DATA

URL = "https://files.example/app.tar.gz"
DIGEST = "sha256:" + "ab" * 32


def key(base="ubuntu", tarball=URL, name=None, sha256=None, arch="x86_64", recipe="", profiles=()):
    parts = parse_base(base), parse_tarball(tarball), name, sha256, parse_arch(arch)
    return Request(*parts, parse_recipe(recipe, profiles), Settings("/cache")).key


@pytest.mark.parametrize(
    "spellings",
    [
        [
            "ubuntu",
            "docker://ubuntu:latest",
            "docker.io/library/ubuntu",
            "registry-1.docker.io#library/ubuntu:latest",
        ],
        [
            "host:5000/a/b:1",
            "host:5000#a/b:1",
            "docker://user@HOST:5000#a/b:1",
            " host:5000/a/b:1\n",
        ],
        [f"r.example/a@{DIGEST}", f"r.example#a:{DIGEST}", f"r.example/a:ignored@{DIGEST}"],
    ],
)
def test_spellings_of_one_image(spellings):
    assert len({key(base) for base in spellings}) == 1
    assert key(parse_base(spellings[0]).for_pyxis()) == key(spellings[0])


@pytest.mark.parametrize(
    "url",
    [
        "https://user:password@FILES.example:443/app.tar.gz#fragment",
        f"{URL}\r\n",
        f"{URL}?access_token=1&private_token=2&job_token=3",
        f"{URL}?X-Amz-Algorithm=a&X-Amz-Credential=b&X-Amz-Date=c&X-Amz-Expires=1&X-Amz-Signature=d",
        f"{URL}?AWSAccessKeyId=a&Expires=1&Signature=b",
        f"{URL}?X-Goog-Date=c&X-Goog-Signature=d",
        f"{URL}?sv=1&se=2&sp=r&sig=3",
        f"{URL}?Expires=1&Signature=2&Key-Pair-Id=3",
    ],
)
def test_credentials_and_signatures_do_not_count(url):
    assert key(tarball=url) == key()


def test_every_other_input_counts():
    queries = ("token=1", "token=2", "se=1", "Expires=1", "versionId=1&X-Amz-Signature=1")
    recipes = (
        'salt = "1"',
        'packages = ["a"]',
        'installer = "uv"',
        "wheel-deps = false",
        'check = ["true"]',
    )
    keys = [key(), key("ubuntu:1"), key(arch="arm64"), key(sha256="0" * 64), key(name="x")]
    keys += [key(tarball=f"{URL}?{query}") for query in queries] + [
        key(recipe=f"[install]\n{r}") for r in recipes
    ]
    assert len(set(keys)) == len(keys)


def test_what_changes_no_image_changes_no_key():
    idle = '[install]\nsource-dir = "/opt/src/"\nsetup = []\n'
    idle += '[profiles.a]\nsalt = "1"\n[job-env]\nA = "b"'
    assert key(recipe=idle, arch="amd64") == key()
    assert key(tarball="https://mirror.example/1", name="x") == key(name="x")
    two = '[profiles.a]\npackages = ["a"]\n[profiles.b]\npackages = ["b"]'
    merged = key(recipe='[install]\npackages = ["a", "b"]')
    assert key(recipe=two, profiles=["b", "a"]) == key(recipe=two, profiles=["a", "b"]) == merged


def test_a_local_file_counts_by_its_real_path_and_its_times(tmp_dir, monkeypatch):
    (file := tmp_dir / "app.tgz").write_text("one")
    (tmp_dir / "link").symlink_to(file)
    monkeypatch.chdir(tmp_dir)
    first = key(tarball=str(file))
    assert key(tarball="link") == key(tarball=f"file://{file}") == first
    status = file.stat()
    while file.stat().st_ctime_ns == status.st_ctime_ns:
        file.write_text("two")
        os.utime(file, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert key(tarball=str(file)) != first


def test_units():
    assert [parse_duration(text) for text in ("90s", "30m", "1h30m", "7d", "0")] == [
        90,
        1800,
        5400,
        604800,
        0,
    ]
    assert [parse_size(text) for text in ("500G", "1.5TiB", "2kB", "7")] == [
        500 << 30,
        3 << 39,
        2000,
        7,
    ]


PIECES = [
    "docker://",
    "https://",
    "file://",
    "#",
    "@",
    ":",
    "/",
    "[",
    "]",
    "%",
    "?",
    "=",
    "sha256:",
    "9" * 30,
    "a",
    ".",
]


@settings(max_examples=1500)
@given(
    st.lists(
        st.sampled_from([*PIECES, "\0", "\ud800", "\udcff", "²"]) | st.text(max_size=3), max_size=9
    ).map("".join)
)
def test_any_text_is_a_value_or_a_clear_error(text):
    for parse in (
        parse_base,
        parse_tarball,
        parse_arch,
        parse_sha256,
        parse_duration,
        parse_size,
        parse_recipe,
    ):
        try:
            value = parse(text)
        except UsageError as error:
            assert str(error)
        else:
            assert not hasattr(value, "identity") or (value.identity() and str(value))


@pytest.mark.parametrize("name", ["base.squashfs", "images/base.sqfs", "nvidia+PyTorch"])
def test_a_local_image_is_known_by_its_name(tmp_dir, monkeypatch, name):
    monkeypatch.chdir(tmp_dir)
    (tmp_dir / "images").mkdir()
    (tmp_dir / name).touch()
    assert parse_base(name) == parse_base(f"./{name}")


@pytest.mark.parametrize("name", ["ubuntu", "app:1.squashfs", "team/base.squashfs"])
def test_a_registry_image_stays_one_beside_files_of_its_name(tmp_dir, monkeypatch, name):
    monkeypatch.chdir(tmp_dir)
    (tmp_dir / "ubuntu").touch()
    (tmp_dir / "app:1.squashfs").touch()
    assert parse_base(name) == parse_base(f"docker://{name}")


@pytest.mark.parametrize("name", ["r.example#app:1", "r.example/app:1", f"app@sha256:{'0' * 64}"])
def test_a_registrys_user_may_be_an_email_address(name):
    image = parse_base(f"me+ci@corp.example@{name}")
    assert image == replace(parse_base(name), user="me+ci@corp.example")
    assert parse_base(image.for_pyxis()) == image


@pytest.mark.parametrize(
    "row", json.loads((DATA / "keys.json").read_text("utf-8")), ids=lambda row: row["key"]
)
def test_a_request_keeps_its_key(row):
    assert key(**row["request"]) == row["key"]


def test_a_local_file_keeps_its_key():
    base = LocalFile("/base.sqsh", (1, 2, 3))
    tarball = LocalFile("/app.tar.gz", (4, 5, 6))
    request = Request(base, tarball, None, None, "x86_64", parse_recipe(""), Settings(""))
    assert request.key == "3cbf65cd5fda37ce"


def test_what_counts_in_the_key():
    one = '[[step]]\nrun = ["a"]\n'
    two = '[[step]]\nrun = ["b"]\n'
    recipes = ["", one, one + two, two + one, one + 'env = { A = "1" }', one + 'inputs = ["a"]']
    assert len({key(recipe=recipe) for recipe in recipes}) == len(recipes)
    assert key(recipe=two + 'profile = "p"\n' + one) == key(recipe=one)
    assert key(recipe='[install]\nsecrets = ["A"]\nneeds-source = false') == key()
