"""`--package` and `--requirements`, and the mistakes in saying what to install from."""

import pytest

import fatsqsh
from tests.support import artifacts
from tests.support.driver import NO_CACHE


@pytest.fixture
def no_source(fat):
    fat.env["FATSQSH_TARBALL"] = None
    fat.recipe(None)


@pytest.mark.parametrize("cache", ["--strict", NO_CACHE])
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
    assert "plan.requirement_files" not in imports()
    assert "plan.requirement_files" in imports("--package=left")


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
