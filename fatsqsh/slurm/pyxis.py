"""What pyxis has to be told so that a step gets the right root and mounts."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from fatsqsh.cache.layout import unique
from fatsqsh.launch.job import SQUASH_OPTIONS
from fatsqsh.model.key import digest
from fatsqsh.model.result import Answer
from fatsqsh.slurm import plugstack
from fatsqsh.slurm.words import value_in
from fatsqsh.support import context

# With use_squashfuse=1 pyxis mounts the image. Writes then go to memory, and a directory of the
# image cannot be removed, so an install fails. It unpacks only a container that has a name, which
# then stays on the node, or one that is to be saved, which it removes. So a fallback asks to be
# saved, with options that make mksquashfs stop at once, and to a place where no file can be made.
UNPACK_OPTION = "--container-save=/proc/nothing-is-saved"

# A job that is requeued keeps its id, and another cluster on the same nodes may repeat one.
_OF_THIS_RUN = ("SLURM_CLUSTER_NAME", "SLURM_RESTART_COUNT")
_LINKS_IN_CONTAINER = "/tmp/.fatsqsh-links"
_SPACE = re.compile(r"\s")


def must_be_told_to_unpack(result: Answer, options: Sequence[str]) -> bool:
    """Being told makes pyxis print a line, so a site that is known to unpack is spared it."""
    if result.skip_install:
        return False
    if value_in(options, "--container-save") or context.environ().get("PYXIS_CONTAINER_SAVE"):
        return False
    plugin = plugstack.find_pyxis(plugstack.usual_file())
    if os.path.isabs(result.image):
        return plugin is None or plugin.mounts
    # Of the images in a registry, pyxis mounts only those that the site's own importer fetches.
    return plugin is not None and plugin.mounts and plugin.has_importer


def unpack_variables(result: Answer) -> dict[str, str]:
    if not os.path.isabs(result.image):
        return {}  # the import needs mksquashfs; the save then fails, which does no harm
    return {SQUASH_OPTIONS: "-help"}


def container_name(theirs: Sequence[str], job: str | None, result: Answer) -> str | None:
    """The user's last --container-name, made particular to this job and image.

    Given the name of a container that is on the node, pyxis runs that root, whatever the image.
    """
    if not theirs:
        return None
    name, colon, flags = theirs[-1].partition(":")
    if job:
        run = [context.environ().get(variable) for variable in _OF_THIS_RUN]
        mark = digest([result.key, result.skip_install, *run])
        return f"{name}-{job}-{mark}{colon}{flags}"
    if "PYXIS_CONTAINER_NAME" in context.environ():
        return f"{name}-{unique()}"  # a launcher's srun would otherwise inherit the plain name
    # This step is the only one of its job. Without a name, pyxis removes the container after it.
    return None


def without_spaces(mounts: str) -> str:
    """A value of --container-mounts, with a symbolic link for each path that has a space.

    pyxis writes a space as \\040, which Enroot's musl builds up to 4.1.2 do not decode.
    """
    if not _SPACE.search(mounts):
        return mounts
    home = context.environ().get("HOME", "")
    links = Path(home, ".cache/fatsqsh/links")
    if not links.is_absolute() or re.search(r"[\s,:]", home):
        return mounts
    try:
        entries = [_linked_mount(entry, links) for entry in mounts.split(",")]
    except OSError:
        return mounts  # other builds of Enroot take them as they are
    if any(_LINKS_IN_CONTAINER in entry for entry in entries):
        # Enroot follows a link in a target within the container, so the links must be there first.
        entries.insert(0, f"{links}:{_LINKS_IN_CONTAINER}:ro")
    return ",".join(entries)


def _linked_mount(entry: str, links: Path) -> str:
    if not _SPACE.search(entry) or re.search(r"[$\\]", entry):
        return entry  # pyxis has a shell read the entry, so what it names is known only there
    source, _, rest = entry.partition(":")
    target, colon, flags = rest.partition(":")
    target = target or source
    if _SPACE.search(source):
        source = str(_link(os.path.abspath(source), links))
    if _SPACE.search(target):
        target = f"{_LINKS_IN_CONTAINER}/{_link(os.path.join('/', target), links).name}"
    return f"{source}:{target}{colon}{flags}"


def _link(path: str, links: Path) -> Path:
    link = links / digest(path)
    links.mkdir(parents=True, exist_ok=True)
    with suppress(FileExistsError):
        link.symlink_to(path)
    return link
