"""Which code a job had: `list --job`, `show --job`, and what `pin` and `--key` refuse."""

import subprocess

import pytest

from tests.support.checkouts import Checkout


@pytest.fixture
def checkout(fat):
    return Checkout(fat, {"App/note": "one", "gone": "", "sub/train.py": "1\n", "bin": b"\0"}).use(
        live=None
    )


def head(checkout):
    return subprocess.check_output(
        ["git", "rev-parse", "HEAD"], cwd=checkout.path, text=True
    ).strip()


def end_jobs(fat):
    for lease in fat.cache.glob("used/*.lease.*"):
        lease.unlink()


def files_of(directory):
    paths = [path for path in directory.rglob("*") if ".git" not in path.parts and path.is_file()]
    return {
        str(path.relative_to(directory)): (path.read_bytes(), path.stat().st_mode) for path in paths
    }


@pytest.mark.parametrize("how", ["--live", "--no-live"])
def test_the_commit_and_the_patch_give_a_jobs_code_again(fat, checkout, how):
    commit = head(checkout)
    fat("run", how, "--", "true", SLURM_JOB_ID=6)
    checkout.write({"sub/train.py": "2\r\n", "new é.py": "no newline", "bin": b"\0\xff"})
    (checkout.path / "new é.py").chmod(0o755)
    (checkout.path / "gone").unlink()
    then = files_of(checkout.path)
    index = (checkout.path / ".git/index").read_bytes()
    key = fat("run", how, "--", "sh", "-c", "echo $FATSQSH_KEY", SLURM_JOB_ID=7).stdout.strip()
    assert index == (checkout.path / ".git/index").read_bytes()
    checkout.write({"sub/train.py": "3\n"})
    checkout.commit()

    assert [(use["commit"], use["dirty"]) for use in fat("list", "--job=7").jobs] == [
        (commit, True)
    ]
    assert f"{commit[:12]} + changes" in fat.text("list", "--job=7").stdout
    assert (fat("show", "--job=7").commit, fat("show", "--job=6").dirty) == (commit, False)
    assert fat.text("show", "--job=6", "--patch").stdout == ""
    script = f"git clone -q checkout then; cd then; git checkout -q {commit}"
    assert fat.shell(f"{script}; fatsqsh show --job 7 --patch | git apply").code == 0
    assert files_of(fat.tmp_dir / "then") == then

    assert fat("show", key).commit == (None if how == "--live" else commit)
    assert {path.stat().st_mode & 0o777 for path in fat.cache.glob("patches/*")} == {0o600}
    end_jobs(fat)
    fat("rm", key)
    assert "are gone" in fat("show", "--job=7", "--patch").stderr


def test_a_patch_names_the_results_that_it_leaves_out_and_outlasts_its_image(fat, checkout):
    checkout.write({"model.pt": bytes(1 << 20), "slurm-5.out": "", "sub/train.py": "2\n"})
    fat("run", "--", "true", SLURM_JOB_ID=7)
    end_jobs(fat)
    fat.age(8)
    fat("prune")
    shown = fat.text("show", "--job=7", "--patch")
    assert "'model.pt'" in shown.stderr
    patch = shown.stdout
    assert patch.startswith(
        "Left out, as untracked and large: 'model.pt'\ndiff --git a/sub/train.py"
    )
    assert "slurm-5" not in patch
    fat.age(31, "*.patch")
    fat("prune")
    assert fat.files() == []


def test_a_live_entry_is_not_taken_for_frozen_code(fat, checkout):
    key = fat.built("--live", "--layered").key
    fat.env["FATSQSH_SOURCE"] = None
    checkout.write({"fatsqsh.toml": ""})
    for line in (f"pin {key}", f"run --key {key} -- true", f"lookup --key {key}"):
        refused = fat.shell(f"cd checkout; fatsqsh {line}")
        assert refused.code == 2
        assert "To freeze the code, run `fatsqsh submit`" in refused.stderr
    assert fat("list").pins == []
    assert fat("pin", key, "--live").pinned
    assert fat("run", f"--key={key}", "--source=checkout", "--", "cat", "/note").stdout == "one"
