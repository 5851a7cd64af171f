"""A checkout's key counts its files as they are, also where git would miss a change."""

import os
import shutil
import tempfile
import time
from pathlib import Path

import pytest

import fatsqsh
from tests.support.accounts import USERS, as_user
from tests.support.checkouts import Checkout
from tests.support.marks import first_is_quick


def key_of(directory, **options):
    return fatsqsh.key(base="ubuntu", source=directory, **options)


def key_without_git(directory):
    """The key of the same files, each of which then has to be read."""
    with tempfile.TemporaryDirectory() as elsewhere:
        copy = Path(elsewhere, "copy")
        shutil.copytree(directory, copy, symlinks=True, ignore=shutil.ignore_patterns(".git"))
        return key_of(copy)


def settle(checkout):
    """git reads a file that is as young as its index, so these are made older."""
    for path in checkout.path.rglob("*"):
        if ".git" not in path.parts:
            os.utime(path, (time.time() - 60,) * 2, follow_symlinks=False)
    checkout.git("update-index", "-q", "--refresh")


def replace_directory_by_link(path):
    (path / "App").rename(path / "Moved")
    (path / "App").symlink_to("Moved")


CHANGES = {
    "content": lambda path: (path / "App/note").write_text("two"),
    "run bit": lambda path: (path / "App/note").chmod(0o755),
    "name": lambda path: (path / "App/note").rename(path / "App/other"),
    "removal": lambda path: (path / "App/note").unlink(),
    "odd name": lambda path: (path / os.fsdecode(b'-a\r\n\t"\xff')).write_text(""),
    "link": replace_directory_by_link,
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_counts_whether_or_not_it_is_staged_or_committed(checkout, change):
    before = key_of(checkout.path)
    CHANGES[change](checkout.path)
    after = key_of(checkout.path)
    assert after != before
    assert after == key_without_git(checkout.path)
    checkout.git("add", "--all")
    assert key_of(checkout.path) == after
    checkout.commit()
    settle(checkout)
    assert key_of(checkout.path) == after


def test_ignored_files_job_output_and_our_own_cache_do_not_count(checkout):
    before = key_of(checkout.path)
    checkout.write({"a.log": "", "build/a": "", "slurm-7.out": "", "fat[1]/used/a": ""})
    assert key_of(checkout.path, cache_dir=checkout.path / "fat[1]") == before


@pytest.mark.parametrize("directory", ["App", "build"])
def test_a_subdirectory_counts_alone_and_an_ignored_one_whole(checkout, directory):
    checkout.write({"build/a.log": "kept"})
    settle(checkout)
    checkout.write({"App/note": "two"})
    assert key_of(checkout.path / directory) == key_without_git(checkout.path / directory)


@pytest.mark.parametrize(
    "attributes, setting",
    [
        ("*.txt filter=upper", "false"),
        ("*.txt eol=crlf", "false"),
        ("* text=auto", "true"),
        ("", "true"),
    ],
)
def test_files_count_as_they_are_and_not_as_git_stores_them(checkout, attributes, setting):
    checkout.git("config", "filter.upper.smudge", "tr a-z A-Z")
    checkout.git("config", "filter.upper.clean", "tr A-Z a-z")
    checkout.git("config", "core.autocrlf", setting)
    checkout.write({".gitattributes": attributes})
    (checkout.path / "lines.txt").unlink()
    checkout.git("checkout", "lines.txt")
    settle(checkout)
    assert (checkout.path / "lines.txt").read_bytes() != b"a\nb\n"
    assert key_of(checkout.path) == key_without_git(checkout.path)


@pytest.mark.parametrize("flag", ["--assume-unchanged", "--skip-worktree"])
def test_a_change_that_git_is_told_to_overlook_counts(checkout, flag):
    checkout.git("update-index", flag, "App/note")
    checkout.git("config", "core.fileMode", "false")
    checkout.write({"App/note": "two"})
    (checkout.path / "lines.txt").chmod(0o755)
    assert key_of(checkout.path) == key_without_git(checkout.path)


def test_submodules_and_nested_repositories_count_by_their_own_rules(fat, checkout):
    library = Checkout(fat, {"code": "one", ".gitignore": "*.o"}, "library")
    checkout.git("submodule", "add", library.path, "library")
    checkout.commit()
    checkout.git("clone", library.path, "nested")
    checkout.write({"library/code": "two"})
    expected = key_without_git(checkout.path)
    checkout.write({"library/a.o": "", "nested/a.o": ""})
    assert key_of(checkout.path) == expected


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can give files to another user")
def test_another_users_checkout_has_the_same_key_and_its_programs_are_not_run(fat, checkout):
    before = key_of(checkout.path)
    trace = fat.tmp_dir / "trace"
    checkout.write({".git/info/attributes": "* filter=mine"})
    checkout.git("config", "filter.mine.clean", f"touch {trace}; cat")
    checkout.git("config", "core.fsmonitor", f"touch {trace}")
    os.utime(checkout.path / ".git/index", (1, 1))
    for path in (checkout.path, checkout.path / ".git"):
        os.chown(path, 4321, 4321)
    assert key_of(checkout.path) == before
    assert not trace.exists()


@pytest.mark.parametrize("change", ["a new file", "a renamed directory"])
def test_a_name_that_differs_only_in_case_counts(checkout, change):
    checkout.git("config", "core.ignoreCase", "true")
    before = key_of(checkout.path)
    if change == "a new file":
        checkout.write({"pkg/B.py": "upper"})
    else:
        (checkout.path / "pkg").rename(checkout.path / "Pkg")
    assert key_of(checkout.path) == key_without_git(checkout.path) != before


@pytest.mark.parametrize(
    "directory, mode", first_is_quick([("pkg", 0o644), ("pkg", 0o311), ("new", 0o644)])
)
def test_a_directory_that_cannot_be_searched_is_named(fat, users, checkout, directory, mode):
    checkout.write({f"{directory}/b.py": "edited"})
    fat.spawn("chown", "-R", USERS["first"], checkout.path).wait()
    (checkout.path / directory).chmod(mode)
    answer = fat("key", prefix=as_user("first"))
    assert answer.code == 2, answer
    assert f"cannot read {checkout.path}/{directory}" in answer.stderr
