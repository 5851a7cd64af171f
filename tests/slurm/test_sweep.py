"""The research guide's sweep with submitit, whose Python is `fatsqsh enter`."""

import re
import shutil

import pytest

from tests.support import real
from tests.support.checkouts import Checkout
from tests.support.driver import REPOSITORY

TRAIN = """
def train(rate):
    open(f"runs/{rate}", "w").write(open("/note").read())
    return rate * 2
"""


@pytest.mark.stress
def test_the_sweep_of_the_guide(fat, cluster, installed):
    guide = (REPOSITORY / "docs/guides/research-checkout.md").read_text()
    sweep = re.search(r"```python\n(.*?)```", guide, re.DOTALL)[1]
    programs = fat.tmp_dir / "programs"  # the user may not reach build/
    for name in ("submitit", "cloudpickle"):
        shutil.copytree(real.programs() / name, programs / name)
    shutil.copy(real.programs() / "typing_extensions.py", programs)
    settings = f'mounts = ["{programs}"]\nenv = ["PYTHONPATH={programs}"]\n'
    files = {"App/note": "one", "train.py": TRAIN, "sweep.py": sweep, "fatsqsh.toml": settings}
    checkout = Checkout(fat, {**files, ".gitignore": "runs/\n__pycache__/\n"})
    runs = checkout.path / "runs"
    runs.mkdir()
    runs.chmod(0o777)
    fat.env |= {"FATSQSH_TARBALL": None, "SBATCH_PARTITION": "gpu", "PYTHONPATH": programs}
    done = fat.shell(f"cd checkout; {installed}/python sweep.py")
    assert done.stdout.endswith("[0.2, 0.02, 0.002]\n"), (
        done
    )  # submitit warns that there is no sacct
    assert [path.read_text() for path in runs.glob("0.*")] == ["one"] * 3
    assert fat("stats").builds == 1
