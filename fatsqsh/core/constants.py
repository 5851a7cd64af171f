"""The paths, names and limits that the host and the container must agree on."""

from __future__ import annotations

import codecs
from pathlib import Path

HOME_IN_IMAGE = "/.fatsqsh"  # the directory for fatsqsh's own files in an image
NO_LOGIN_SHELL = f"{HOME_IN_IMAGE}/sh"  # an image that has it starts without reading any profile
MARKER = HOME_IN_IMAGE + "/key"  # holds the key that the image was built for
UV_ENVIRONMENT = HOME_IN_IMAGE + "/environment"  # what `uv run` takes for a venv
UNMOUNTED_MARK = ".fatsqsh-live"  # in the source-dir of a live image, until a mount covers it
# A build sees this text in place of each large, untracked file of a live checkout.
OMITTED_FILE_TEXT = b"fatsqsh --live does not store this file, because it is large and untracked\n"
PLACEHOLDER_FILES = (".gitkeep", ".keep", ".gitignore")  # git keeps an empty directory by one
# An image's /etc/environment has this variable's value as a line: see core/job_variables.py.
LOGIN_HOME = "FATSQSH_LOGIN_HOME"
BAKED_SOURCE = HOME_IN_IMAGE + "/source"  # where an image keeps a source-dir that is under /tmp
LINKED_WHEELS = HOME_IN_IMAGE + "/wheels"  # links to the source's wheels, for the installer
# Files that the host provides to a container are mounted under this directory.
HOST_MOUNT_DIR = "/tmp/.fatsqsh"
MOUNTED_TREE = HOST_MOUNT_DIR + "/tree"  # the files of the source that a step may see
EARLIER_COMMIT = HOST_MOUNT_DIR + "/earlier"  # the files of a commit on the same layers, if any
STEP_PREFIX = "fatsqsh: step "

# Importing a module that starts MPI hangs if these variables are set outside a Slurm task.
NEVER_PASSED = ("SLURM_", "PMI_", "PMIX_", "OMPI_", "MPI_")

MAX_UNPACKED_SIZE = 200 << 30
MAX_MEMBERS = 2_000_000

HEADER_VARIABLE = "FATSQSH_TARBALL_HEADER"

NO_HOME = "/nonexistent"  # a step does not have the caller's ~/.netrc or ~/.gitconfig either
# Mounted only on a node with a node cache. It has these directories of pip's cache, and uv's cache.
DOWNLOADS = f"{HOST_MOUNT_DIR}/downloads"
PIP_DOWNLOADS = ("http", "http-v2")
UV_DOWNLOADS = "uv"
PIP_CACHE = f"{HOST_MOUNT_DIR}/pip-cache"
# The host makes this file in PIP_CACHE if the wheels there are older than --deps-max-age.
WHEELS_HAVE_EXPIRED = "expired"

# While a layer is amended, this mount shows the root as it is without that layer.
ROOT_WITHOUT_LAYER = f"{HOST_MOUNT_DIR}/below"


def is_under_tmp(path: str) -> bool:
    """Whether Enroot's tmpfs on /tmp hides this path of the image."""
    return (path + "/").startswith("/tmp/")


def is_within(path: Path, directory: Path) -> bool:
    """Python 3.8 has no `Path.is_relative_to`."""
    return path == directory or directory in path.parents


def decode_text(data: bytes, errors: str = "strict") -> str:
    wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    return data.decode("utf-16" if wide else "utf-8-sig", errors)
