"""A layer that is made from an earlier one equals the layer that is built from nothing."""

import io
import os
import random
import struct
import zipfile
from pathlib import Path

import pytest

from fatsqsh.core.files import remove_tree
from tests.support.artifacts import PACKAGES, read, unpack, wheel
from tests.support.projects import BACKEND, static_project
from tests.support.trees import snapshot, with_links
from tests.support.web import web_server

BALLAST = ["pad1", "pad2", "pad3"]  # so that most of the packages stay
PYTHONS_OWN = (b"usr/lib", b"usr/bin")
ONLY_THE_DIFFERENCE = "installing only the difference"
EVERYTHING = "installing everything"


def wheel_with(name, version, files, requires=()):
    file_name, data = wheel(name, version, requires)
    record = f"{name}-{version}.dist-info/RECORD"
    with zipfile.ZipFile(io.BytesIO(data)) as plain:
        members = {path: plain.read(path).decode() for path in plain.namelist()}
    members |= files
    members[record] = "".join(f"{path},,\n" for path in members)
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for path, text in members.items():
            archive.writestr(path, text)
    return file_name, buffer.getvalue()


@pytest.fixture
def index(fat, web):
    """The first step stands in for a base that has `right` 1.0."""
    for name in BALLAST:
        web.put(*wheel(name))
    web.put(*wheel("top", requires=["left"]))
    web.put(*wheel("needy", requires=["right>=2"]))
    for name in ("clash1", "clash2"):
        web.put(*wheel_with(name, "1.0", {"common/file.py": f"OWNER = {name!r}"}))
    for version in ("1.0", "2.0"):
        files = {
            f"tool/only_{version[0]}/deep.py": "",
            f"tool-{version}.dist-info/entry_points.txt": f"[console_scripts]\nt{version}=tool:f\n",
        }
        web.put(*wheel_with("tool", version, files))
    use_installer(fat, "pip")
    return web


def use_installer(fat, installer):
    fat.recipe(f"""[install]
        installer = "{installer}"
        [[step]]
        packages = ["right==1.0"]
        [[step]]
        requirements = ["requirements.txt"]""")


def commit(fat, lines, *options):
    note = f"commit {len(fat.calls)}"
    fat.tarball({"requirements.txt": "\n".join([*BALLAST, *lines]), "note": note})
    return fat.built(*options)


def installed(answer, directory):
    """The whole image. No install touches Python's own files, so even their times must agree.

    Other bytecode holds its source's time, so it counts by whether that is right.
    """
    tree = {}
    for name, facts in with_links(snapshot(unpack(answer.image, directory))).items():
        if name.startswith(PYTHONS_OWN):
            tree[name] = facts
        elif name.endswith(b".pyc"):
            tree[name] = (facts.mode, is_up_to_date(directory / os.fsdecode(name)))
        else:
            tree[name] = (facts.mode, facts.content)
    return tree


def is_up_to_date(bytecode):
    source = bytecode.parent.with_name(bytecode.name.partition(".")[0] + ".py")
    if not source.exists():
        return None
    status = source.stat()
    return bytecode.read_bytes()[8:16] == struct.pack("<II", int(status.st_mtime), status.st_size)


def assert_as_from_nothing(fat, answer):
    """The other cache gets only the first step's layer, which stands in for a part of the base."""
    cache = fat.tmp_dir / f"other-{len(fat.calls)}"
    first_layer = f"deps/{fat.manifest(answer)['layers'][0]['name']}.sqsh"
    fat.write(cache / first_layer, (fat.cache / first_layer).read_bytes())
    fresh = fat.built("--cache-dir", cache)
    assert fat.reused(fresh) == {"step 1": True, "step 2": False}
    assert fat.manifest(answer)["packages"] == fat.manifest(fresh)["packages"]
    assert installed(answer, cache / "amended") == installed(fresh, cache / "fresh")
    remove_tree(cache)


def next_lines(lines, chance):
    """One line of a package comes, goes or changes."""
    spellings = chance.choice(
        [
            ["top"],
            ["left"],
            ["needy"],
            ["clash1"],
            ["clash2"],
            ["right==2.0", "right"],
            ["tool", "tool==1.0", "tool==2.0"],
        ]
    )
    others = [line for line in lines if line not in spellings]
    choices = [[*others, line] for line in spellings if line not in lines]
    if others != lines:
        choices.append(others)
    return chance.choice(choices)


@pytest.mark.parametrize(("installer", "seed", "length"), [("pip", 3, 8), ("uv", 6, 8)])
@pytest.mark.stress
def test_random_histories(fat, index, installer, seed, length):
    use_installer(fat, installer)
    chance = random.Random(seed)
    lines = ["top", "tool==1.0"]
    commit(fat, lines)
    amended = 0
    for _ in range(length):
        lines = next_lines(lines, chance)
        # uv installs in parallel, so not even two first builds agree on a file that two ship.
        while installer == "uv" and {"clash1", "clash2"} <= set(lines):
            lines = next_lines(lines, chance)
        answer = commit(fat, lines)
        assert_as_from_nothing(fat, answer)
        amended += ONLY_THE_DIFFERENCE in answer.stderr and EVERYTHING not in answer.stderr
    assert amended


