"""What a killed call leaves in the work directory never stops a later one."""

import os
import subprocess
import sys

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
