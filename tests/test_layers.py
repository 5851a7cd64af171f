"""When two commits share their dependencies, and when they must not."""

import pytest

from fatsqsh.guest.plan import make_plan
from fatsqsh.guest.recipe import Install
from tests.support.artifacts import read, wheel

RANDOM = '[install]\nsetup = ["cat /proc/sys/kernel/random/uuid > /layer"]\n'


def test_a_layer_is_reused_until_it_is_old_refreshed_or_for_other_inputs(fat):
    fat.recipe(RANDOM)
    commits = (f"--tarball-id={number}" for number in range(9))

    def layer(*words, **env):
        return read(fat.built(next(commits), *words, **env).image, "layer")

    seen = [layer()]
    assert layer() == seen[0]
    seen += [layer("--refresh"), layer(PIP_INDEX_URL="https://other.invalid/")]
    assert layer() == seen[1]
    fat.age(2, "deps/*")
    assert layer("--deps-max-age", "3d") in seen[:2]
    seen.append(layer())
    fat.recipe(RANDOM + 'salt = "1"')
    seen.append(layer())
    assert len(set(seen)) == len(seen)
    assert all(path.stat().st_size < 100_000 for path in fat.cache.glob("deps/*"))


def test_a_change_in_a_nested_file_gives_a_new_layer(fat, web):
    fat.recipe(None)
    for version in ("1.0", "2.0"):
        files = {
            "requirements-dev.txt": "-r more/a.txt",
            "requirements.txt": "absent",
            "more/a.txt": "-c b.txt\nright",
        }
        fat.tarball(files | {"more/b.txt": f"right=={version}"})
        assert fat.manifest(fat.built())["packages"]["right"] == version


def test_requirements_that_point_into_the_tarball_are_not_shared(fat):
    fat.recipe("[install]\nwheels = []")
    for code in ("one", "two"):
        name, data = wheel("local", code=f"# {code}")
        fat.tarball({"App/requirements.txt": f"./vendor/{name}", f"App/vendor/{name}": data})
        answer = fat.built()
        assert fat.manifest(answer)["layer"] is None
        assert "points into the tarball" in answer.stderr
        assert code in read(
            answer.image, "usr/local/lib/python3.11/dist-packages/local/__init__.py"
        )


@pytest.mark.parametrize(
    "line, shared",
    [
        ("a==1 ; python_version > '3'  # ./comment", True),
        ("--extra-index-url https://i.example/simple", True),
        (f"a @ git+https://g.example/a@{'0' * 40}", True),
        (f"a @ https://f.example/a.whl#sha256={'0' * 64}", True),
        ("a @ git+https://g.example/a@main", False),
        ("https://f.example/a.whl", False),
        ("-r https://f.example/more.txt", False),
        ("-e .", False),
        ("a @ file:///opt/src/a", False),
        ("--find-links vendor", False),
        ("a==${VERSION}", False),
    ],
)
def test_which_lines_allow_sharing(tmp_dir, line, shared):
    (tmp_dir / "requirements.txt").write_text(line)
    assert bool(make_plan(tmp_dir, Install()).unshareable) != shared
