"""Archives that are hostile or damaged."""

import bz2
import gzip
import lzma
import os
import random
import subprocess
import tarfile

import pytest

from fatsqsh.core.constants import MAX_MEMBERS, MAX_UNPACKED_SIZE
from fatsqsh.core.errors import Failure
from fatsqsh.sources.archives import unpack
from tests.support.artifacts import member, tarball
from tests.support.damage import damaged

RUNS = 4000
COMPRESSORS = {
    "gzip": gzip.compress,
    "bzip2": bz2.compress,
    "xz": lzma.compress,
    "zstd": lambda data: subprocess.check_output(["zstd"], input=data),
}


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
        [link("hard", "/archive", tarfile.LNKTYPE)],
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
    with pytest.raises(Failure, match=f"member {members[-1].name!r}"):
        unpack_bytes(tmp_dir, tarball(dict.fromkeys(members)))
    assert sorted(os.listdir(tmp_dir)) == ["archive", "tree"]


@pytest.mark.parametrize(
    "data, named",
    [
        (b"", "is empty"),
        (b"<!DOCTYPE html><title>Sign in</title>", "login page"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 1\n", "LFS pointer"),
        (b"text" * 1000, "not a tar archive"),
        (b"PK\x03\x04 and no more", "cut short"),
    ],
    ids=["empty", "login page", "LFS pointer", "text", "start of a zip"],
)
def test_what_is_no_archive_is_named(tmp_dir, data, named):
    with pytest.raises(Failure, match=named):
        unpack_bytes(tmp_dir, data)


@pytest.mark.parametrize("length", [100, 512, 514, 1024, 1100, 2048])
def test_a_plain_archive_that_is_cut_is_refused(tmp_dir, length):
    with pytest.raises(Failure, match="cut short"):
        unpack_bytes(tmp_dir, tarball({"a": "one", "b": "two"}, "")[:length])


@pytest.mark.parametrize("compress", COMPRESSORS.values(), ids=COMPRESSORS)
def test_a_compressed_archive_that_lacks_its_last_byte_is_refused(tmp_dir, compress):
    data = compress(tarball({"a": "one"}, ""))
    assert (unpack_bytes(tmp_dir, data, "whole") / "a").read_text() == "one"
    with pytest.raises(Failure, match="cut short"):
        unpack_bytes(tmp_dir, data[:-1])


@pytest.mark.parametrize("compress", COMPRESSORS.values(), ids=COMPRESSORS)
def test_a_damaged_second_stream_is_not_taken_for_the_end(tmp_dir, compress):
    data = tarball({"a": "one", "b": "two"}, "")
    first = compress(data[:1024])
    second = compress(data[1024:])
    assert (unpack_bytes(tmp_dir, first + second, "whole") / "b").read_text() == "two"
    with pytest.raises(Failure, match="damaged"):
        unpack_bytes(tmp_dir, first + b"?" + second[1:])


def test_a_damaged_header_is_not_taken_for_the_end(tmp_dir):
    data = bytearray(tarball({"a": "one", "b": "two"}, ""))
    data[1024] ^= 1
    with pytest.raises(Failure, match="a header is damaged"):
        unpack_bytes(tmp_dir, gzip.compress(data))


def test_a_huge_header_is_not_read_into_memory(tmp_dir):
    header = member("name", tarfile.GNUTYPE_LONGNAME, size=1 << 30).tobuf()
    with pytest.raises(Failure, match="implausibly large"):
        unpack_bytes(tmp_dir, gzip.compress(header + bytes(20 << 20), 1))


def test_a_sparse_file_with_data_beyond_its_end_is_refused(tmp_dir):
    sparse = member("holes", pax_headers={"GNU.sparse.map": f"{1 << 62},3"})
    with pytest.raises(Failure, match="beyond its end"):
        unpack_bytes(tmp_dir, tarball({sparse: "one"}))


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
        except Failure:
            refused += 1
    assert refused > RUNS / 2
