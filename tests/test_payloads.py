"""A wheel that the host unzips ahead of its step ends up as pip alone would leave it."""

import os
import random
import zipfile
from contextlib import suppress

import pytest

from fatsqsh.bake.unzip import unzip
from fatsqsh.guest.builder.parallel_wheels import PAYLOADS
from fatsqsh.guest.builder.payload import DividedWheel, Unusual, require_distinct_files
from tests.support.accounts import as_user
from tests.support.artifacts import PACKAGES, read, wheel

LEFT_TO_PIP = "leaving the wheels to pip"
# Prints whether the bytecode is of the source as it is now, and the file that it names.
INSPECT_BYTECODE = """
import marshal, os, app
data = open(app.__cached__, "rb").read()
print(int.from_bytes(data[8:12], "little") == int(os.stat(app.__file__).st_mtime))
print(marshal.loads(data[16:]).co_filename)
"""
# Prints whether the payloads are still there, and the modes of what came from them.
INSPECT_MODES = f"""
import os
print(os.path.exists("{PAYLOADS}"))
for name in ("", "deep", "deep/run", "__init__.py"):
    print("%o" % (os.stat("/{PACKAGES}/app/" + name).st_mode & 0o7777))
"""
SIZES = [0, 1, 1000, 1 << 16, (1 << 16) + 1, 1 << 20, (2 << 20) + 1]


def log_of(fat, answer):
    return fat("show", answer.key, "--log").log


def write_zip(path, chance, sizes):
    """Returns the files. Zeros inflate a thousandfold, and random bytes not at all."""
    files = {}
    with zipfile.ZipFile(path, "w") as archive:
        for number, size in enumerate(sizes):
            name = chance.choice(["", "a/", "a/é b/c/"]) + str(number)
            files[name] = chance.choice([bytes, chance.randbytes])(size)
            header = zipfile.ZipInfo(name)
            header.compress_type = chance.choice([zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED])
            with archive.open(header, "w", force_zip64=chance.random() < 0.5) as member:
                member.write(files[name])
    return files


def unzipped(path, directory):
    with zipfile.ZipFile(path) as archive:
        unzip(path, archive.infolist(), directory)
    files = [file for file in directory.rglob("*") if file.is_file()]
    return {str(file.relative_to(directory)): file.read_bytes() for file in files}


@pytest.mark.parametrize("seed", range(4))
def test_unzipping_gives_what_was_zipped(tmp_dir, seed):
    files = write_zip(tmp_dir / "a.zip", random.Random(seed), SIZES * 2)
    assert unzipped(tmp_dir / "a.zip", tmp_dir / "out") == files


def test_a_damaged_byte_is_refused_unless_it_changes_no_file(tmp_dir):
    path = tmp_dir / "a.zip"
    files = write_zip(path, random.Random(1), [0, 5, 30, 30, 30, 30])
    whole = path.read_bytes()
    outcomes = []
    for position in range(whole.index(b"PK\x01\x02")):  # up to the table of contents
        damaged = bytearray(whole)
        damaged[position] ^= 0x10
        path.write_bytes(damaged)
        outcomes.append(None)
        with suppress(Exception):
            outcomes[-1] = unzipped(path, tmp_dir / str(position))
    assert None in outcomes
    assert [found for found in outcomes if found not in (None, files)] == []


def test_a_member_is_not_unzipped_far_past_the_size_that_it_claims(tmp_dir):
    with zipfile.ZipFile(tmp_dir / "a.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("zeros", bytes(20 << 20))
        (member,) = archive.infolist()
    member.file_size = 10
    with pytest.raises(zipfile.BadZipFile):
        unzip(tmp_dir / "a.zip", [member], tmp_dir / "out")
    assert os.path.getsize(tmp_dir / "out/zeros") <= 1 << 20


def test_the_bytecode_is_valid(fat):
    shipped = {"app/__pycache__/__init__.cpython-311.pyc": "stale"}
    fat.recipe(None)
    fat.tarball(dict([wheel("app", more=shipped)]))
    assert LEFT_TO_PIP not in log_of(fat, fat.built())
    job = fat("run", "--", "python3", "-B", "-c", INSPECT_BYTECODE)
    assert job.stdout.split() == ["True", f"/{PACKAGES}/app/__init__.py"]


def test_modes_follow_the_image_and_not_the_builder_and_no_step_sees_the_payloads(fat, users):
    fat.recipe(f"""[install]
        setup = ["mkdir -p /{PACKAGES}", "chmod 2775 /{PACKAGES}", "chmod 555 /"]
        finish = ["python3 inspect_app >seen"]""")
    app = wheel("app", more={"app/deep/run": ""}, programs=["app/deep/run"])
    fat.tarball(dict([app, ("inspect_app", INSPECT_MODES)]))
    answer = fat.built(prefix=[*as_user("first"), "sh", "-c", 'umask 077; exec "$@"', "sh"])
    assert LEFT_TO_PIP not in log_of(fat, answer)
    assert read(answer.image, "opt/src/seen").split() == ["False", "2755", "2755", "755", "644"]


@pytest.mark.parametrize("method", ["plain", "graft"])
@pytest.mark.sampled
def test_a_payload_is_searched_for_secrets(fat, method):
    fat.recipe('[install]\nsecrets = ["TOKEN"]')
    fat.tarball(dict([wheel("app", more={"app/settings": "a long token"})]))
    answer = fat.fallback("recipe", "--method", method, TOKEN="a long token")
    assert "app/settings holds the value of the secret TOKEN" in answer.reason


def test_wheels_that_ship_the_same_file_are_left_to_pip(fat):
    fat.recipe(None)
    fat.tarball(dict(wheel(name, more={"same.py": f"# {name}"}) for name in ("one", "two")))
    answer = fat.built()
    assert LEFT_TO_PIP in log_of(fat, answer)
    assert read(answer.image, f"{PACKAGES}/same.py") in ("# one", "# two")
    assert read(answer.image, f"{PAYLOADS[1:]}/0/same.py") is None


@pytest.mark.parametrize("way", ["purelib", "platlib", "data/lib/python3.11/dist-packages"])
def test_a_file_that_comes_by_way_of_data_counts_as_the_same(tmp_dir, way):
    name, data = wheel("app", more={f"app-1.0.data/{way}/app/__init__.py": "# the other"})
    (tmp_dir / name).write_bytes(data)
    with pytest.raises(Unusual, match="is there 2 times"):
        require_distinct_files([DividedWheel(tmp_dir / name)])


@pytest.mark.parametrize("member", ["../outside.py", "app/__init__.py/below"])
@pytest.mark.sampled
def test_pip_refuses_a_bad_wheel(fat, member):
    fat.recipe(None)
    fat.tarball(dict([wheel("app", more={member: ""})]))
    answer = fat.start("build")
    answer.process.wait()
    assert answer.status == "fallback"
    assert "pip failed" in answer.reason


def test_a_build_and_a_job_name_the_damaged_wheel(fat):
    name, data = wheel("app", more={"app/file.py": "# whole"})
    fat.recipe(None)
    fat.tarball(dict([wheel("other"), (name, data.replace(b"# whole", b"# wrong"))]))
    message = f"the wheel {name} cannot be read (app/file.py is damaged)"
    assert message in fat.fallback("tarball").reason
    job = fat.start("run", "--", "true")
    job.process.wait()  # pip prints a traceback, which `wait` would take for ours
    assert job.code != 0
    assert message in job.stdout + job.stderr
