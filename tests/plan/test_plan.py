"""The pure parts of an install: detection, the order of steps, markers and calls."""

import pytest

from fatsqsh.core.install import DETECT, Install
from fatsqsh.core.network_faults import NetworkFault, network_faults_in
from fatsqsh.guest.dependencies import plan_calls
from fatsqsh.guest.steps import Stage
from fatsqsh.guest.wheels import Wheel, dependencies
from fatsqsh.plan.detect import find_requirement_files
from fatsqsh.plan.plan import Plan
from fatsqsh.plan.requirement_files import RequirementsReader


def touch(tree, *paths):
    for path in paths:
        (tree / path).parent.mkdir(parents=True, exist_ok=True)
        (tree / path).touch()


@pytest.mark.parametrize(
    "directory, others, is_found",
    [
        ("App/src", ["App/app.whl"], True),
        ("App/tests", ["App/setup.py"], True),
        ("demo", [], True),
        ("examples", ["examples/setup.py", "app.whl"], True),
        ("docs", ["app.whl"], False),
        ("App/Examples/llama", [], False),
        ("App/.github", [], False),
        ("App/app/contrib2", ["App/app/__init__.py"], False),
        ("App/tool", ["App/pyproject.toml", "App/tool/setup.py"], False),
    ],
)
def test_which_requirement_files_are_the_projects_own(tmp_dir, directory, others, is_found):
    touch(tmp_dir, f"{directory}/requirements.txt", *others)
    assert bool(find_requirement_files(tmp_dir, [DETECT])) == is_found


def test_a_link_out_of_the_source_is_not_read(tmp_dir):
    (tmp_dir / "requirements.txt").symlink_to("/etc/passwd")
    assert find_requirement_files(tmp_dir, [DETECT]) == []


@pytest.mark.parametrize(
    "line, in_the_layer, with_the_commit",
    [
        ("a", ["setup", "requirements"], ["source", "finish"]),
        ("-r https://f.example/r.txt", ["setup"], ["source", "requirements", "finish"]),
    ],
)
def test_the_order_of_steps(tmp_dir, line, in_the_layer, with_the_commit):
    commands = ("true",)
    install = Install(setup=commands, packages=(line,), finish=commands, check=commands)
    steps = list(Plan(tmp_dir, install, {}).steps())
    assert [step.name for step in steps] == [*in_the_layer, *with_the_commit, "check"]
    assert [step.name for step in steps if step.stage is Stage.LAYER] == in_the_layer


def own_wheel(name, *requires):
    return Wheel(f"{name}.whl", name, "1.0", "py3-none-any", requires, ())


@pytest.mark.parametrize(
    "extra, expected",
    [("", ["always", "posix", "core-gpu"]), ("dev-tools", ["always", "posix", "lint", "core-gpu"])],
)
def test_markers_and_extras_of_the_sources_wheels(extra, expected):
    app = own_wheel(
        "app",
        "always",
        "posix; os_name == 'posix'",
        "windows; os_name == 'nt'",
        "lint ; extra == 'Dev_Tools' and python_version > '3'",
        "Core[gpu]==1.0",
    )
    core = own_wheel("core", "core-gpu; extra == 'gpu'", "core-tpu; extra == 'tpu'")
    assert dependencies([app, core], [("app", extra)]) == expected


def calls_for(tree, *groups):
    calls = plan_calls([RequirementsReader(tree).read_lines(group) for group in groups])
    return [[(str(entry.directive), entry.is_constraint) for entry in call] for call in calls]


def test_without_hashes_everything_is_resolved_together(tmp_dir):
    assert calls_for(tmp_dir, ["a"], [], ["b"]) == [[("a", False), ("b", False)]]


def test_hashed_pins_and_options_hold_in_later_calls(tmp_dir):
    _, later = calls_for(tmp_dir, ["--pre", "a[x]==1 --hash=sha256:00"], [], ["b"])
    assert later == [("--pre", False), ("a==1", True), ("b", False)]


@pytest.mark.parametrize(
    "output, faults",
    [
        ("curl: (22) The requested URL returned error: 503", {NetworkFault.UNAVAILABLE}),
        ("Temporary failure resolving 'mirror.example'", {NetworkFault.UNAVAILABLE}),
        ("fatal: Authentication failed for 'https://g.example/'", {NetworkFault.REFUSED}),
        ("ERROR: No matching distribution found for absent==503", set()),
        ("kernel.cu:503: error: expected a ';'", set()),
    ],
)
def test_which_failures_are_the_networks(output, faults):
    assert network_faults_in(output) == faults
