"""Moves the benchmark onto a Slurm cluster of its own, as an ordinary user. That takes root."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from scripts.bench.stage import Stage
from scripts.server import serve
from tests.support import accounts
from tests.support.cluster import Cluster, slurm_cluster


@contextmanager
def on_a_cluster(stage: Stage, site: Path) -> Iterator[tuple[Stage, Cluster]]:
    work = stage.work / "user"
    cache = stage.cache / "user"
    for directory in (stage.work, stage.cache, work, cache):
        accounts.give_to_group(directory, 0o2775)
    umask = os.umask(0o002)  # the user writes in directories that we make
    try:
        with (
            slurm_cluster(stage.work / "slurm") as cluster,
            cluster.on_its_network(serve(site)) as server,
        ):
            prefix = [*cluster.sandbox.enter, f"--wdns={work}", *accounts.as_user("first")]
            # The nodes' homes are in memory, and pyxis is to unpack on the disk.
            variables = [f"SLURM_CONF={cluster.conf}", f"XDG_DATA_HOME={work}/share"]
            prefix += ["env", *variables]
            yield replace(stage, url=server.url, cache=cache, work=work, prefix=prefix), cluster
    finally:
        os.umask(umask)
