"""Copies of a cache, which spare a test from building it again."""

import subprocess

from fatsqsh.core.files import remove_tree


def copy_cache(source, target):
    """Make `target` what `source` is, with its times and hard links. Either may be absent."""
    remove_tree(target)
    if source.exists():
        subprocess.run(["cp", "-a", source, target], check=True)


def save_cache(fat):
    """Returns a function that puts the cache back as it is now, and empties the work directory."""
    saved = fat.tmp_dir / "saved-cache"
    copy_cache(fat.cache, saved)

    def restore():
        copy_cache(saved, fat.cache)
        remove_tree(fat.work)
        fat.work.mkdir()

    return restore
