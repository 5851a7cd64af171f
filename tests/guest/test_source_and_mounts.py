"""A job gets its source around its own mounts, and a build sees only its own files."""

import pytest

from tests.support.artifacts import changed_base, read, unpack
from tests.support.driver import NO_CACHE
from tests.support.marks import first_is_quick


def contents(directory):
    return {path.name: path.read_text() for path in directory.rglob("*") if path.is_file()}


@pytest.fixture
def checkout(fat):
    return fat.write("my checkout/note", "mine").parent


def test_a_fallback_stays_out_of_a_mount_over_the_source(fat, runtime, checkout):
    fat.recipe('[install]\nfinish = ["cat App/note >/note; rm -r App"]')
    mount = f"--mount={checkout}:/opt/src/App"
    job = fat("run", NO_CACHE, mount, "--", "cat", "/note", "/opt/src/App/note")
    assert job.stdout == "onemine", job
    assert contents(checkout) == {"note": "mine"}


@pytest.mark.parametrize("source_dir", ["/tmp", "/tmp/src", "/tmp/my $ource"])
def test_a_mount_within_a_source_in_tmp_wins(fat, runtime, checkout, source_dir):
    fat.tarball({"deep/App/note": "one", "deep/App/more": "", "deep/top": "two"})
    fat.recipe(f'[install]\nsource-dir = "{source_dir}"\nfinish = ["true"]')
    mount = f"--mount={checkout}:{source_dir}/deep/App"
    job = fat("run", mount, "--", "cat", f"{source_dir}/deep/App/note", f"{source_dir}/deep/top")
    assert job.stdout == "minetwo", job
    assert contents(checkout) == {"note": "mine"}


def test_a_hosts_directory_on_tmp_gets_no_files(fat, checkout):
    fat.recipe('[install]\nsource-dir = "/tmp"\nfinish = ["true"]')
    root = unpack(fat.built().image, fat.tmp_dir / "root")
    container = ["bwrap", "--unshare-user", "--uid", "0", "--cap-add", "ALL", "--bind", root, "/"]
    container += ["--dev", "/dev", "--bind", "/proc", "/proc", "--bind", checkout, "/tmp"]
    fat.write("root/install.sh", fat("install-script").stdout)
    command = ["sh", "-c", ". /install.sh && cat /tmp/App/note"]
    job = fat.spawn(*container, *command, SKIP_INSTALL=1).wait()
    assert job.stdout == "one", job
    assert contents(checkout) == {"note": "mine"}


def test_a_fallback_replaces_the_source_that_its_base_has_in_tmp(fat, runtime):
    fat.recipe('[install]\nsource-dir = "/tmp/src"\nfinish = ["true"]')
    first = fat.built().image
    fat.tarball({"App/new": "two"}, "second.tar.gz")
    job = fat("run", NO_CACHE, "--base", first, "--", "ls", "/tmp/src/App")
    assert job.stdout == "new\n", job


def test_paths_with_spaces_can_be_mounted(fat, runtime, checkout):
    mount = f"--mount={checkout}:/my files/a\\b"
    job = fat("run", mount, "--", "cat", "/my files/a\\b/note")
    assert job.stdout == "mine", job


@pytest.mark.parametrize(
    "place", first_is_quick(["$UV_CACHE_DIR", "/tmp/cache", "/tmp/.fatsqsh/tree/App"])
)
def test_a_check_sees_only_what_is_published(fat, place):
    fat.recipe(f"""[install]
        finish = ["mkdir -p {place}; ln -s {place} /linked; test -d /linked"]
        check = ["test -d /linked"]""")
    assert "step check" in fat.fallback("recipe").reason


def test_what_the_shell_writes_as_it_starts_is_not_baked(fat, base, tmp_dir, runtime):
    script = """echo 'echo >/checked-on-this-host || :' >etc/start-up
        echo '. /etc/start-up' >>etc/profile
        echo BASH_ENV=/etc/start-up >etc/environment"""
    fat.recipe("[install]\nfinish = [\"bash -c 'cat App/note' >/note\"]")
    image = fat.built("--base", changed_base(base, tmp_dir / "ngc.sqsh", script)).image
    assert read(image, "note") == "one"
    assert read(image, "checked-on-this-host") is None


def test_a_python_without_ctypes_still_builds(fat, base, tmp_dir):
    changed = changed_base(base, tmp_dir / "b.sqsh", "rm -r usr/lib/python3*/ctypes")
    assert read(fat.built("--base", changed).image, "note") == "one"
