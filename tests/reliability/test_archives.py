"""Archives and images that are hostile or damaged."""

import gzip
import os
import random
import subprocess
import tarfile
import tracemalloc

import pytest

from fatsqsh.portable.constants import MAX_MEMBERS, MAX_UNPACKED_SIZE
from fatsqsh.portable.errors import InstallError
from fatsqsh.portable.unpack import unpack
from fatsqsh.squashfs.graft import Graft
from fatsqsh.squashfs.image import Image, options_like
from fatsqsh.squashfs.reader import read_tree
from fatsqsh.squashfs.superblock import ImageError
from tests.support.artifacts import member, pack, tarball

RUNS = [300, pytest.param(4000, marks=pytest.mark.stress)]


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


def damaged(data, chance, start=0, end=None):
    data = bytearray(data)
    for _ in range(chance.randint(1, 4)):
        place = (
            chance.randrange(96)
            if chance.random() < 0.2
            else chance.randrange(start, end or len(data))
        )
        piece = chance.choice([chance.randbytes(1), b"\xff" * 4, bytes(4), chance.randbytes(8)])
        data[place : place + len(piece)] = piece
    return data


@pytest.mark.parametrize("runs", RUNS)
@pytest.mark.parametrize(
    "packing",
    ["-noI -noX -noF", *(f"-comp {name}" for name in ("lzo", "gzip", "zstd", "lz4", "xz"))],
)
@pytest.mark.sampled
def test_a_damaged_image_is_read_or_refused_in_bounded_memory(tmp_dir, packing, runs):
    script = """mkdir -p a/b c; seq 9999 >a/f; ln a/f c; ln -s f l; mkfifo p
        setfattr -n user.a -v b c; touch $(seq 40)"""
    (tmp_dir / "tree").mkdir()
    subprocess.run(["sh", "-ec", script], cwd=tmp_dir / "tree", check=True)
    with Image(
        pack(tmp_dir / "tree", tmp_dir / "good", "-b", "4096", "-all-time", "1", *packing.split())
    ) as good:
        data, span = (
            good.path.read_bytes(),
            (good.superblock.inode_table, good.superblock.bytes_used),
        )
    chance, refused = random.Random(packing), 0
    tracemalloc.start()
    try:
        for _ in range(runs):
            (tmp_dir / "bad").write_bytes(damaged(data, chance, *span))
            try:
                with Image(tmp_dir / "bad") as image, open(os.devnull, "wb") as output:
                    options_like(image)
                    Graft(image).write_tables(output.fileno(), read_tree(image))
            except ImageError:
                refused += 1
        assert tracemalloc.get_traced_memory()[1] < 100 << 20
        assert refused > runs / 3
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("runs", RUNS)
def test_a_damaged_tarball_is_unpacked_or_refused(tmp_dir, runs):
    files = {f"a/{'long' * 40}": "x" * 700, "é": "y", link("l", "é"): None}
    chance, refused = random.Random(0), 0
    for run in range(runs):
        data = tarball(files, chance.choice(["", "gz", "bz2", "xz"]))
        try:
            unpack_bytes(tmp_dir, damaged(data, chance, 0, min(len(data), 5000)), str(run))
        except InstallError:
            refused += 1
    assert refused > runs / 2
