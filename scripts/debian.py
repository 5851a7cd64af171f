"""Makes the small Debian base images that the demo, the benchmark and the tests start from."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

BUILD = Path(__file__).resolve().parent.parent / "build"
PYTHON = "3.11"  # of the suite below

_PACKAGES = "python3,python3-pip,ca-certificates"
_DEVELOPER_PACKAGES = "git tcc libc6-dev libffi-dev libpython3-dev"
_SCIENTIFIC_PACKAGES = "python3-numpy python3-pandas git gcc libc6-dev libpython3-dev"
_COMPILER_PACKAGES = "g++ libpython3-dev"
_AS_ENROOT_PACKS = ("-comp", "lzo", "-Xalgorithm", "lzo1x_1_15", "-noD")
_SMALL_AND_QUICK = ("-comp", "zstd", "-Xcompression-level", "3")

# Without an image to add the packages to, it starts from nothing.
_MAKE = """
root=$1 packages=$2 below=$3 && shift 3
trap 'rm -rf --one-file-system "$root"' EXIT
if [ -z "$below" ]; then
    debootstrap --variant=minbase --include="$packages" bookworm "$root" >/dev/null
else
    unsquashfs -quiet -no-progress -d "$root" "$below"
    cp /etc/resolv.conf "$root/etc/resolv.conf"
    mknod -m 666 "$root/dev/null" c 1 3
    export DEBIAN_FRONTEND=noninteractive
    chroot "$root" apt-get update -qq
    chroot "$root" apt-get install -y -qq --no-install-recommends $packages >/dev/null
fi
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
    return _made(BUILD / "developer.sqsh", _DEVELOPER_PACKAGES, _SMALL_AND_QUICK, debian_base())


def scientific_base() -> Path:
    """Debian with its own NumPy and pandas, git and gcc."""
    return _made(BUILD / "scientific.sqsh", _SCIENTIFIC_PACKAGES, _SMALL_AND_QUICK, debian_base())


def compiler_base() -> Path:
    """Debian with what torch.compile needs."""
    return _made(BUILD / "compiler.sqsh", _COMPILER_PACKAGES, _SMALL_AND_QUICK, debian_base())


def _made(image: Path, packages: str, packing: tuple[str, ...], below: Path | None = None) -> Path:
    """An image is made once, which needs root."""
    if image.exists():
        return image
    print(f"making {image}; this takes a minute or two", file=sys.stderr)
    BUILD.mkdir(exist_ok=True)
    unfinished = image.with_suffix(f".{os.getpid()}")
    unfinished.touch()  # so that the image belongs to this user, although root writes it
    # debootstrap makes device files, which /tmp often forbids.
    with tempfile.TemporaryDirectory(dir=os.environ.get("TMPDIR") or "/var/tmp") as directory:
        arguments = [f"{directory}/root", packages, str(below or ""), str(unfinished), *packing]
        command = ["sh", "-ec", _MAKE, "sh", *arguments]
        if os.geteuid() != 0:
            command.insert(0, "sudo")
        subprocess.run(command, check=True, umask=0o022)
    unfinished.rename(image)
    return image


if __name__ == "__main__":
    bases = {"debian": debian_base, "developer": developer_base, "scientific": scientific_base}
    print(bases[sys.argv[1]]())
