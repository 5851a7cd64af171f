"""When two commits share their dependencies, and when they must not."""

import pytest

from tests.support.artifacts import PACKAGES, project, read, wheel

RANDOM = '[install]\nsetup = ["cat /proc/sys/kernel/random/uuid > /layer"]\n'


@pytest.mark.stress
def test_a_layer_is_reused_until_it_is_old_refreshed_or_for_other_inputs(fat, small_base):
    fat.recipe(RANDOM)
    commits = (f"--tarball-id={number}" for number in range(9))

    def layer(*words, **env):
        return read(fat.built(next(commits), *words, **env).image, "layer")

    seen = [layer()]
    assert layer() == seen[0]
    seen.append(layer("--refresh"))
    seen.append(layer(PIP_INDEX_URL="https://other.invalid/"))
    assert layer() == seen[1]
    fat.age(2, "deps/*")
    assert layer("--deps-max-age", "3d") in seen[:2]
    seen.append(layer())
    fat.recipe(RANDOM + 'salt = "1"')
    seen.append(layer())
    assert len(set(seen)) == len(seen)
    assert all(path.stat().st_size < 100_000 for path in fat.cache.glob("deps/*"))


@pytest.mark.stress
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


def test_a_wheel_in_the_tarball_is_an_input_of_the_layer(fat):
    fat.recipe("[install]\nwheels = []")
    for code in ("one", "two"):
        name, data = wheel("local", code=f"# {code}")
        fat.tarball({"App/requirements.txt": f"./vendor/{name}", f"App/vendor/{name}": data})
        answer = fat.built()
        assert not fat.manifest(answer)["layer"]["reused"]
        assert code in read(answer.image, f"{PACKAGES}/local/__init__.py")


@pytest.mark.stress
def test_a_vendored_wheel_behind_another_option_is_each_commits_own(fat, web):
    fat.recipe("[install]\nwheels = []")
    line = f"--extra-index-url {web.url}/simple/ --find-links vendor\nlocal"
    for code in ("one", "two"):
        name, data = wheel("local", code=f"# {code}")
        fat.tarball({"App/requirements.txt": line, f"App/vendor/{name}": data})
        assert code in read(fat.built().image, f"{PACKAGES}/local/__init__.py")


@pytest.mark.stress
def test_a_nested_file_behind_another_option_counts(fat, web):
    fat.recipe(None)
    for version in ("1.0", "2.0"):
        files = {"requirements.txt": "--prefer-binary -r base.txt", "base.txt": f"right=={version}"}
        fat.tarball(files)
        assert fat.manifest(fat.built())["packages"]["right"] == version


def test_the_value_of_a_passed_variable_counts_in_the_layer(fat):
    fat.recipe('[install]\npass-env = ["WHICH"]\nsetup = ["echo $WHICH > /layer"]')
    for value in ("1", "2"):
        assert read(fat.built("--tarball-id", value, WHICH=value).image, "layer") == f"{value}\n"


@pytest.mark.stress
def test_a_layer_serves_only_wheels_that_meet_what_its_packages_ask(fat, web):
    fat.recipe(None)
    web.put(*wheel("plugin", "1.0", ["app"]))
    web.put(*wheel("plugin", "2.0", ["app<2"]))

    def build(version):
        fat.tarball(project(version, requirements="plugin", requires=()))
        manifest = fat.manifest(fat.built())
        return manifest["packages"]["plugin"], manifest["layer"]["reused"]

    assert build("1.0") == ("2.0", False)
    assert build("1.1") == ("2.0", True)
    assert build("2.0") == ("1.0", False)
