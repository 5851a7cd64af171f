"""Files of settings, and the project that a call finds."""

import os
import sys

import pytest

from fatsqsh.core import context
from fatsqsh.core.options import SrunOptions
from fatsqsh.core.values import read_options
from tests.support.driver import QUICK

USER_FILE = ".config/fatsqsh/config.toml"
NO_REQUEST = {"FATSQSH_BASE": None, "FATSQSH_TARBALL": None, "FATSQSH_RECIPE": None}


def key_in(fat, directory, options="", **env):
    return fat.shell(f"cd {directory}; fatsqsh key {options}", **(NO_REQUEST | env))


def test_flag_variable_project_user_site(fat, monkeypatch):
    monkeypatch.setattr(sys, "prefix", str(fat.tmp_dir / "installation"))
    monkeypatch.chdir(fat.write("project/sub/file", "").parent)
    files = [
        "project/fatsqsh.toml",
        "project/pyproject.toml",
        USER_FILE,
        "installation/etc/fatsqsh.toml",
    ]
    for name in files:
        heading = "[tool.fatsqsh]\n" * name.endswith("pyproject.toml")
        fat.write(name, f'{heading}partition = "{name}"\nmounts = ["/{name}"]\nlayered = true')

    def read(environ, **given):
        with context.using(context.Context()) as call:
            call.environ = {"HOME": str(fat.tmp_dir), **environ}
            return read_options(SrunOptions, given)

    variable = {"FATSQSH_PARTITION": "variable", "FATSQSH_LAYERED": "0"}
    assert read(variable, builder_partition="flag").partition == "flag"
    assert (read(variable).partition, read(variable).layered) == ("variable", False)
    mounts = read({}, mount=["/flag"]).mount
    assert [mount.source[1:] for mount in mounts] == [*reversed(files), "flag"]
    assert [mount.is_optional for mount in mounts] == [True, False, False, False, False]
    assert read({}, no_config=True).partition is None
    for name in files:
        assert read({"FATSQSH_PARTITION": ""}).partition == name
        (fat.tmp_dir / name).unlink()


def test_the_nearest_project_upwards_is_the_source(fat, base):
    fat.write("app/sub/file", "")
    fat.write("app/sub/pyproject.toml", "[project]")
    fat.write("app/fatsqsh.toml", f'base = "{os.path.relpath(base, fat.tmp_dir / "app")}"\n{QUICK}')
    spelled_out = f"--no-config --source app --base {base} --recipe recipe.toml"
    assert key_in(fat, "app/sub").stdout == key_in(fat, ".", spelled_out).stdout != ""
    assert key_in(fat, ".", "--source app").stdout == key_in(fat, "app").stdout
    for beside in ("--tarball ../app.tar.gz", "--package six"):
        recipe = "--recipe ../recipe.toml" * ("tarball" in beside)
        alone = key_in(fat, "app", f"--no-config --base {base} {beside} {recipe}")
        assert key_in(fat, "app", beside).stdout == alone.stdout != ""


def test_a_missing_path_of_mounts_is_named_with_its_file(fat):
    path = fat.write(USER_FILE, 'mounts = ["/no/such/place:/data:rw"]')
    refused = fat("run", "--", "true")
    assert (refused.code, f"{path}: mounts: /no/such/place" in refused.stderr) == (2, True)


def test_no_layered_beats_the_hook_of_a_file(fat, small_base):
    fat.write(USER_FILE, 'launcher = "hook"')
    assert "/stubs/" in fat.built().image
    assert fat.built("--no-layered").image.startswith(f"{fat.cache}/fat-")


def test_the_recipe_of_a_pyproject_is_not_a_tarballs(fat):
    fat.recipe(None)
    before = fat("key").stdout
    fat.write("pyproject.toml", '[tool.fatsqsh.install]\nfinish = ["true"]')
    assert fat("key").stdout == before


def test_an_empty_source_stays_a_mistake_in_a_project(fat):
    fat.write("app/fatsqsh.toml", 'base = "ubuntu"\ntarball = "app.tar.gz"')
    for options, env in [("--tarball ''", {}), ("", {"FATSQSH_TARBALL": ""})]:
        refused = key_in(fat, "app", options, **env)
        assert (refused.code, "is empty" in refused.stderr) == (2, True), refused
    assert key_in(fat, "app", "--source .").code == 0


