"""Our launcher gives each task what pyxis gives it, with a site's own hooks installed."""

import pytest

from tests.support import artifacts
from tests.support.cluster import NEEDS_PYXIS
from tests.support.job_steps import DESCRIBE, IMAGE, view_of

pytestmark = NEEDS_PYXIS


@pytest.mark.parametrize(
    "options",
    [
        "--container-env=KEPT,LANGUAGE --env=GIVEN=1 --mount=/usr/share:/given:ro",
        "--container-remap-root --container-writable --container-workdir=/site",
        "--no-container-mount-home --container-entrypoint "
        "--container-mounts=tmpfs:/scratch,/usr/share:/shared:ro",
    ],
)
def test_each_task_gets_what_pyxis_gives(fat, base, site, options):
    image = artifacts.changed_base(base, fat.tmp_dir / "torch.sqsh", IMAGE + "mkdir work")
    fat.env |= {"FATSQSH_BASE": image, "BOTH": "job", "KEPT": "job", "LANG": "C", "LANGUAGE": "de"}
    fat.built()
    # The user's own home has a mount in it for each node's data, with pyxis's containers.
    script = f"""export XDG_DATA_HOME=$HOME/.local/share HOME=$PWD/home
    mkdir home
    cd home
    for launcher in pyxis enroot; do
        mkdir $launcher
        fatsqsh srun --launcher=$launcher --container-mounts=./$launcher:/out {options} \\
            -- python3 -c "$DESCRIBE"
    done"""
    done = fat.spawn("salloc", "-Q", "-N2", "-n4", "sh", "-ec", script, DESCRIBE=DESCRIBE).wait()
    assert done.code == 0, done
    for rank in "0123":
        theirs = view_of(fat.tmp_dir / "home/pyxis" / rank)
        ours = view_of(fat.tmp_dir / "home/enroot" / rank)
        assert ours["variables"]["RANK"] == rank
        assert ours["note"][0] == "one"
        for aspect in theirs:
            assert ours[aspect] == theirs[aspect]
