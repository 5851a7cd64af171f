"""Job steps on nodes that have a node cache."""

import pytest

from tests.support.cluster import NEEDS_PYXIS
from tests.support.driver import QUICK, wait_until
from tests.support.node_cache import UNPACKS_FOR_ITSELF, trees, wait_for_unpackers

SCRIPT = "test ! -e /usr/lib/ssl && echo written >>/note && cat /note"


@pytest.mark.parametrize(
    "launcher",
    [
        "--launcher=enroot",
        pytest.param("--launcher=hook", marks=NEEDS_PYXIS),
        pytest.param("--launcher=hook --container-remap-root", marks=NEEDS_PYXIS),
    ],
)
def test_a_step_warms_its_node_for_the_next(fat, cluster, hook, node_cache, launcher):
    fat.recipe(QUICK + 'setup = ["rm -r /usr/lib/ssl"]')
    fat.built("--layered", "--node-cache-size=0")
    step = ["srun", "--strict", *launcher.split(), "--container-writable", "--nodelist=n1"]
    assert fat(*step, "--", "sh", "-c", SCRIPT).stdout == "onewritten\n"
    wait_for_unpackers(node_cache)
    assert len(trees(node_cache)) == 3
    with cluster.without_fuse("n1"):
        job = fat(*step, "--", "sh", "-c", SCRIPT)
    assert job.stdout == "onewritten\n"
    assert UNPACKS_FOR_ITSELF not in job.stderr
    assert len(trees(node_cache)) == 3
    wait_until(lambda: not cluster.processes())


def test_a_node_has_its_own_setting_where_the_caller_has_none(fat, cluster, layered):
    node_cache = fat.tmp_dir / "node"
    only_on_the_node = f"--export=ALL,FATSQSH_NODE_CACHE={node_cache}"
    job = fat("srun", "--launcher=enroot", "--unpack", only_on_the_node, "--", "cat", "/note")
    assert job.stdout == "one"
    assert len(trees(node_cache)) == 2
