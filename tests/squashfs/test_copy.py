"""A copy is whole, whichever of its methods the file system refuses."""

import os

import pytest

from fatsqsh.squashfs import copy
from fatsqsh.squashfs.superblock import PAGE, ImageError


@pytest.mark.parametrize(
    "broken", [["_clone"], ["_clone", "_direct"], ["_clone", "_direct", "_in_kernel"]]
)
def test_each_way_of_copying_goes_on_where_another_stopped(tmp_dir, monkeypatch, broken):
    def one_page_and_then_refuse(source, output, start, stop, shift):
        yield os.pwrite(output, os.pread(source, PAGE, start), start + shift)
        raise OSError(18, "Invalid cross-device link")

    for name in broken:
        monkeypatch.setattr(copy, name, one_page_and_then_refuse)
    data = os.urandom(10 * PAGE + 7)
    (tmp_dir / "source").write_bytes(data)
    with open(tmp_dir / "source", "rb") as source, open(tmp_dir / "copy", "wb") as output:

        def copy_start(length):
            return sum(copy.copy_start(source.fileno(), length, output.fileno(), PAGE, local=True))

        assert copy_start(len(data)) == len(data)
        with pytest.raises(ImageError, match="cut short"):
            copy_start(len(data) + PAGE)
    assert (tmp_dir / "copy").read_bytes() == bytes(PAGE) + data
