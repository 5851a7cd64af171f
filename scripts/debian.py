"""Makes the small Debian base image that the demo, the benchmark and the tests start from."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

BUILD = Path(__file__).resolve().parent.parent / "build"
PYTHON = "3.11"  # of the suite below

_MAKE = """
trap 'rm -rf --one-file-system "$1"' EXIT
debootstrap --variant=minbase --include=python3,python3-pip,ca-certificates bookworm "$1" >/dev/null
cd "$1"
rm -rf dev/* var/cache/apt/* var/lib/apt/lists/*
rm -rf usr/share/doc/* usr/share/man/* usr/share/locale/* usr/share/info/*
: >etc/resolv.conf
mksquashfs . "$2" -noappend -quiet -no-progress -all-root -comp lzo -Xalgorithm lzo1x_1_15 -noD
"""


def debian_base() -> Path:
    """Debian with Python and pip, packed as Enroot packs. It is made once, which needs root."""
    image = BUILD / "debian.sqsh"
    if image.exists():
        return image
    print(f"making {image} with debootstrap; this takes a minute or two", file=sys.stderr)
    BUILD.mkdir(exist_ok=True)
    unfinished = image.with_suffix(f".{os.getpid()}")
    unfinished.touch()  # so that the image belongs to this user, although root writes it
    with tempfile.TemporaryDirectory(dir="/var/tmp") as directory:
        command = ["sh", "-ec", _MAKE, "sh", f"{directory}/root", str(unfinished)]
        if os.geteuid() != 0:
            command.insert(0, "sudo")
        subprocess.run(command, check=True, umask=0o022)
    unfinished.rename(image)
    return image


if __name__ == "__main__":
    print(debian_base())
