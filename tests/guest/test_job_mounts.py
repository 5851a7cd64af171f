"""A fallback stays out of the job's mounts, and a job gets its source around them."""

import pytest

from tests.support.artifacts import changed_base, read, unpack
from tests.support.driver import NO_CACHE
from tests.support.marks import first_is_quick


def contents(directory):
    return {path.name: path.read_text() for path in directory.rglob("*") if path.is_file()}


@pytest.fixture
def checkout(fat):
    return fat.write("my checkout/note", "mine").parent


@pytest.mark.parametrize("suffix", ["", ":ro"])
def test_a_mount_over_the_source_wins(fat, runtime, checkout, suffix):
    mount = f"--mount={checkout}:/opt/src/App{suffix}"
    job = fat("run", NO_CACHE, mount, "--", "cat", "/note", "/opt/src/App/note")
    assert job.stdout == "onemine", job
    assert contents(checkout) == {"note": "mine"}


@pytest.mark.parametrize("command", ["rm -r App", "mv App Moved"])
def test_a_mount_outlasts_a_step_that_takes_its_path_away(fat, checkout, command):
    fat.recipe(f'[install]\nfinish = ["{command}"]')
    mounts = [f"--mount={checkout}:/opt/src/App", f"--mount={checkout}/note:/opt/src/top"]
    fat.tarball({"App/note": "one", "top": "two"})
    job = fat("run", NO_CACHE, *mounts, "--", "cat", "/opt/src/App/note", "/opt/src/top")
    assert job.stdout == "minemine", job
    assert contents(checkout) == {"note": "mine"}


def test_a_step_keeps_the_libraries_that_hooks_mount(fat, checkout):
    fat.recipe('[install]\nfinish = ["cat /usr/lib/libcuda.so.1 >/note"]')
    mount = f"--mount={checkout}/note:/usr/lib/libcuda.so.1:ro"
    assert fat("run", NO_CACHE, mount, "--", "cat", "/note").stdout == "mine"


def in_a_bare_container(fat, base, options, command):
    """Source the script as a user other than root, as Enroot's default is."""
    root = unpack(base, fat.tmp_dir / "root")
    script = fat.write("install.sh", fat("install-script").stdout)
    tarball = fat.env["FATSQSH_TARBALL"]
    words = ["bwrap", "--unshare-user", "--uid", "7", "--cap-drop", "ALL", "--bind", root, "/"]
    words += ["--dev", "/dev", "--bind", "/proc", "/proc", "--tmpfs", "/tmp"]
    words += ["--ro-bind", script, "/install.sh", "--ro-bind", tarball, tarball, *options]
    return fat.spawn(*words, "sh", "-c", f". /install.sh && {command}").wait()


def test_without_root_the_mounts_are_covered(fat, base, checkout):
    options = ["--bind", checkout, "/opt/src/App"]
    job = in_a_bare_container(fat, base, options, "cat /note /opt/src/App/note")
    assert job.stdout == "onemine", job
    assert contents(checkout) == {"note": "mine"}


def test_without_a_namespace_a_writable_mount_is_refused(fat, base, checkout):
    options = ["--disable-userns", "--bind", checkout, "/opt/src/App"]
    job = in_a_bare_container(fat, base, options, "true")
    assert job.code == 1
    assert "--container-remap-root" in job.stderr
    assert contents(checkout) == {"note": "mine"}


def test_without_a_namespace_or_a_writable_mount_it_installs(fat, base):
    job = in_a_bare_container(fat, base, ["--disable-userns"], "cat /note")
    assert job.stdout == "one", job


@pytest.mark.parametrize("flags", [["--strict"], [NO_CACHE]], ids=["hit", "fallback"])
def test_a_mount_within_a_source_in_tmp_wins(fat, runtime, checkout, flags):
    fat.tarball({"App/note": "one", "top": "two"})
    fat.recipe('[install]\nsource-dir = "/tmp/src"\nfinish = ["true"]')
    mount = f"--mount={checkout}:/tmp/src/App"
    job = fat("run", *flags, mount, "--", "cat", "/tmp/src/App/note", "/tmp/src/top")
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
