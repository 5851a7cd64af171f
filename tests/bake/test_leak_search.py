"""A recipe's `secrets` reach its steps, and nothing that is published."""

import os
import sys
from urllib.parse import quote

import pytest

from fatsqsh.bake.leaks import READ_SIZE, LeakSearch
from fatsqsh.core import context
from fatsqsh.core.errors import Failure
from tests.support.artifacts import read
from tests.support.git import basic

TOKEN = "CANARY/to+ken=1"
WRITE = "echo $TOKEN > ~/.gitconfig"


@pytest.mark.parametrize(
    "method, table",
    [("graft", "[[step]]\nrun"), ("graft", "finish"), ("plain", "[[step]]\nrun")],
)
def test_a_token_in_a_file_stops_the_build(fat, method, table):
    fat.recipe(f'[install]\nsecrets = ["TOKEN"]\n{table} = ["{WRITE}"]')
    answer = fat.fallback("secret", "--method", method, TOKEN=TOKEN)
    assert "/root/.gitconfig holds the value of the secret TOKEN" in answer.reason
    assert "CANARY" not in answer.stdout + answer.stderr
    assert not list(fat.cache.rglob("*.sqsh"))
    assert fat.spawn("grep", "-r", "CANARY", "cache").wait().code == 1


def test_a_job_falls_back_from_a_secret_also_once_that_is_remembered(fat):
    fat.recipe(f'[install]\nsecrets = ["TOKEN"]\nfinish = ["{WRITE}"]')
    for said in ("holds the value", "this build failed"):
        job = fat("run", "--", "cat", "/root/.gitconfig", TOKEN=TOKEN)
        assert said in job.stderr
        assert TOKEN in job.stdout
    assert fat.spawn("grep", "-r", "CANARY", "cache", "work").wait().code == 1


def test_a_layer_is_searched_although_a_later_step_removes_the_file(fat):
    steps = f'finish = ["rm ~/.gitconfig"]\n[[step]]\nrun = ["{WRITE}"]'
    fat.recipe(f'[install]\nsecrets = ["TOKEN"]\n{steps}')
    assert ".gitconfig" in fat.fallback("secret", TOKEN=TOKEN).reason


def test_a_secret_reaches_the_steps_masked_and_is_in_no_key(fat):
    fat.recipe("""[install]
        secrets = ["TOKEN", "PIN"]
        env = { MIRROR = "https://me:CANARY-env@files.invalid/" }
        [[step]]
        run = ["echo given $TOKEN ${MIRROR##*:}; echo ${#TOKEN} > /length"]""")
    answer = fat.built(TOKEN=TOKEN, PIN="123")
    assert read(answer.image, "length") == "15\n"
    assert "not searching the image for the secret PIN" in answer.stderr
    assert "given *** ***@files" in fat.text("show", answer.key, "--log").stdout
    assert fat.spawn("grep", "-r", "CANARY", "cache").wait().code == 1
    assert fat("lookup", TOKEN="another token").image == answer.image
    fallback = fat("run", "--cache-dir=/proc/none", "--", "cat", "/length", TOKEN=TOKEN)
    assert fallback.stdout == "15\n"
    assert "CANARY" not in fallback.stderr


def search(directory, value=TOKEN, name="TOKEN"):
    with context.using(context.Context()):
        LeakSearch([name], {name: value}).require_clean(directory)


@pytest.mark.parametrize(
    "spelling",
    [
        TOKEN,
        quote(TOKEN, safe=""),
        "CANARY%2fto%2bken%3d1",
        basic(f"{TOKEN}:"),
        basic(f"me:{TOKEN}"),
        basic(f"you:{TOKEN}"),
        basic(f"user:{TOKEN}"),
    ],
)
def test_each_spelling_is_found_wherever_a_read_ends(tmp_dir, spelling):
    for before_the_end in range(len(spelling) + 1):
        (tmp_dir / "file").write_bytes(bytes(READ_SIZE - before_the_end) + spelling.encode())
        with pytest.raises(Failure, match="/file holds"):
            search(tmp_dir)


def test_a_name_is_searched_and_not_shown(tmp_dir):
    (tmp_dir / TOKEN).mkdir(parents=True)
    with pytest.raises(Failure, match=r"the name of /\*\*\* holds"):
        search(tmp_dir)


def test_a_link_is_searched_and_not_followed(tmp_dir):
    (tmp_dir / "outside").write_text(TOKEN)
    top = tmp_dir / "top"
    top.mkdir()
    (top / "harmless").symlink_to(tmp_dir / "outside")
    os.mkfifo(top / "pipe")
    search(top)
    (top / "link").symlink_to(TOKEN)
    with pytest.raises(Failure, match="the target of /link holds"):
        search(top)


def test_of_an_index_only_the_password_is_secret(tmp_dir):
    (tmp_dir / "file").write_text("https://index.invalid/simple")
    search(tmp_dir, "https://index.invalid/simple", "PIP_INDEX_URL")
    (tmp_dir / "file").write_text("password CANARY-index")
    with pytest.raises(Failure, match="PIP_INDEX_URL"):
        search(tmp_dir, "https://me:CANARY-index@index.invalid/simple", "PIP_INDEX_URL")


def test_a_file_that_its_owner_cannot_read_is_searched_and_keeps_its_mode(fat):
    program = """if True:
        import pathlib
        from fatsqsh.bake.leaks import LeakSearch
        from fatsqsh.core.errors import Failure
        try:
            LeakSearch(["TOKEN"], {"TOKEN": "CANARY-token"}).require_clean(pathlib.Path("top"))
        except Failure as failure:
            print(failure)"""
    file = fat.write("top/shut/file", "CANARY-token")
    file.chmod(0)
    file.parent.chmod(0)
    # In a user namespace that maps nobody, even root has only an owner's rights.
    call = fat.spawn("unshare", "--user", sys.executable, "-c", program).wait()
    assert "/shut/file holds" in call.stdout
    assert file.parent.stat().st_mode & 0o777 == 0
    file.parent.chmod(0o700)
    assert file.stat().st_mode & 0o777 == 0
