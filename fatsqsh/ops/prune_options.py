"""The options of `prune`, for the API and the command line."""

from typing import Annotated

from fatsqsh.model.options import (
    WORK_DIR,
    Amount,
    CacheOptions,
    PathName,
    Seconds,
    Switch,
    duration,
    size,
)
from fatsqsh.ops.pruning import parse_free_space
from fatsqsh.support.option import Option

_TOPIC = "What to remove"


class PruneOptions(CacheOptions, total=False):
    older_than: Annotated[Seconds, duration(_TOPIC, "What has been unused for longer (7d).")]
    max_size: Annotated[Amount, size(_TOPIC, "Keep the cache within this size.")]
    min_free: Annotated[
        Amount, Option(_TOPIC, "SIZE|N%", "Keep this much space free.", parse_free_space, unit="")
    ]
    force: Annotated[
        Switch, Option(_TOPIC, "", "Also what was used within the hour.", has_variable=False)
    ]
    dry_run: Annotated[Switch, Option(_TOPIC, "", "Make the plan, and remove nothing.")]
    work_dir: Annotated[
        PathName, WORK_DIR._replace(topic=_TOPIC, help="Where killed builds left their scratch.")
    ]
