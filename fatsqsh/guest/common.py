"""What the host and the container must agree on."""

from __future__ import annotations

import codecs

HOME_IN_IMAGE = "/.fatsqsh"
MARKER = HOME_IN_IMAGE + "/key"
BAKED_SOURCE = HOME_IN_IMAGE + "/source"
# What the host lends to a container is mounted under here.
HOST_MOUNT_DIR = "/tmp/.fatsqsh"
STEP_PREFIX = "fatsqsh: step "

WRITABLE_FLAGS = "--container-writable --container-remap-root to srun (--rw --root to enroot start)"

# An import that starts MPI hangs when it finds these variables outside a task.
NEVER_PASSED = ("SLURM_", "PMI_", "PMIX_", "OMPI_", "MPI_")

MAX_UNPACKED_SIZE = 200 << 30
MAX_MEMBERS = 2_000_000


def is_hidden(path: str) -> bool:
    """Whether Enroot's tmpfs on /tmp hides this path of the image."""
    return (path + "/").startswith("/tmp/")


def decode_text(data: bytes, errors: str = "strict") -> str:
    wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    return data.decode("utf-16" if wide else "utf-8-sig", errors)
