"""Archives that are hostile or damaged."""

import gzip
import os
import random
import tarfile

import pytest

from fatsqsh.portable.constants import MAX_MEMBERS, MAX_UNPACKED_SIZE
from fatsqsh.portable.errors import InstallError
from fatsqsh.portable.unpack import unpack
from tests.support.artifacts import member, tarball
from tests.support.damage import damaged

RUNS = 4000


def link(name, target, kind=tarfile.SYMTYPE):
    return member(name, kind, linkname=target)


def unpack_bytes(tmp_dir, data, name="tree"):
    (tmp_dir / "archive").write_bytes(data)
    unpack(tmp_dir / "archive", tmp_dir / name, MAX_UNPACKED_SIZE, MAX_MEMBERS)
    return tmp_dir / name


@pytest.mark.parametrize(
    "members",
    [
        ["../outside"],
        ["a/../../outside"],
        [link("door", "."), "door/through"],
        [link("hard", "../archive", tarfile.LNKTYPE)],
        [link("up", ".."), "up/outside"],
        [link("up", ".."), member("up/outside", tarfile.DIRTYPE)],
        [link("up", ".."), link("hard", "up/archive", tarfile.LNKTYPE)],
        [member("a", tarfile.DIRTYPE), link("a", ".."), "a/outside"],
        ["a/file", link("a", "..")],
        [link(".", "..")],
        [link("nowhere", "")],
    ],
)
def test_the_last_member_is_refused_by_name(tmp_dir, members):
    members = [
        member(one.format(tmp_dir=tmp_dir)) if isinstance(one, str) else one for one in members
    ]
    with pytest.raises(InstallError, match=f"member {members[-1].name!r}"):
        unpack_bytes(tmp_dir, tarball(dict.fromkeys(members)))
    assert sorted(os.listdir(tmp_dir)) == ["archive", "tree"]


def test_links_that_stay_inside_are_kept(tmp_dir):
    files = {
        "a/file": "x",
        link("b/soft", "../a/file"): None,
        link("hard", "a/file", tarfile.LNKTYPE): None,
    }
    tree = unpack_bytes(tmp_dir, tarball(files | {member("program", mode=0o6777): ""}))
    assert (tree / "b/soft").read_text() == "x"
    assert (tree / "hard").samefile(tree / "a/file")
    assert (tree / "program").stat().st_mode & 0o7777 == 0o755


@pytest.mark.stress
def test_the_limits_can_be_set_and_need_only_the_header(fat):
    fat.tarball(gzip.compress(member("huge", size=1 << 40).tobuf()))
    assert "'huge' takes it past" in fat.fallback("tarball").reason
    fat.tarball({"App/note": "one", "b": "x" * 2000})
    assert "--max-members" in fat.fallback("tarball", "--max-members", "1").reason
    assert "--max-unpacked-size" in fat.fallback("tarball", "--max-unpacked-size", "1K").reason


@pytest.mark.stress
def test_a_damaged_tarball_is_unpacked_or_refused(tmp_dir):
    files = {f"a/{'long' * 40}": "x" * 700, "é": "y", link("l", "é"): None}
    chance, refused = random.Random(0), 0
    for run in range(RUNS):
        data = tarball(files, chance.choice(["", "gz", "bz2", "xz"]))
        try:
            unpack_bytes(tmp_dir, damaged(data, chance, 0, min(len(data), 5000)), str(run))
        except InstallError:
            refused += 1
    assert refused > RUNS / 2
