"""A commit, and its checkout's snapshot, store only what differs from an earlier commit's."""

import os
import random
import subprocess
from pathlib import Path

import pytest

from tests.support.artifacts import read, unpack, wheel
from tests.support.checkouts import Checkout
from tests.support.damage import flip_a_byte

LARGE = 400_000  # bytes, which makes a commit worth sharing
NOISE = random.Random(0).randbytes(LARGE)
TREE = """
import os, pathlib, zlib
for path in sorted(pathlib.Path("/opt/src").rglob("*")):
    print(path, oct(path.lstat().st_mode), path.is_file() and zlib.crc32(path.read_bytes()))
"""
SHOW = ["python3", "-c", "print(open('/note').read(), len(open('/opt/src/App/data', 'rb').read()))"]


@pytest.fixture(autouse=True)
def layered(fat):
    fat.env["FATSQSH_LAYERED"] = "1"


def commit(fat, note, data=NOISE):
    fat.tarball({"App/note": note, "App/data": data})
    return fat.built()


def own_size(answer):
    return os.path.getsize(answer.layers[-1])


def test_a_later_commit_stores_what_changed_and_the_stack_gets_no_deeper(fat):
    first, second, third = (commit(fat, note) for note in ("one", "two", "three"))
    assert first.layers[:-1] == second.layers[:-1] == third.layers[:-1]
    assert own_size(third) < LARGE / 20
    assert fat("run", "--strict", "--", *SHOW).stdout == f"three {LARGE}\n"
    image = fat.built("--no-layered").image
    assert read(image, "note") == "three"
    assert (unpack(image, fat.tmp_dir / "fat") / "opt/src/App/data").read_bytes() == NOISE


def test_each_branch_lies_on_the_commit_that_it_shares_most_with(fat, no_container):
    main = commit(fat, "main")
    branch = commit(fat, "branch", NOISE[::-1])
    assert branch.layers[-2] != main.layers[-2]
    assert commit(fat, "main again").layers[-2] == main.layers[-2]
    assert commit(fat, "branch again", NOISE[::-1]).layers[-2] == branch.layers[-2]


def test_a_wheel_keeps_its_bytecode_and_an_edit_in_the_job_takes_effect(fat):
    fat.recipe(None)
    modules = {f"app/m{number}.py": f"MARK = {number}" for number in range(5)}
    for mark in (1, 2):
        more = {**modules, "app/data": NOISE}
        fat.tarball({"note": str(mark), **dict([wheel("app", code=f"MARK = {mark}", more=more)])})
        answer = fat.built()
    stored = {path.name for path in unpack(answer.layers[-1], fat.tmp_dir / "top").rglob("*.py*")}
    assert {name.partition(".")[0] for name in stored} == {"__init__"}
    show = "python3 -c 'import app.m3; print(app.MARK, app.m3.MARK)'"
    path = "$(python3 -c 'import app.m3; print(app.m3.__file__)')"
    job = fat(
        "run",
        "--container-writable",
        "--",
        "sh",
        "-c",
        f"cd /; {show}; echo 'MARK = 9' >{path}; {show}",
    )
    assert job.stdout == "2 3\n2 9\n", job


def test_make_never_takes_an_old_product_for_a_fresh_one(fat):
    """The product is the same in both commits, so its old time must not come with it."""
    fat.recipe(
        '[install]\nfinish = ["touch -d @$(cat time) input", "touch -d @$(cat time)9 product"]'
    )
    files = {"Makefile": "product: input", "product": "same", "data": NOISE}
    for time in ("2", "300"):
        fat.tarball({**files, "input": time, "time": time})
        assert own_size(fat.built()) < 2 * LARGE
    assert fat("run", "--", "sh", "-c", "test /opt/src/product -nt /opt/src/input").code == 0


def test_rm_of_the_earlier_commit_leaves_the_later_one_whole_and_says_so(fat, no_container):
    first, second = commit(fat, "one"), commit(fat, "two")
    assert "other commits share those files" in fat.text("rm", first.key).stdout
    assert fat("run", "--strict", "--", "cat", "/note").stdout == "two"
    assert fat("verify", "--deep").damaged == 0
    assert fat("rm", second.key).code == 0
    assert not os.path.exists(second.layers[-2])


def test_a_damaged_earlier_commit_is_not_built_on(fat):
    first = commit(fat, "one")
    flip_a_byte(Path(first.layers[-2]))
    assert commit(fat, "two").layers[-2] != first.layers[-2]
    assert fat("run", "--strict", "--", "cat", "/note").stdout == "two"


def test_list_and_stats_show_what_sharing_saved_and_agree_with_du(fat, no_container):
    for note in ("one", "two", "three"):
        commit(fat, note)
    for command in ("list", "stats"):
        usage = fat(command).json
        du = subprocess.check_output(["du", "-sB1", fat.cache], text=True)
        assert usage["total"] == int(du.split()[0])
        assert 2 * LARGE < usage["saved_by_sharing"] < 3 * LARGE
        assert "sharing" in fat.text(command).stdout


@pytest.fixture
def checkout(fat):
    """The second commit of a checkout, in which files have gone, and changed type or mode."""
    files = {f"many/{number}": NOISE[number::200].hex() for number in range(200)}
    names = ["goes", "file/then", "directory", "mode", "link", "emptied/all"]
    checkout = Checkout(fat, {"App/note": "one", **files, **dict.fromkeys(names, "old")}).use()
    fat.built()
    changes = "rm -r goes file directory link emptied; chmod +x mode; ln -s mode link"
    subprocess.run(changes, shell=True, cwd=checkout.path, check=True)
    checkout.write({"App/note": "two", "file": "new", "directory/now": "new"})
    checkout.commit()
    return checkout


def tree_of_a_job(fat, *options, **env):
    job = fat("run", *options, "--", "python3", "-c", TREE, **env)
    assert job.code == 0, job
    return job.stdout


def test_a_checkouts_difference_gives_the_tree_of_a_whole_one(fat, checkout):
    whole = tree_of_a_job(fat, "--strict", f"--cache-dir={fat.tmp_dir}/fresh")
    assert "/link 0o120777" in whole
    assert tree_of_a_job(fat, "--strict") == whole
    assert own_size(fat("lookup")) < LARGE / 20
    assert not list(fat.cache.glob("sources/*"))
    fat.age(99)
    fat("prune")
    assert fat.files() == []
