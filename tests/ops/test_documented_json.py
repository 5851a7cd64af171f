"""Every JSON field that docs/reference/cache.md names is in its command's output."""

import re

import fatsqsh
from tests.support.checkouts import FILES, Checkout
from tests.support.driver import REPOSITORY

PAGE = (REPOSITORY / "docs/reference/cache.md").read_text()


def promised(command):
    """The names in the section's paragraph "JSON has…", or in its table's column "JSON"."""
    section = PAGE.partition(f"## `{command}`")[2].partition("\n## ")[0]
    text = "".join(re.findall(r"^JSON has .*?\n\n", section + "\n", re.MULTILINE | re.DOTALL))
    if "| JSON |" in section:
        text = "".join(re.findall(r"^\|.*?\|(.*?)\|", section, re.MULTILINE))
    names = set(re.findall(r"`([a-z_]+)[`:]", text))
    assert names, command
    return names


def names_in(value):
    if isinstance(value, dict):
        return set(value) | names_in(list(value.values()))
    if isinstance(value, list):
        return {name for item in value for name in names_in(item)}
    return set()


def test_the_output_has_every_field_that_the_manual_promises(fat, small_base):
    Checkout(fat, FILES).use()
    key = fat.built("--layered").key
    fat.built("--layered", "--refresh")
    fat("lookup", "--package=more")  # a miss leaves a snapshot
    fat("lookup", SLURM_JOB_ID=7)
    fat.age(8)
    listed = names_in([fat("list").json, fat("list", "--job=7").json])
    assert promised("list") - listed == set()
    for command, *words in (
        ["stats"],
        ["prune", "--dry-run"],
        ["rm", "--dry-run", key],
    ):
        assert promised(command) - names_in(fat(command, *words).json) == set(), command

    report = fatsqsh.prune(cache_dir=fat.cache, dry_run=True)
    assert promised("prune") - {*dir(report), *dir(report.removed[0])} == set()
