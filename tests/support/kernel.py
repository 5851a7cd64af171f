"""Reads images with Linux's own squashfs driver.

It runs in User-mode Linux, which needs neither root nor a loop device. The guest's root is the
host's, read-only, and it can write only to the directory for its answer. The host ends it with a
signal, so the guest does nothing that would harm the host if it reached the host's kernel.
"""

import os
import pickle
import shutil
import signal
import subprocess
import sys
from pathlib import Path
from string import ascii_lowercase

from tests.support.driver import REPOSITORY, wait_until

UML = shutil.which("linux.uml")
_BOOT = "mem=256M rootfstype=hostfs rootflags=/ ro quiet con=null con0=null,fd:1"
_INIT = """#!/bin/sh
export PATH=/usr/sbin:/usr/bin
mount -t hostfs -o {here}/out hostfs {here}/out
insmod /usr/lib/uml/modules/*/kernel/fs/squashfs/squashfs.ko
{mounts}
cd {repository} && {python} -B -S -c '
import pickle, sys
from tests.support.trees import snapshot
pickle.dump(list(map(snapshot, sys.argv[1:])), sys.stdout.buffer)' {here}/ubd* >{here}/out/answer
mkdir {here}/out/done
exec sleep infinity
"""


def kernel_snapshots(images):
    """One boot reads up to 16 images. Debian builds this kernel without xattrs for squashfs."""
    here = Path(f"{images[0]}.kernel")
    disks = {f"ubd{letter}": image for letter, image in zip(ascii_lowercase, images, strict=False)}
    for name in ("out", *disks):
        (here / name).mkdir(parents=True)
    mounts = "\n".join(f"mount -t squashfs -o ro /dev/{disk} {here}/{disk}" for disk in disks)
    init = here / "init"
    init.write_text(
        _INIT.format(here=here, mounts=mounts, repository=REPOSITORY, python=sys.executable)
    )
    init.chmod(0o755)
    command = [UML, *_BOOT.split(), f"uml_dir={here}", f"init={init}"]
    command += [f"{disk}r={image}" for disk, image in disks.items()]
    with subprocess.Popen(command, stdin=subprocess.DEVNULL, start_new_session=True) as guest:
        try:
            wait_until(lambda: (here / "out/done").exists() or guest.poll() is not None)
        finally:
            if guest.returncode is None:  # until it is reaped, its id cannot be another's
                os.killpg(guest.pid, signal.SIGKILL)
    return pickle.loads((here / "out/answer").read_bytes())
