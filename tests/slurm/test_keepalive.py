"""An image stays in use for as long as a job may still start from it."""

import os
import shutil
import sys
from pathlib import Path

from fatsqsh.cache.bases import Imports
from fatsqsh.cache.directory import Cache
from fatsqsh.core.references import parse_base
from fatsqsh.slurm.keepalive import keep_in_use_with
from tests.support.driver import wait_until


def test_an_image_stays_in_use_while_srun_waits(fat, small_base, sandbox):
    key = fat.built().key
    waiting = f"""
import os
from fatsqsh.slurm.keepalive import keep_in_use
keep_in_use("{fat.cache}", "{key}", 0.05)
os.execvp("sleep", ["sleep", "600"])
"""
    call = fat.spawn(sys.executable, "-c", waiting)
    mark = fat.cache / "used" / key
    for _ in range(2):
        mark.unlink()
        wait_until(mark.exists)
    call.signal(9)
    sandbox.wait_until_empty()


def names_kept_by_srun(fat, *options):
    """The arguments of the process that keeps a mark fresh, which is a child of srun."""
    fat.fake("sbatch", "exit 1")
    fat.fake("scontrol", "exit 1")
    fat.fake("srun", "for pid in $(cat /proc/$$/task/*/children); do cat /proc/$pid/cmdline; done")
    return fat("srun", *options, "--", "true").stdout.split("\0")


def test_srun_keeps_a_fat_image_that_serves_as_a_base(fat, no_container):
    image = fat.built()
    fat.age(8)
    assert image.key in names_kept_by_srun(fat, "--base", image.image)
    fat("prune", "--max-size=1")
    assert Path(image.image).exists()


def test_srun_keeps_the_imported_base_that_it_falls_back_to(fat, base):
    name = "127.0.0.1:1/a/b:1"
    fat.cache.mkdir()
    slot = Imports(Cache(str(fat.cache)), parse_base(name), os.uname().machine).slot("sha256:1")
    slot.path.parent.mkdir(parents=True)
    shutil.copy(base, slot.path)
    assert slot.name in names_kept_by_srun(fat, "--base", name)


def test_an_image_stays_in_use_while_a_launcher_holds_its_result(fat, small_base):
    class Result:
        pass

    key = fat.built().key
    result = Result()
    keep_in_use_with(result, str(fat.cache), key, 0.05)
    mark = fat.cache / "used" / key
    mark.unlink()
    wait_until(mark.exists)
