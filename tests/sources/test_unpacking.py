"""An archive gives what GNU tar gives, and nothing is written outside the tree."""

import gzip
import io
import os
import random
import stat
import subprocess
import tarfile
import zipfile

import pytest

from fatsqsh.core.constants import MAX_MEMBERS, MAX_UNPACKED_SIZE
from fatsqsh.core.errors import Failure
from fatsqsh.core.file_copier import FileCopier
from fatsqsh.sources.archives import MAX_DEPTH, unpack
from tests.support.artifacts import member, project, tarball
from tests.support.trees import snapshot, with_links

NAMES = ["a", "b", "é f", "._c", "BZh9", "<html>", "long" * 30]
TARGETS = ["a", "b/a", "..", "../outside", "/usr/bin/python3", "."]
MODES = [0o644, 0o755, 0o600, 0o775, 0o4755]
ODD_FILES = """
mkdir -p App/empty && cd App && echo one >note && ln note hard && mkfifo pipe
ln -s /usr/bin/python3 python && ln -s ../../up up && echo ordinary >._config
echo start >holes && truncate -s 4M holes && echo middle >>holes && truncate -s 8M holes
"""


def unpacked(directory, data, max_size=MAX_UNPACKED_SIZE, max_members=MAX_MEMBERS):
    (directory / "archive").write_bytes(data)
    unpack(directory / "archive", directory / "ours", max_size, max_members)
    return directory / "ours"


def by_gnu_tar(directory):
    """The tree that an ordinary user gets from the archive, or None if tar complains."""
    (directory / "gnu").mkdir()
    command = ["tar", "-xf", "archive", "-C", "gnu", "--no-same-owner", "--no-same-permissions"]
    if subprocess.run(command, cwd=directory, capture_output=True).returncode:
        return None
    return directory / "gnu"


def described(root):
    """Without the times of directories, since an implied one is dated now."""
    tree = with_links(snapshot(root))
    for name, facts in tree.items():
        if stat.S_ISDIR(facts.mode):
            tree[name] = facts._replace(mtime=None)
    return tree


def random_members(chance):
    """Names collide often. None lies behind a link, which GNU tar follows at times."""
    files = {}
    links = set()
    others = []
    for _ in range(chance.randint(1, 8)):
        name = "/".join(chance.choices(NAMES, k=chance.randint(1, 3)))
        # GNU tar makes some links last, and may then undo a later member of the same name.
        if any(f"{name}/".startswith(f"{link}/") for link in links):
            continue
        kind = chance.choice(
            [tarfile.REGTYPE, tarfile.DIRTYPE, tarfile.SYMTYPE, tarfile.LNKTYPE, tarfile.FIFOTYPE]
        )
        if any(link.startswith(f"{name}/") for link in links):
            continue  # with such a link it restores the directory's earlier mode, too
        header = member(chance.choice(["", "./", "/"]) + name, kind, mode=chance.choice(MODES))
        files[header] = None
        if kind == tarfile.REGTYPE:
            files[header] = chance.randbytes(chance.choice([0, 1, 512, 700]))
        elif kind == tarfile.DIRTYPE:
            header.mode |= 0o700
        elif kind == tarfile.LNKTYPE:
            header.linkname = chance.choice(others or ["missing"])
        elif kind == tarfile.SYMTYPE:
            header.linkname = chance.choice(TARGETS)
            links.add(name)
        others = [other for other in [*others, name] if other not in links]
    return files


@pytest.mark.stress
def test_random_archives_give_what_gnu_tar_gives(tmp_dir):
    runs = 2000
    compared = 0
    for seed in range(runs):
        chance = random.Random(seed)
        directory = tmp_dir / str(seed)
        directory.mkdir()
        compression = chance.choice(["", "gz", "bz2"])
        data = tarball(random_members(chance), compression) + bytes(chance.choice([0, 512]))
        try:
            ours = described(unpacked(directory, data))
        except Failure:
            ours = None
        assert sorted(os.listdir(directory)) == ["archive", "ours"], seed
        gnu = by_gnu_tar(directory)
        if gnu:
            assert ours == described(gnu), seed
            compared += 1
    assert compared > runs / 3


