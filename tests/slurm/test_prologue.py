"""The prologue of a job script gives an image, even where fatsqsh is missing or crashes."""

import re

import pytest

from tests.support.driver import REPOSITORY
from tests.support.marks import first_is_quick

PROLOGUE = f"""set -eu
. {REPOSITORY}/scripts/slurm/prologue.sh
echo "$SKIP_INSTALL $FATSQSH_IMAGE ${{#FATSQSH_SCRIPT}}"
"""


@pytest.mark.parametrize("shell", first_is_quick(["bash", "sh"]))
def test_the_prologue(fat, shell):
    fat.env["FATSQSH_CACHE_DIR"] = fat.tmp_dir / "my cache"
    assert fat.shell(PROLOGUE, shell, FATSQSH_PROLOGUE="lookup").stdout.startswith("0 ")
    assert re.fullmatch(r"1 .*/my cache/fat-\w+\.sqsh \d{3}\n", fat.shell(PROLOGUE, shell).stdout)
    assert fat.shell(PROLOGUE, shell, FATSQSH_PROFILE="none").code == 2
    assert fat.shell(PROLOGUE, shell, FATSQSH_BASE="/none.sqsh", FATSQSH_STRICT=1).code == 1


PROLOGUE = f"""set -eu
. {REPOSITORY}/scripts/slurm/prologue.sh
echo "$SKIP_INSTALL $FATSQSH_IMAGE ${{#FATSQSH_SCRIPT}}"
"""


@pytest.mark.parametrize(
    "crash", [None, "exit 1", "exit 2", "exit 0", "echo export FATSQSH_IMAGE=/ha; kill -9 $$"]
)
def test_the_prologue_without_a_working_fatsqsh(fat, crash):
    fat.env |= {"PATH": "/usr/bin:/bin", "SKIP_INSTALL": 1}
    if crash:
        fat.fake("fatsqsh", crash)
    bases = {
        "my base.sqsh": f"{fat.tmp_dir}/my base.sqsh",
        "docker://r.example/a/b:1": "r.example#a/b:1",
        "a/b:1": "a/b:1",
        "h:5#a/b": "h:5#a/b",
        "a:1.2": "a:1.2",
    }
    for base, image in bases.items():
        done = fat.shell(f"set -o pipefail; {PROLOGUE}", FATSQSH_BASE=base)
        assert done.stdout == f"0 {image} 0\n"
