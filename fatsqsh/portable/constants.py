"""The paths, names and limits that the host and the container must agree on."""

from __future__ import annotations

import codecs
from pathlib import Path

HOME_IN_IMAGE = "/.fatsqsh"
MARKER = HOME_IN_IMAGE + "/key"
UV_ENVIRONMENT = HOME_IN_IMAGE + "/environment"  # of a live image: what `uv run` takes for a venv
UNMOUNTED_MARK = ".fatsqsh-live"  # in the source-dir of a live image, until a mount covers it
# What a build sees of a live checkout's large, untracked file.
PLACEHOLDER = b"fatsqsh --live does not store this file, because it is large and untracked\n"
BAKED_SOURCE = HOME_IN_IMAGE + "/source"
LINKED_WHEELS = HOME_IN_IMAGE + "/wheels"  # links to the source's wheels, for the installer
# Files that the host provides to a container are mounted under this directory.
HOST_MOUNT_DIR = "/tmp/.fatsqsh"
LENT_TREE = HOST_MOUNT_DIR + "/tree"  # the files of the source that a step may see
EARLIER_COMMIT = HOST_MOUNT_DIR + "/earlier"  # the files of a commit on the same layers, if any
STEP_PREFIX = "fatsqsh: step "

# Importing a module that starts MPI hangs if these variables are set outside a Slurm task.
NEVER_PASSED = ("SLURM_", "PMI_", "PMIX_", "OMPI_", "MPI_")

MAX_UNPACKED_SIZE = 200 << 30
MAX_MEMBERS = 2_000_000

HEADER_VARIABLE = "FATSQSH_TARBALL_HEADER"

PIP_CACHE = f"{HOST_MOUNT_DIR}/pip-cache"
WHEELS_HAVE_EXPIRED = "expired"  # a file in it: its wheels are older than --deps-max-age

BELOW = f"{HOST_MOUNT_DIR}/below"  # the root without the layer that is being amended


def is_hidden(path: str) -> bool:
    """Whether Enroot's tmpfs on /tmp hides this path of the image."""
    return (path + "/").startswith("/tmp/")


def is_within(path: Path, directory: Path) -> bool:
    """Python 3.8 has no `Path.is_relative_to`."""
    return path == directory or directory in path.parents


def decode_text(data: bytes, errors: str = "strict") -> str:
    wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    return data.decode("utf-16" if wide else "utf-8-sig", errors)