@pytest.mark.parametrize(
    "packing",
    [
        "tar -Scf - App",
        "tar -Scf - --format=posix App",
        "tar -Scf - --format=posix --sparse-version=0.0 App",
        "tar -Scf - --format=posix --sparse-version=0.1 App",
        "tar -Scf - --label=nightly App",
        "find App | tar -Scf - -T -",
        "tar -SPcf - $PWD/App",
        "rm App/holes; tar --incremental -cf - App",
        "tar -SJcf - App; head -c 4096 /dev/zero",
        "tar -Szcf - App; head -c 4096 /dev/zero",
        "tar -Scf a App; head -c 900 a | xz; tail -c +901 a | xz",
    ],
)
def test_archives_made_by_gnu_tar(tmp_dir, packing):
    subprocess.run(["sh", "-ec", ODD_FILES], cwd=tmp_dir, check=True)
    data = subprocess.check_output(["sh", "-ec", packing], cwd=tmp_dir)
    tree = unpacked(tmp_dir, data)
    assert described(tree) == described(by_gnu_tar(tmp_dir))
    assert sum(path.lstat().st_blocks for path in tree.rglob("*")) * 512 < 1 << 20


def test_a_later_member_replaces_a_link_and_leaves_its_target_alone(tmp_dir):
    (tmp_dir / "outside").write_text("kept")
    link = member("link", tarfile.SYMTYPE, linkname=str(tmp_dir / "outside"))
    hard = member("hard", tarfile.LNKTYPE, linkname="link")
    tree = unpacked(tmp_dir, tarball({link: None, hard: None, "link": "new"}))
    assert (tmp_dir / "outside").read_text() == "kept"
    assert (tmp_dir / "outside").stat().st_nlink == 1
    assert (tree / "link").read_text() == "new"


def test_modes_and_times_depend_on_neither_the_umask_nor_the_headers_owner(tmp_dir):
    files = {
        member("locked", tarfile.DIRTYPE, mode=0o050): None,
        member("locked/implied/early", mode=0o444, mtime=-5, uid=1234): "",
        member("late", mtime=1 << 40): "",
        member("link", tarfile.SYMTYPE, linkname="late"): None,
    }
    umask = os.umask(0o077)
    try:
        tree = unpacked(tmp_dir, tarball(files))
    finally:
        os.umask(umask)
    found = {path.name: path.lstat() for path in tree.rglob("*")}
    modes = [stat.S_IMODE(found[name].st_mode) for name in ("locked", "implied", "early")]
    assert modes == [0o750, 0o755, 0o644]
    times = [found[name].st_mtime for name in ("locked", "link", "early", "late")]
    assert times == [1_700_000_000, 1_700_000_000, 0, 0xFFFFFFFF]
    assert found["early"].st_uid == os.geteuid()


def test_devices_are_left_out(tmp_dir):
    files = {member("null", tarfile.CHRTYPE): None, "note": "one"}
    files[member("again", tarfile.LNKTYPE, linkname="null")] = None
    assert os.listdir(unpacked(tmp_dir, tarball(files))) == ["note"]


def test_a_gzipped_archive_may_lack_its_closing_block_but_not_a_plain_one(tmp_dir):
    data = tarball({"note": "one"}, "")[:1024]
    assert os.listdir(unpacked(tmp_dir, gzip.compress(data))) == ["note"]
    with pytest.raises(Failure, match="cut short"):
        unpacked(tmp_dir / "ours", data)


def _gzipped_in_odd_ways():
    data = tarball({"note": "one" * 1000}, "")
    whole = gzip.compress(data)
    return {
        "two streams": (gzip.compress(data[:700]) + gzip.compress(data[700:]), True),
        "zeros after it": (whole + bytes(5000), True),
        "text after it": (whole + b"<html>", False),
        "no checksum": (whole[:-8], False),
        "a wrong checksum": (whole[:-8] + bytes(4) + whole[-4:], False),
        "a wrong size": (whole[:-4] + bytes(4), False),
    }


@pytest.mark.parametrize("way", _gzipped_in_odd_ways())
def test_gzip_is_checked_to_its_end(tmp_dir, way):
    data, is_whole = _gzipped_in_odd_ways()[way]
    if is_whole:
        assert (unpacked(tmp_dir, data) / "note").read_text() == "one" * 1000
    else:
        with pytest.raises(Failure, match="damaged"):
            unpacked(tmp_dir, data)