def test_orphans_and_old_files_go_and_a_package_of_the_base_is_replaced(fat, index, runtime):
    commit(fat, ["top", "tool==1.0", "extra"])
    index.requests.clear()
    answer = commit(fat, ["tool==2.0", "needy", "extra"])
    assert "-left 1.0, -tool 1.0, -top 1.0, +needy 1.0, +right 2.0, +tool 2.0" in answer.stderr
    assert EVERYTHING not in answer.stderr
    assert_as_from_nothing(fat, answer)


@pytest.mark.parametrize(
    ("before", "after", "why"),
    [
        ([], ["top", "needy", "tool"], "no earlier layer is near enough"),
        (["right==2.0"], [], "the base's right has to come back"),
        (["clash1"], ["clash1", "clash2"], "clash2 and clash1 both ship"),
        (["clash1", "clash2"], ["clash1"], "clash2 and clash1 both ship"),
    ],
)
@pytest.mark.stress
def test_what_cannot_be_amended_exactly_is_built_from_nothing(fat, index, before, after, why):
    commit(fat, before)
    answer = commit(fat, after)
    assert f"{EVERYTHING}, because {why}" in answer.stderr
    assert_as_from_nothing(fat, answer)


@pytest.mark.stress
def test_another_projects_layers_do_not_crowd_out_the_one_to_start_from(fat, index):
    use_installer(fat, "uv")
    layer = Path(commit(fat, [], "--layered").layers[-2])
    step_identity = layer.name.partition("-")[2][:8]
    for number in range(100):
        layer.with_name(f"{number:016x}-{step_identity}{number:020x}.sqsh").touch()
    assert ONLY_THE_DIFFERENCE in commit(fat, ["left"], "--layered").stderr


@pytest.mark.stress
def test_an_expired_layer_is_kept_until_the_index_moves(fat, index):
    first = commit(fat, [], "--layered")
    fat.age(2)
    second = commit(fat, [], "--layered")
    assert second.layers[:-1] == first.layers[:-1]
    assert "runs again" not in commit(fat, [], "--layered").stderr
    fat.age(2)
    index.put(*wheel("pad1", "1.1"))
    third = commit(fat, [], "--layered")
    assert third.layers[:-2] == first.layers[:-1]
    assert (
        fat("run", "--layered", "--", "python3", "-c", "import pad1; print(pad1.VERSION)").stdout
        == "1.1\n"
    )


@pytest.mark.stress
def test_the_stack_has_a_greatest_depth(fat, index):
    use_installer(fat, "uv")
    depths = []
    for count in range(6):
        index.put(*wheel(f"more{count}"))
        lines = ["top", *(f"more{number}" for number in range(count + 1))]
        depths.append(len(commit(fat, lines, "--layered").layers))
    assert depths == [4, 5, 6, 7, 8, 8]


@pytest.mark.stress
def test_a_source_package_is_compiled_once(fat, index):
    index.put(*BACKEND)
    files = static_project("native-1.0", name="native")
    index.put("native-1.0.tar.gz", files)
    commit(fat, ["native", "right==2.0"])
    index.requests.clear()
    assert EVERYTHING not in commit(fat, ["native", "right==2.0", "extra"]).stderr
    answer = commit(fat, ["native"])
    assert EVERYTHING in answer.stderr
    assert fat.manifest(answer)["packages"]["native"] == "1.0"
    assert index.asked_for("backend") == []
    commit(fat, ["native"], "--refresh")
    assert index.asked_for("backend")


SOURCE_PACKAGE = {
    "native-1.0/pyproject.toml": '[build-system]\nrequires = ["compiler"]\n'
    'build-backend = "compiler"\n'
}


def compiler(version):
    """A build backend whose wheels tell its version."""
    name, data = wheel("native", code=f"COMPILER = {version!r}")
    hook = f"def build_wheel(to, *_, **__): open(to + '/{name}', 'wb').write({data!r}); "
    return wheel("compiler", version, code=f"{hook}return {name!r}")


@pytest.mark.stress
def test_a_source_package_is_compiled_again_when_its_build_requirements_change(fat, web):
    def build(*lines):
        note = str(len(fat.calls))
        fat.tarball({"requirements.txt": "\n".join(["native", *lines]), "note": note})
        answer = fat.built()
        return read(answer.image, f"{PACKAGES}/native/__init__.py").split()[-1], answer

    fat.recipe(None)
    web.put("native-1.0.tar.gz", SOURCE_PACKAGE)
    web.put(*compiler("1.0"))
    assert build()[0] == "'1.0'"
    fat.age(2)
    assert "comes to the same packages" in build()[1].stderr
    fat.age(2)
    web.put(*compiler("2.0"))
    assert build()[0] == "'2.0'"
    assert len(list(fat.cache.glob("wheels/*"))) == 2
    with web_server(fat.tmp_dir / "other") as other:
        other.put(*compiler("3.0"))
        assert build(f"--extra-index-url {other.url}/simple/")[0] == "'3.0'"
