"""What to install from, other than a tarball: checkouts, packages alone, and a store's header."""

import json
import os
import shutil
import tempfile
import time
from pathlib import Path

import pytest

import fatsqsh
from tests.support import artifacts
from tests.support.agreement import DESCRIBE
from tests.support.checkouts import Checkout
from tests.support.projects import BACKEND, static_project
from tests.support.web import web_server

FILES = {"App/note": "one", "lines.txt": "a\nb\n", ".gitignore": "*.log\nbuild/\n"}
NO_CACHE = "--cache-dir=/proc/none"


@pytest.fixture
def checkout(fat):
    return Checkout(fat, FILES).use()


@pytest.fixture
def no_source(fat):
    fat.env["FATSQSH_TARBALL"] = None
    fat.recipe(None)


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


@pytest.mark.stress
def test_a_project_and_packages_are_the_same_on_a_hit_and_on_a_fallback(fat, web):
    web.put(*BACKEND)
    fat.recipe(None)
    files = static_project(".", requires=["left"]) | FILES | {"requirements.txt": "absent"}
    checkout = Checkout(fat, files).use()
    checkout.write({"secret.log": "", "run.sh": "", "é " + "long" * 40: ""})
    (checkout.path / "run.sh").chmod(0o700)
    (checkout.path / "link").symlink_to("App/note")
    words = ["--package=extra", "--", "python3", "-B", "-c", DESCRIBE, "."]
    hit = fat("run", "--strict", *words)
    assert hit.code == 0, hit
    assert fat("run", NO_CACHE, *words).json == hit.json
    assert {"app", "left", "extra"} <= dict(hit.packages).keys()
    assert "App/note" in hit.files
    assert "secret.log" not in hit.files


def test_what_is_built_is_what_the_key_stands_for(fat, checkout):
    build = fat.paused("open.*claim", "build")
    checkout.write({"App/note": "two"})
    assert artifacts.read(build.resume().image, "note") == "one"


def test_a_change_before_the_snapshot_is_taken_builds_nothing(fat, checkout):
    build = fat.paused("open.*tmp/file", "build")
    checkout.write({"App/note": "two"})
    assert build.resume().cause == "changed"
    assert fat("list").snapshots == []


def test_a_log_that_grows_in_the_checkout_does_not_stop_the_build(fat, checkout):
    checkout.write({"job.txt": "begun"})
    build = fat.paused("open.*tmp/file", "build")
    checkout.write({"job.txt": "begun, and more"})
    assert artifacts.read(build.resume().image, "opt/src/job.txt") == "begun"


def test_a_snapshot_is_listed_leased_and_pruned_and_a_hit_makes_none(fat, checkout):
    key = fat.built().key
    (snapshot,) = fat("list").snapshots
    assert "checkout/" in fat.text("list").stdout
    fat("lease", key, "--job=7", "--cluster=elsewhere")
    fat.age(days=10)
    assert {item["kind"] for item in fat("prune").spared} == {"image", "source"}
    for lease in fat.cache.glob("used/*.lease.*"):
        lease.unlink()
    assert fat("lookup").status == "hit"
    assert [item["name"] for item in fat("prune").removed] == [f"source-{key}"]
    for command in ("build", "lookup", "install-script"):
        fat(command)
    assert not Path(snapshot["path"]).exists()


def test_the_install_script_finds_the_snapshot_or_else_the_directory(fat, checkout):
    fat.write("script/install.sh", fat("install-script").stdout)
    checkout.write({"App/note": "two", "a.log": ""})
    fat.recipe("[install]\nfinish = ['true']")
    job = ["--mount=script:/script", "--", "sh", "-c", ". /script/install.sh; cat /note"]
    for mount, note in ((fat.cache, "one"), (checkout.path, "two")):
        done = fat("run", "--source=", "--tarball=app.tar.gz", f"--mount={mount}", *job)
        assert done.stdout == note, done


@pytest.mark.parametrize("cache", ["--strict", NO_CACHE])
@pytest.mark.sampled
def test_packages_alone_run_a_file_of_the_callers_directory(fat, web, no_source, cache):
    fat.write("lists/all.txt", "-r more.txt\n-c limits.txt")
    fat.write("lists/more.txt", "right  # the older one")
    fat.write("lists/limits.txt", "right<2")
    fat.write(
        "train.py",
        "import left, importlib.metadata as m; print(m.version('right'), file=open('out', 'w'))",
    )
    options = ["--package", "left; os_name != '$(false)'", "--requirements=lists/all.txt"]
    done = fat("run", cache, *options, "--", "python3", "train.py")
    assert done.code == 0, done
    assert (fat.tmp_dir / "out").read_text() == "1.0\n"


