"""A recipe's [[step]] tables: their order, their layers, and what each may see."""

import json

import pytest

from scripts.debian import debian_base
from tests.support.artifacts import PACKAGES, read, wheel
from tests.support.projects import BACKEND, dynamic_project, static_project

UUID = "cat /proc/sys/kernel/random/uuid"


def test_steps_that_conflict_are_installed_in_order(fat, web):
    web.put(*wheel("old", requires=["right<2"]))
    fat.recipe('[[step]]\npackages = ["old"]\n[[step]]\npackages = ["right==2.0"]')
    fat.tarball({"requirements.txt": "absent"})  # steps turn detection off
    packages = fat.manifest(fat.built())["packages"]
    assert packages.items() >= {"old": "1.0", "right": "2.0"}.items()


def test_a_step_runs_again_from_the_one_whose_input_changed_and_says_so(fat):
    fat.recipe(f"""
        [[step]]
        run = ["{UUID} > /first"]
        [[step]]
        run = ["cat App/csrc/deep/a.c > App/built"]
        inputs = ["App/csrc/**"]
        [[step]]
        run = ["cat App/built > /last"]""")

    def build(c, python):
        fat.tarball({"App/csrc/deep/a.c": c, "App/main.py": python})
        answer = fat.built()
        assert read(answer.image, "last") == read(answer.image, "opt/src/App/built") == c
        assert read(answer.image, "opt/src/App/main.py") == python
        return answer

    build("c1", "p1")
    assert set(fat.reused(build("c1", "p2")).values()) == {True}
    answer = build("c2", "p2")
    assert fat.reused(answer) == {"step 1": True, "step 2": False, "step 3": False}
    assert "step 2 runs again: App/csrc/deep/a.c changed" in answer.stderr
    assert "step 3 runs again: an earlier step changed" in answer.stderr


def test_a_profile_shares_the_steps_before_its_own(fat):
    fat.recipe("""
        [[step]]
        run = ["touch /all"]
        [[step]]
        run = ["touch /ray"]
        profile = "ray" """)
    assert read(fat.built().image, "ray") is None
    answer = fat.built("--profile", "ray")
    assert read(answer.image, "ray") == ""
    assert fat.reused(answer) == {"step 1": True, "step 2": False}


@pytest.mark.parametrize("source_dir", ["/opt/src", "/tmp"])
@pytest.mark.stress
def test_a_step_sees_its_inputs_and_what_earlier_ones_made_and_nothing_else(fat, source_dir):
    search = "import glob; print(*sorted(glob.glob(d + '/**/*.in', recursive=True) for d in %r))"
    places = [source_dir, "/tmp/.fatsqsh", "/.fatsqsh/scratch"]
    fat.recipe(f"""[install]
        source-dir = "{source_dir}"
        [[step]]
        run = ["cp App/one.in App/made"]
        inputs = ["App/one.in"]
        [[step]]
        run = ['''ls App > /seen; python3 -c "{search % places}" > /found''']
        inputs = ["App/two.in"]""")
    fat.tarball({"App/one.in": "1", "App/two.in": "2", "App/hidden.in": "3"})
    show = ["sh", "-c", f"cat /seen; echo; ls {source_dir}/App; echo; cat /found"]
    for words in (
        ("run", "--strict", "--"),
        ("run", "--method=plain", "--refresh", "--"),
    ):
        seen, final, found = fat(*words, *show).stdout.split("\n\n")
        assert seen.split() == ["made", "two.in"]
        assert final.split() == ["hidden.in", "made", "one.in", "two.in"]
        assert "two.in" in found
        assert "hidden.in" not in found


def test_env_reaches_the_steps_and_makes_another_image(fat):
    recipe = """[install]
        env = {{ ARCHS = "{}", JOBS = 1 }}
        finish = ["echo $ARCHS $JOBS >> /seen"]
        [[step]]
        run = ["echo $ARCHS $JOBS > /seen"]
        env = {{ JOBS = "8" }}"""
    for archs in ("9.0", "10.0"):
        fat.recipe(recipe.format(archs))
        answer = fat.built()
        assert read(answer.image, "seen") == f"{archs} 8\n{archs} 1\n"
    assert "runs again: ARCHS changed" in answer.stderr


@pytest.mark.stress
def test_args_reach_the_installer_and_the_files_they_name_are_inputs(fat, web):
    web.put(*wheel("needy", requires=["absent"]))
    fat.recipe('[[step]]\npackages = ["needy", "right"]\nargs = ["--no-deps", "-c", "pins.txt"]')
    for version in ("1.0", "2.0"):
        fat.tarball({"pins.txt": f"right=={version}"})
        answer = fat.built()
        assert fat.manifest(answer)["packages"]["right"] == version
    assert "runs again: pins.txt changed" in answer.stderr


def test_a_line_that_is_not_understood_is_named_and_ends_the_sharing(fat, web):
    more = web.put("more.txt", b"left")
    fat.recipe(f"""
        [[step]]
        run = ["true"]
        [[step]]
        packages = ["-r {more}"]
        [[step]]
        run = ["cat App/note > /note"]""")
    answer = fat.built()
    assert f"not sharing step 2 or what follows it: '--requirement {more}'" in answer.stderr
    assert fat.reused(answer) == {"step 1": False}
    assert read(answer.image, "note") == "one"


