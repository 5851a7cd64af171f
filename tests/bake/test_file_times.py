"""make and ninja go by times, so a file in an image must not look older than it is."""

import os
import random
import time

import pytest

from fatsqsh.bake.tree_difference import list_files, write_difference
from tests.support.artifacts import unpack
from tests.support.checkouts import Checkout

NOISE = random.Random(0).randbytes(400_000)  # makes a commit worth sharing


def own_files(fat, answer):
    """The times of the source's files in the commit's own layer."""
    top = unpack(answer.layers[-1], fat.tmp_dir / answer.key) / "opt/src"
    return {path.name: path.stat().st_mtime for path in top.iterdir() if path.is_file()}


@pytest.mark.parametrize("data", [b"", NOISE], ids=["whole", "difference"])
def test_a_changed_file_is_as_new_as_its_build_also_when_changed_back(fat, small_base, data):
    first, second = data[:300_000] + b"first", b"second"
    checkout = Checkout(fat, {"App/note": "one", "k.cu": first, "data": data}).use()
    fat.built("--layered")
    for edit in ({"k.cu": second}, {"k.cu": first, "other": "new"}):
        checkout.write(edit)
        began = int(time.time())
        stored = own_files(fat, fat.built("--layered"))
        assert began <= stored["k.cu"] <= time.time()
        assert ("data" in stored) == (not data)


def stored_again(tmp_dir, contents, earlier_times, later_times):
    """The files in the difference of two commits, which differ only in their files' times."""
    for commit, times in (("earlier", earlier_times), ("later", later_times)):
        (tmp_dir / commit).mkdir()
        for (name, content), mtime in zip(contents.items(), times, strict=True):
            (tmp_dir / commit / name).write_bytes(content)
            os.utime(tmp_dir / commit / name, (mtime, mtime))
    lists = list_files(tmp_dir / "later"), list_files(tmp_dir / "earlier")
    write_difference(tmp_dir / "later", *lists, lambda name: False, tmp_dir / "difference")
    return set(os.listdir(tmp_dir / "difference"))


@pytest.mark.parametrize("rules", ["Makefile", "rules.mk"])
@pytest.mark.parametrize("stamp", [b"", b"done"], ids=["empty", "with text"])
@pytest.mark.parametrize(
    "later_times",
    [(10, 10, 20, 30), (10, 10, 20, 15), (110, 110, 120, 130)],
    ids=["past the product", "for a product elsewhere", "in a fresh clone"],
)
def test_a_touched_stamp_has_its_new_time_in_a_difference(tmp_dir, rules, stamp, later_times):
    contents = {rules: b"product: stamp", "data": NOISE, "product": b"same", "stamp": stamp}
    assert stored_again(tmp_dir, contents, (10, 10, 20, 10), later_times) == {"stamp"}


def test_a_fresh_clone_stores_nothing_again(tmp_dir):
    contents = {"Makefile": b"product: input", "input": b"same", "product": NOISE}
    assert stored_again(tmp_dir, contents, (10, 10, 20), (110, 110, 120)) == set()