@pytest.mark.parametrize("options", ["", "--base ubuntu"])
def test_without_a_project_the_error_shows_two_lines_that_work(fat, options):
    refused = key_in(fat, ".", options)
    assert refused.code == 2
    fat.write("app/pyproject.toml", "\n".join(refused.stderr.splitlines()[1:]))
    assert key_in(fat, "app").code == 0


@pytest.mark.parametrize(
    "name, text, named",
    [
        (USER_FILE, 'cache_dir = "/x"', "unknown setting 'cache_dir'; did you mean 'cache-dir'?"),
        (USER_FILE, 'mount = ["/x"]', "did you mean 'mounts'?"),
        (USER_FILE, "lock-timeout = 5", "lock-timeout: '5' is not a duration"),
        (USER_FILE, 'layered = "no"', "layered must be true or false"),
        (USER_FILE, "mounts = [1]", "mounts must be a list of strings"),
        (USER_FILE, 'max-size = "lots"', "max-size: 'lots' is not a size"),
        (USER_FILE, "[install]", "belongs in a project's file"),
        (USER_FILE, "refresh = true", "pass --refresh"),
        (USER_FILE, "base =", "not valid TOML"),
        (USER_FILE, "# é".encode("latin-1"), "save it as UTF-8"),
        ("fatsqsh.toml", "gpus = 1", "an option of srun"),
        ("fatsqsh.toml", "[tool.fatsqsh]", "leave that line out"),
        ("fatsqsh.toml", "[instal]", "did you mean 'install'?"),
        ("fatsqsh.toml", "packages = []", "belongs under an [install]"),
        ("fatsqsh.toml", 'cache-dir = "/x"', "a project may not set 'cache-dir'"),
        ("fatsqsh.toml", 'builder-command = "sh"', "may not set 'builder-command'"),
        ("fatsqsh.toml", 'sbatch-arg = ["--wrap=id"]', "may not set 'sbatch-arg'"),
        ("pyproject.toml", '[tool.fatsqsh]\nbsae = "x"', "did you mean 'base'?"),
    ],
)
def test_a_mistake_names_the_file_and_the_key(fat, name, text, named):
    path = fat.write(name, text)
    refused = fat("lookup")
    assert refused.code == 2
    assert str(path) in refused.stderr
    assert named in refused.stderr
    assert fat("prune").code == (2 if name == USER_FILE else 0)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_as_windows_saves_it_and_what_doctor_says_of_it(fat, encoding):
    text = 'cache-dir = "~/of-$USER"\r\nmax-size = 5000\r\n[env]\r\nTOKEN = "hunter22"\r\n'
    path = fat.write(USER_FILE, text.encode(encoding))
    doctor = fat("doctor", "--work-dir", fat.work, FATSQSH_CACHE_DIR=None, USER="me")
    origins = {setting["name"]: setting["origin"] for setting in doctor.settings}
    assert origins["cache-dir"] == origins["max-size"] == origins["env"] == str(path)
    assert (origins["work-dir"], origins["base"]) == ("--work-dir", "FATSQSH_BASE")
    assert "hunter22" not in doctor.stdout
    assert [one.name for one in fat.tmp_dir.glob("of-*")] == ["of-me"]


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can make another user's file")
def test_another_users_file_in_an_open_directory_is_no_project(fat):
    planted = fat.write("open/fatsqsh.toml", 'base = "ubuntu"')
    planted.parent.chmod(0o1777)
    assert key_in(fat, "open").code == 0
    os.chown(planted, 61001, 61001)
    assert "no base given" in key_in(fat, "open").stderr


def test_the_help_explains_few_options_and_names_the_rest(fat):
    explained, _, tuning = fat.text("srun", "--help", COLUMNS=80).stdout.partition("Tuning")
    assert sum(line.startswith("│ --") for line in explained.splitlines()) <= 16
    assert "…" not in explained
    assert "--takeover-after" in tuning
    assert "Longest silence" in fat.text("srun", "--help-all", COLUMNS=200).stdout
