"""Makes the small Debian base images that the demo, the benchmark and the tests start from."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

BUILD = Path(__file__).resolve().parent.parent / "build"
PYTHON = "3.11"  # of the suite below

_PACKAGES = "python3,python3-pip,ca-certificates"
_DEVELOPER_PACKAGES = "git,tcc,libc6-dev,libffi-dev,libpython3-dev"
_AS_ENROOT_PACKS = ("-comp", "lzo", "-Xalgorithm", "lzo1x_1_15", "-noD")
_SMALL_AND_QUICK = ("-comp", "zstd", "-Xcompression-level", "3")

_MAKE = """
root=$1 packages=$2 && shift 2
trap 'rm -rf --one-file-system "$root"' EXIT
debootstrap --variant=minbase --include="$packages" bookworm "$root" >/dev/null
cd "$root"
rm -rf dev/* var/cache/apt/* var/lib/apt/lists/*
rm -rf usr/share/doc/* usr/share/man/* usr/share/locale/* usr/share/info/*
: >etc/resolv.conf
mksquashfs . "$@" -noappend -quiet -no-progress -all-root
"""


def debian_base() -> Path:
    """Debian with Python and pip, packed as Enroot packs."""
    return _made(BUILD / "debian.sqsh", _PACKAGES, _AS_ENROOT_PACKS)


def developer_base() -> Path:
    """The same with git, a C compiler and Python's headers."""
    return _made(BUILD / "developer.sqsh", f"{_PACKAGES},{_DEVELOPER_PACKAGES}", _SMALL_AND_QUICK)


def _made(image: Path, packages: str, packing: tuple[str, ...]) -> Path:
    """An image is made once, which needs root."""
    if image.exists():
        return image
    print(f"making {image} with debootstrap; this takes a minute or two", file=sys.stderr)
    BUILD.mkdir(exist_ok=True)
    unfinished = image.with_suffix(f".{os.getpid()}")
    unfinished.touch()  # so that the image belongs to this user, although root writes it
    with tempfile.TemporaryDirectory(dir="/var/tmp") as directory:
        arguments = [f"{directory}/root", packages, str(unfinished), *packing]
        command = ["sh", "-ec", _MAKE, "sh", *arguments]
        if os.geteuid() != 0:
            command.insert(0, "sudo")
        subprocess.run(command, check=True, umask=0o022)
    unfinished.rename(image)
    return image


if __name__ == "__main__":
    if sys.argv[1:] == ["developer"]:
        print(developer_base())
    else:
        print(debian_base())