def test_lookup_loads_the_reader_of_requirements_only_for_packages(fat):
    def imports(*words):
        return fat("lookup", *words, PYTHONPROFILEIMPORTTIME=1).stderr

    fat.built()
    assert "portable.requirements" not in imports()
    assert "portable.requirements" in imports("--package=left")


def test_a_recipe_may_need_no_source(fat, no_source):
    fat.recipe('[install]\nneeds-source = false\nfinish = ["printf one >/note"]')
    assert artifacts.read(fat.built().image, "note") == "one"


def test_requirements_count_by_their_lines_and_not_their_path(fat):
    def key(**options):
        return fatsqsh.key(base="ubuntu", **options)

    nested = fat.write("a/nested.txt", "left # why")
    file = fat.write("a/all.txt", "-r nested.txt")
    assert key(requirements=[file]) == key(package="left")
    nested.write_text("left==1")
    assert key(requirements=[file]) != key(package="left")


@pytest.mark.parametrize(
    "options, lines, message",
    [
        ({}, "", "no tarball given"),
        ({"source": "checkout", "tarball": "a.tgz"}, "", "exclude each other"),
        ({"source": "absent"}, "", "is not a directory"),
        ({"source": "checkout", "max_members": 2}, "", "more than 2 files"),
        ({"package": "left right"}, "", "is not a requirement"),
        ({"package": "--pre"}, "", "is not a requirement"),
        ({"package": "left", "tarball_id": "a"}, "", "no tarball given"),
        ({"requirements": "absent.txt"}, "", "does not exist"),
        ({"requirements": "r.txt"}, "# nothing", "names no package"),
        ({"requirements": "r.txt"}, "-r r.txt", "includes itself"),
        ({"requirements": "r.txt"}, "-c gone.txt", "gone.txt' of /.*r.txt"),
        ({"requirements": "r.txt"}, "-e .", r"'--editable \.' of /.*r.txt .* no source"),
        ({"requirements": "r.txt", "source": "checkout"}, "./build", "not in the source"),
    ],
)
def test_a_mistake_is_a_usage_error(fat, checkout, monkeypatch, options, lines, message):
    fat.write("r.txt", lines)
    monkeypatch.chdir(fat.tmp_dir)
    with pytest.raises(fatsqsh.UsageError, match=message):
        fatsqsh.key(base="ubuntu", **options)


def test_show_lists_the_layers_and_explain_names_the_step(fat, checkout):
    steps = '[[step]]\nrun = ["true"]\n[[step]]\nrun = ["echo {}"]'
    fat.recipe(steps.format("one"))
    key = fat.built().key
    assert fat.text("show", key).stdout.split("LAYER OF")[1].count("built") == 2
    fat.recipe(steps.format("two"))
    moved = checkout.path.rename(fat.tmp_dir / "moved")
    differences = fat("explain", f"--source={moved}").nearest["differences"]
    assert [difference["name"] for difference in differences] == ["recipe step 2 run"]


@pytest.mark.stress
def test_the_header_reaches_its_origin_alone_and_is_never_printed(fat, web):
    token = "a-secret-token"
    fat.env["FATSQSH_TARBALL_HEADER"] = f"Authorization: Bearer {token}"
    fat.env["FATSQSH_TARBALL"] = f"{web.url}/app.tgz"
    with web_server(fat.tmp_dir / "store") as store:
        target = store.put("app.tgz", {"App/note": "one"})

        def redirect(handler):
            handler.send_response(302)
            handler.send_header("Location", target)
            handler.send_header("Content-Length", "0")
            handler.end_headers()

        web.tricks["app.tgz"] = redirect
        calls = [fat("lookup"), fat("install-script"), fat.built(), fat("build")]
        assert fat("run", NO_CACHE, "--", "cat", "/note").stdout == "one"
        web.tricks["app.tgz"] = lambda handler: handler.send_error(403, f"not {token}")
        calls += [fat("build", "--refresh"), fat("run", NO_CACHE, "--", "true")]
    assert {headers["Authorization"] for headers in web.asked_for("app")} == {f"Bearer {token}"}
    assert {headers.get("Authorization") for headers in store.asked_for("app")} == {None}
    assert token not in json.dumps([[call.stdout, call.stderr] for call in calls])


def test_a_malformed_header_is_refused_and_not_quoted(fat):
    refused = fat("build", FATSQSH_TARBALL_HEADER="Bearer a-secret-token")
    assert refused.code == 2
    assert "a-secret-token" not in refused.stdout + refused.stderr