@pytest.mark.parametrize("make_project", [static_project, dynamic_project])
@pytest.mark.parametrize(
    "recipe, line",
    [
        ('[[step]]\nproject = "App"\nextras = ["test"]', ""),
        ('[[step]]\nrequirements = ["App/requirements.txt"]', ".[test]"),
        (None, "-e .[test]"),
    ],
)
@pytest.mark.stress
def test_a_projects_dependencies_are_shared_and_it_is_editable(
    fat, web, make_project, recipe, line
):
    web.put(*BACKEND)
    fat.recipe(recipe)
    for version in ("1.0", "2.0"):
        files = make_project("App", version, requires=["left"], test=["right<2"])
        fat.tarball(files | {"App/requirements.txt": line})
        answer = fat.built()
    manifest = fat.manifest(answer)
    assert set(fat.reused(answer).values()) == {True}
    assert manifest["packages"].items() >= {"app": "2.0", "left": "1.0", "right": "1.0"}.items()
    assert read(answer.image, f"{PACKAGES}/app.pth") == "/opt/src/App\n"


@pytest.mark.stress
def test_a_directory_under_install_is_not_made_editable(fat, web):
    web.put(*BACKEND)
    fat.recipe(None)
    fat.tarball(static_project("App", requires=["left"]) | {"App/requirements.txt": "."})
    assert read(fat.built().image, f"{PACKAGES}/app.py")


def test_a_projects_groups(fat, web):
    web.put(*BACKEND)
    files = static_project("App")
    files["App/pyproject.toml"] += """[dependency-groups]
        dev = ["left", { include-group = "Lint" }]
        lint = ["extra"]
        docs = ["absent"]"""
    fat.tarball(files)
    fat.recipe('[[step]]\nproject = "App"\ngroups = ["dev"]')
    assert fat.manifest(fat.built())["packages"].keys() >= {"app", "left", "extra"}
    fat.recipe('[[step]]\nproject = "App"\ngroups = ["devel"]')
    assert "step 1: groups: the project has no 'devel'" in fat.fallback("recipe").reason


@pytest.mark.stress
def test_a_local_directory_in_a_step_is_an_input(fat, web):
    web.put(*BACKEND)
    fat.recipe('[[step]]\npackages = ["./vendor/app"]')
    for version, note, is_reused in (("1.0", "a", False), ("1.0", "b", True), ("2.0", "b", False)):
        fat.tarball(static_project("vendor/app", version) | {"note": note})
        answer = fat.built()
        assert fat.reused(answer) == {"step 1": is_reused}
        assert fat.manifest(answer)["packages"]["app"] == version


def test_an_input_that_matches_nothing_is_found_before_any_step_runs(fat):
    fat.recipe('[[step]]\nrun = ["true"]\n[[step]]\nrun = ["true"]\ninputs = ["csrc/*"]')
    answer = fat.fallback("recipe")
    assert "step 2: inputs: 'csrc/*' matches nothing" in answer.reason
    assert not list(fat.cache.glob("deps/*"))


@pytest.mark.parametrize(
    "second, named",
    [
        ('pakages = ["a"]', "key in step 2: 'pakages'; did you mean 'packages'"),
        ('packages = "a"', "packages in step 2 must be a list"),
        ('args = ["-U"]', "step 2 does nothing"),
        ('run = ["a"]\npackages = ["a"]', "run in step 2 does not go with packages"),
        ('run = ["a"]\nextras = ["a"]', "extras in step 2 does not go with run"),
        ('run = ["a"]\ninputs = ["../a"]', "inputs in step 2: '../a' is not inside"),
        ('run = ["a"]\nenv = { A = 9.0 }', "A of env in step 2 must be a string"),
        ('project = "."\ngroups = ["a,b"]', "groups in step 2: 'a,b' is not a name"),
    ],
)
def test_a_mistake_names_the_step_and_the_key(fat, second, named):
    fat.recipe(f'[[step]]\nrun = ["true"]\n[[step]]\n{second}')
    answer = fat("key")
    assert answer.code == 2
    assert named in answer.stderr


def test_setup_can_install_a_debian_package(fat, web, runtime, tmp_dir):
    fat.write(
        "deb/DEBIAN/control",
        "Package: x\nVersion: 1\nArchitecture: all\nMaintainer: none\nDescription: x\n",
    )
    fat.write("deb/DEBIAN/postinst", "#!/bin/sh -e\necho here >/x; chown man:man /x\n").chmod(0o755)
    fat.shell("dpkg-deb --root-owner-group -b deb site/x.deb")
    fetch = f"import urllib.request as u; u.urlretrieve('{web.url}/x.deb', '/tmp/x.deb')"
    setup = [f'python3 -c "{fetch}"', "apt-get install -y /tmp/x.deb", "! test -e /opt/src/App"]
    fat.recipe(f"[install]\nsetup = {json.dumps(setup)}")
    answer = fat.built("--base", debian_base())
    assert read(answer.image, "x") == "here\n"
    assert fat.manifest(answer)["method"] == "graft"
