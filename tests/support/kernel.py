"""Reads an image with Linux's own squashfs driver.

It runs in User-mode Linux, which needs neither root nor a loop device.
"""

import pickle
import shutil
import subprocess
import sys
from pathlib import Path

from tests.support.driver import PATIENCE, REPOSITORY

UML = shutil.which("linux.uml")
_INIT = """#!/bin/sh
export PATH=/usr/sbin:/usr/bin
mount -t proc proc /proc
insmod /usr/lib/uml/modules/*/kernel/fs/squashfs/squashfs.ko
mount -t squashfs -o ro /dev/ubda {here}/mounted && cd {repository} && {python} -B -c '
import pickle, sys
from tests.support.trees import snapshot
pickle.dump(snapshot("{here}/mounted"), sys.stdout.buffer)' >{here}/answer
sync
echo o >/proc/sysrq-trigger
sleep 60
"""


def kernel_snapshot(image):
    """Debian builds this kernel without xattrs for squashfs."""
    here = Path(f"{image}.kernel")
    (here / "mounted").mkdir(parents=True)
    (here / "init").write_text(
        _INIT.format(here=here, repository=REPOSITORY, python=sys.executable)
    )
    (here / "init").chmod(0o755)
    boot = "mem=256M rootfstype=hostfs rootflags=/ rw quiet con=null con0=null,fd:1"
    command = [UML, *boot.split(), f"uml_dir={here}", f"init={here}/init", f"ubd0r={image}"]
    subprocess.run(command, stdin=subprocess.DEVNULL, timeout=PATIENCE, start_new_session=True)
    return pickle.loads((here / "answer").read_bytes())
