"""A work directory is removed, and what a killed call leaves of one never stops a later call."""

import os
import subprocess
import sys

from fatsqsh.container.workdir import work_directory
from tests.support.driver import wait_until

MAKE_LEFTOVER = """
import os, sys
from fatsqsh.container.workdir import work_directory

with work_directory(sys.argv[1]) as work:
    os.chdir(work)
    os.symlink(sys.argv[2], "link")
    for level in range(3000):
        os.mkdir("deep")
        os.chdir("deep")
        os.chmod("..", (0o000, 0o400, 0o500)[level % 3])
    os._exit(0)
"""


def test_a_leftover_of_any_depth_and_mode_is_swept(fat):
    kept = fat.write("outside/file", "kept")
    kept.parent.chmod(0o500)
    subprocess.run([sys.executable, "-c", MAKE_LEFTOVER, fat.work, kept.parent], check=True)
    assert os.listdir(fat.work)
    # Modes bind root too, once it has no capabilities.
    prefix = []
    if os.geteuid() == 0:
        prefix = ["setpriv", "--bounding-set=-dac_override,-dac_read_search"]
    fat.built(prefix=prefix)
    assert os.listdir(fat.work) == []
    assert kept.read_text() == "kept"
    assert kept.parent.stat().st_mode & 0o777 == 0o500


LINGER = """
import sys
from fatsqsh.container.workdir import work_directory

with work_directory(sys.argv[1], may_linger=True) as work, open(work / "large", "w") as file:
    file.truncate(1 << 27)
"""


def test_a_large_work_directory_is_removed_after_the_call_has_ended(fat):
    gate = fat.write("gate", "")
    fat.fake("rm", f'while [ -e {gate} ]; do sleep 0.02; done; exec /bin/rm "$@"')
    # It returns only once nothing holds its pipes open.
    command = [sys.executable, "-c", LINGER, fat.work]
    subprocess.run(command, env={"PATH": fat.env["PATH"]}, capture_output=True, check=True)
    with work_directory(str(fat.work)):  # its sweep does not wait for that removal either
        pass
    assert list(fat.work.glob("*/large"))
    gate.unlink()
    wait_until(lambda: not os.listdir(fat.work))


def test_a_removal_that_was_killed_is_completed_by_the_next_call(fat):
    fat.fake("rm", "exit 0")
    subprocess.run([sys.executable, "-c", LINGER, fat.work], env={"PATH": fat.env["PATH"]})
    assert os.listdir(fat.work)

    def is_swept():
        with work_directory(str(fat.work)):
            pass
        return not os.listdir(fat.work)

    wait_until(is_swept)
