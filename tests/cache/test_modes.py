"""What is made in a cache gets the cache's modes, whatever the umask."""

import os
import stat

import pytest

from fatsqsh.cache.directory import Cache


@pytest.fixture
def cache(tmp_path):
    tmp_path.chmod(0o2770)
    before = os.umask(0o077)
    yield Cache(tmp_path)
    os.umask(before)


def mode_of(path):
    return stat.S_IMODE(os.stat(path).st_mode)


def test_a_file_and_the_directories_above_it(cache):
    os.close(cache.open(cache.claim("a", 1)))
    assert mode_of(cache.claim("a", 1)) == 0o660
    assert mode_of(cache.claims("a")) == 0o2770
    assert mode_of(cache.claims("a").parent) == 0o2770
    assert os.listdir(cache.root) == ["locks"]


def test_a_directory_has_its_mode_before_it_has_its_name(cache, monkeypatch):
    directory = cache.root / "logs"
    visible = []
    chmod = os.chmod

    def watched_chmod(path, mode):
        visible.append(directory.exists())
        chmod(path, mode)

    monkeypatch.setattr(os, "chmod", watched_chmod)
    cache.mkdir(directory)
    assert visible == [False]


def test_an_empty_directory_is_not_replaced(cache):
    directory = cache.root / "logs"
    cache.mkdir(directory)
    inode = directory.stat().st_ino
    cache.mkdir(directory)
    assert directory.stat().st_ino == inode
