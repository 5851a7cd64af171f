"""What a job sees of the host without asking, and the checkout that is live by default."""

import pytest

from tests.support.bases import use_base
from tests.support.checkouts import Checkout
from tests.support.driver import NO_CACHE, QUICK

pytestmark = pytest.mark.on_disk  # /tmp has no files of the image, and takes any write
FROZEN = "the job gets a frozen, read-only copy of the checkout"


def sh(fat, script, *options, cwd=".", **env):
    line = f'cd {cwd}; exec fatsqsh run "$@" -- sh -ec "$SCRIPT"'
    return fat.spawn("bash", "-c", line, "bash", *options, SCRIPT=script, **env).wait()


@pytest.fixture
def project(fat):
    fat.env |= {"FATSQSH_TARBALL": None, "FATSQSH_RECIPE": None}
    fat.env["HOME"] = fat.write("home/.keep", "").parent
    return Checkout(fat, {"App/note": "one", "fatsqsh.toml": QUICK})


def test_nothing_covers_a_file_of_the_image(fat, base, project, runtime):
    home = fat.env["HOME"]
    beside = fat.write("beside/mine", "mine").parent
    (project.path / "data").symlink_to(beside)
    theirs = [f".{directory}/theirs" for directory in (home, project.path, beside)]
    use_base(fat, base, "".join(f"mkdir -p {path}; echo 1 >{path}/file\n" for path in theirs))
    read = " ".join(f"{path[1:]}/file" for path in theirs)
    job = sh(fat, f"cat {read}; pwd; echo saved | cat >~/result; ls App", cwd="checkout")
    assert job.stdout == "1\n1\n1\n/opt/src\nnote\n", job
    assert (home / "result").read_text() == "saved\n"
    assert f"the image has files in {home}, so yours are in /host{home}" in job.stderr
    assert f"not mounting {beside}" in job.stderr


def test_a_tarball_starts_in_the_image_and_sees_the_directory_by_both_its_names(fat):
    real = fat.write("real/workspace/file", "").parent
    (fat.tmp_dir / "link").symlink_to("real")
    script = f"pwd; touch {fat.tmp_dir}/link/workspace/a {real}/b; touch results.xml"
    job = sh(fat, script, cwd="link/workspace", HOME="/nonexistent")
    assert (job.code, job.stdout) == (1, "/\n")
    assert "results.xml': Read-only file system" in job.stderr
    assert sorted(path.name for path in real.iterdir()) == ["a", "b", "file"]


def test_the_users_profile_is_not_read_and_the_images_is(fat, base, runtime):
    use_base(fat, base, "echo 'export WHOSE=image' >root/.profile")
    fat.write(".profile", "export WHOSE=user")
    assert sh(fat, "echo $WHOSE $HOME").stdout == f"image {fat.tmp_dir}\n"


@pytest.mark.parametrize("how", ["--live", "--no-live"])
def test_links_of_every_kind_lead_somewhere(fat, project, how):
    for name in ("absolute", "relative", "ignored", "within", "last"):
        fat.write(f"sets/{name}/file", f"{name} ")
    sets = fat.tmp_dir / "sets"
    project.write({".gitignore": "ignored\ndata/\n", "data/file": "plain"})
    (fat.env["HOME"] / "hop").symlink_to(sets)
    links = {
        "absolute": sets / "absolute",
        "App/relative": "../../sets/relative",
        "ignored": sets / "ignored",
        "data/within": sets / "within",
        "chain": fat.env["HOME"] / "hop/last",
        "inner": "data",
    }
    for name, end in {**links, "dangling": "/no/such/place", "system": "/usr/lib"}.items():
        (project.path / name).symlink_to(end)
    job = sh(fat, "cat " + " ".join(f"{name}/file" for name in links), how, cwd="checkout")
    assert job.stdout == "absolute relative ignored within last plain", job
    assert "not mounting" not in job.stderr
    assert sh(fat, "cat absolute/file", how, "--no-mount-data", cwd="checkout").code == 1


