"""Older and newer tools, played by wrappers that refuse what those versions refuse."""

import shutil

import pytest

from fatsqsh.container import mksquashfs
from fatsqsh.core import allocation
from fatsqsh.core.units import GIB, MIB
from tests.support.artifacts import changed_base, read

OPTIONS_OF_4_3 = (
    "-b|-comp|-X*|-noD|-noF|-noI|-noX|-no-exports|-no-sparse|-no-duplicates|-processors|-mem|"
    "-noappend|-all-root|-exit-on-error|-no-progress|-user-xattrs|-no-xattrs|-f|-d"
)


def wrap(fat, program, script):
    fat.fake(program, f'{script}\nexec {shutil.which(program)} "$@"')


@pytest.mark.parametrize("method", ["graft", "plain"])
def test_squashfs_tools_4_3_builds(fat, method):
    script = f"""for word; do case $word in
        -version) echo "version 4.3 (2014/05/12)"; exit ;;
        {OPTIONS_OF_4_3}) ;;
        -*) echo "invalid option $word"; exit 1 ;;
    esac; done"""
    wrap(fat, "mksquashfs", script)
    wrap(fat, "unsquashfs", script)
    assert read(fat.built("--method", method).image, "note") == "one"


@pytest.mark.parametrize("status", [1, 2], ids=["4.4", "4.5"])
def test_a_device_in_the_base_does_not_stop_the_plain_build(fat, status):
    complaint = "create_inode: could not create character device dev/null"
    real = shutil.which("unsquashfs")
    fat.fake("unsquashfs", f'echo "{complaint}"; {real} "$@"; exit {status}')
    assert read(fat.built("--method", "plain").image, "note") == "one"


def test_an_unsquashfs_that_loses_a_file_and_exits_with_0_is_not_believed(fat):
    complaint = "writer: failed to write data block 0"
    fat.fake("unsquashfs", f'{shutil.which("unsquashfs")} "$@"; echo "{complaint}"')
    assert complaint in fat.fallback("base", "--method", "plain").stderr


def test_a_squashfuse_ll_that_ignores_uid_0_builds_on_another_users_files(fat, base):
    """0.2.0 to 0.6.2 accept uid=0 and gid=0, and take them to mean the image's own."""
    script = """[ "$1" != --help ] || { echo squashfuse 0.6.2; exit; }
        [ "$2" != uid=0,gid=0 ] || shift 2"""
    wrap(fat, "squashfuse_ll", script)
    owned = fat.tmp_dir / "owned.sqsh"
    shutil.copy(base, owned)
    (fat.tmp_dir / "more/theirs").mkdir(parents=True)
    append = ["mksquashfs", "more", owned, "-force-uid", "1000", "-force-gid", "1000"]
    assert fat.spawn(*append, "-no-recovery").wait().code == 0
    fat.recipe('[install]\nfinish = ["cp App/note /theirs"]')
    assert read(fat.built("--base", owned, "--method=graft").image, "theirs/note") == "one"


@pytest.mark.parametrize("cpus", [1, 5, 35, 384])
@pytest.mark.parametrize("memory", [200 * MIB, 2000 * GIB])
@pytest.mark.parametrize("block_size", [MIB // 8, MIB])
def test_mksquashfs_gets_the_memory_that_4_7_demands(monkeypatch, cpus, memory, block_size):
    monkeypatch.setattr(allocation, "cpus", lambda: cpus)
    monkeypatch.setattr(allocation, "memory", lambda: memory)
    _, processors, _, megabytes = mksquashfs.limits(block_size)
    blocks = int(megabytes.removesuffix("M")) * MIB // block_size
    assert 1 <= int(processors) <= cpus
    assert blocks >= 44 * int(processors)
    assert blocks >= 176


def test_mksquashfs_takes_at_most_a_quarter_of_the_allocations_memory(monkeypatch):
    monkeypatch.setattr(allocation, "cpus", lambda: 64)
    monkeypatch.setenv("SLURM_MEM_PER_NODE", "400")
    assert mksquashfs.limits(MIB // 8)[-2:] == ["-mem", "100M"]


def test_duplicates_are_sought_unless_many_files_have_one_size(fat):
    arguments = fat.tmp_dir / "arguments"
    wrap(fat, "mksquashfs", f'echo "$@" >>{arguments}')
    fat.built()
    assert "-no-duplicates" not in arguments.read_text()
    fat.tarball({"App/note": "one"} | {f"data/{n}": f"{n:05}" for n in range(2001)})
    fat.built()
    assert "-no-duplicates" in arguments.read_text()


def test_a_kernel_without_an_overlay_option_builds_the_plain_way(fat):
    fat.fail_while_mounting("mount:error=EINVAL:when=2")  # the first call is unshare's own
    assert fat.manifest(fat.built())["method"] == "plain"


def test_the_plain_build_keeps_the_modes_that_a_graft_keeps(fat, base):
    script = """mkdir odd odd/shared odd/sticky; touch odd/setuid odd/setgid odd/open
        mkfifo odd/pipe; cd odd; chmod 4755 setuid; chmod 2755 setgid; chmod 666 open pipe
        chmod 2775 shared; chmod 1777 sticky"""
    odd = changed_base(base, fat.tmp_dir / "odd.sqsh", script)

    def modes(image):
        lines = fat.spawn("unsquashfs", "-lln", image, "odd").wait().stdout.splitlines()
        return [line.split()[0] for line in lines]

    for method in ("graft", "plain"):
        image = fat.built("--base", odd, "--method", method, "--cache-dir", method).image
        assert modes(image) == modes(odd), method