@pytest.mark.parametrize(
    "name, limit",
    [("d/" * 1100 + "f", "256 levels"), ("n" * 256, "255 bytes"), (("n" * 99 + "/") * 40, "3072")],
    ids=["depth", "name", "path"],
)
def test_a_name_past_a_limit_is_refused(tmp_dir, name, limit):
    with pytest.raises(Failure, match=limit):
        unpacked(tmp_dir, tarball({name: ""}))


def test_the_deepest_tree_and_a_link_to_anywhere_reach_the_job(fat):
    deepest = "d/" * (MAX_DEPTH - 1) + "f"
    link = member("App/shell", tarfile.SYMTYPE, linkname="/bin/sh")
    fat.tarball({"App/note": "one", deepest: "deep", link: None})
    job = fat("run", "--strict", "--", "/opt/src/App/shell", "-c", f"cat /opt/src/{deepest}")
    assert job.stdout == "deep", job


def test_a_copy_keeps_holes_hard_links_and_fifos(tmp_dir):
    subprocess.run(["sh", "-ec", f"{ODD_FILES} rmdir empty"], cwd=tmp_dir, check=True)
    (tmp_dir / "copy").mkdir()
    copier = FileCopier()
    for path in (tmp_dir / "App").iterdir():
        copier.copy(path, tmp_dir / "copy" / path.name)
    assert described(tmp_dir / "copy") == described(tmp_dir / "App")
    assert (tmp_dir / "copy/holes").stat().st_blocks * 512 < 1 << 20


def zipped(files, modes=None, system=3):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name, content in files.items():
            entry = zipfile.ZipInfo(name)
            entry.create_system = system
            entry.external_attr = (modes or {}).get(name, 0) << 16 | 0x20  # DOS's archive flag
            archive.writestr(entry, content)
    return buffer.getvalue()


def test_a_zip_keeps_its_run_bits_and_links(tmp_dir):
    modes = {"App/run": stat.S_IFREG | 0o755, "App/python": stat.S_IFLNK | 0o777}
    files = {"App/run": "true", "App/python": "/usr/bin/python3", "App/é": "one", "App/empty/": ""}
    tree = unpacked(tmp_dir, zipped(files, modes))
    assert (tree / "App/run").stat().st_mode == stat.S_IFREG | 0o755
    assert (tree / "App/é").stat().st_mode == stat.S_IFREG | 0o644
    assert os.readlink(tree / "App/python") == "/usr/bin/python3"
    assert (tree / "App/empty").is_dir()


def test_a_zip_from_windows_has_backslashes(tmp_dir):
    tree = unpacked(tmp_dir, zipped({"App\\note": "one"}, system=0))
    assert (tree / "App/note").read_text() == "one"


@pytest.mark.parametrize(
    "files, named",
    [
        ({"../outside": "x"}, "`..`"),
        ({"up": "..", "up/outside": "x"}, "lies behind"),
        ({"large": "x" * 101}, "--max-unpacked-size"),
        ({"a": "", "b": "", "c": ""}, "--max-members"),
    ],
)
def test_a_zip_is_under_the_same_rules(tmp_dir, files, named):
    data = zipped(files, {"up": stat.S_IFLNK | 0o777})
    with pytest.raises(Failure, match=named):
        unpacked(tmp_dir, data, max_size=100, max_members=2)
    assert sorted(os.listdir(tmp_dir)) == ["archive", "ours"]


def test_a_zip_is_installed(fat):
    fat.recipe(None)
    fat.tarball(zipped(project(requirements="", requires=())), "app.zip")
    job = fat("run", "--strict", "--", "python3", "-c", "import app; print(app.VERSION)")
    assert job.stdout == "1.0\n", job


def test_holes_hard_links_and_fifos_reach_the_job(fat):
    script = f"{ODD_FILES} tar -Scf - -C .. App"
    fat.tarball(subprocess.check_output(["sh", "-ec", script], cwd=fat.tmp_dir))
    check = """import os, stat
os.chdir("/opt/src/App")
print(stat.S_ISFIFO(os.lstat("pipe").st_mode), os.path.samefile("note", "hard"))
print(os.stat("holes").st_size)"""
    job = fat("run", "--strict", "--", "python3", "-c", check)
    assert job.stdout.splitlines() == ["True True", str(8 << 20)]