def test_a_frozen_copy_gets_the_data_directories_and_no_old_code(fat, project):
    ignored = {
        "data/set": "",
        "App/outputs/earlier": "",
        "App/__pycache__/old.pyc": "",
        "build/old.so": "",
        "environment/pyvenv.cfg": "",
        "generated/__init__.py": "",
    }
    patterns = "data/\noutputs/\n__pycache__/\nbuild/\nenvironment/\ngenerated/\n"
    project.write({".gitignore": patterns, "logs/.gitkeep": "", **ignored})
    (project.path / "empty").mkdir()
    key = fat("build", "--source", project.path, "--layered").key
    project.write({"App/note": "two"})
    job = sh(fat, "echo * App/*; cat App/note; touch logs/a App/outputs/b", f"--key={key}")
    assert job.stdout == "App data fatsqsh.toml logs App/note App/outputs\none", job
    assert (project.path / "logs/a").exists()
    assert (project.path / "App/outputs/b").exists()
    assert sh(fat, "pwd", "--no-live", cwd="checkout/empty").stdout == "/opt/src/empty\n"
    assert sh(fat, "pwd", f"--key={key}", cwd="checkout/App").stdout == "/opt/src/App\n"
    project.write({"later/train.py": "print('today')"})
    later = sh(fat, "python3 train.py", f"--key={key}", cwd="checkout/later")
    assert (later.stdout, "/opt/src/later" in later.stderr) == ("", True)


def test_a_key_gets_the_data_of_the_callers_own_clone(fat, project):
    project.write({".gitignore": "data/", "data/whose": "first"})
    project.commit()
    key = fat("build", "--source", project.path, "--layered").key
    project.git("clone", ".", "../clone")
    fat.write("clone/data/whose", "clone")
    Checkout(fat, {"fatsqsh.toml": "", ".gitignore": "data/", "data/whose": "other"}, "other")
    for directory, whose in {"clone": "clone", "other": "first", ".": "first"}.items():
        assert sh(fat, "cat data/whose", f"--key={key}", cwd=directory).stdout == whose


def test_by_default_a_checkout_is_live_and_layered(fat, project):
    assert sh(fat, "pwd; touch ../result", cwd="checkout/App").stdout == f"{project.path}/App\n"
    assert (project.path / "result").exists()
    from_outside = sh(fat, "cat App/note", "--source=checkout")
    assert (from_outside.stdout, from_outside.stderr) == ("one", "")
    assert not list(fat.cache.glob("fat-*"))
    sh(fat, "true", "--no-layered", cwd="checkout")
    assert list(fat.cache.glob("fat-*"))


@pytest.mark.parametrize("cache", ["--strict", NO_CACHE])
def test_an_install_that_cannot_be_live_gives_the_frozen_copy(fat, project, cache):
    project.write({"fatsqsh.toml": '[install]\nfinish = ["echo made >App/table.bin"]'})
    job = sh(fat, "pwd; cat table.bin", cache, cwd="checkout/App")
    assert job.stdout == "/opt/src/App\nmade\n", job
    assert f"{FROZEN}, because a mount would hide" in job.stderr
    refused = sh(fat, "true", cache, "--live", cwd="checkout")
    assert (refused.code > 0, "App/table.bin" in refused.stderr) == (True, True)
    if cache == "--strict":
        again = sh(fat, "true", cwd="checkout")
        assert (again.code, FROZEN in again.stderr, "building" in again.stderr) == (0, True, False)


def test_a_source_dir_that_cannot_be_mounted_gives_the_frozen_copy(fat, project):
    project.write({"fatsqsh.toml": QUICK + 'source-dir = "/tmp"'})
    job = sh(fat, "pwd; cat App/note", cwd="checkout")
    assert (job.stdout, FROZEN in job.stderr) == ("/tmp\none", True), job
    assert sh(fat, "true", "--live", cwd="checkout").code == 2


def test_variables_beat_the_recipes_and_a_missing_tmpdir_is_replaced(fat):
    fat.recipe(QUICK + '[job-env]\nA = "recipe"\nB = "recipe"')
    hostile = "$(id) `id` ' \"\n;"
    job = sh(fat, 'printf "%s|" "$A" "$B"', f"--env=A={hostile}")
    assert job.stdout == f"{hostile}|recipe|"
    job = fat.text("enter", "--", "sh", "-c", "echo $TMPDIR", TMPDIR="/raid/job-7")
    assert job.stdout == "/tmp\n", job
