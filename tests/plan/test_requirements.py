"""Reading requirements: as pip does, within limits, and which of them may be shared."""

import tempfile
from optparse import Values
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pip._internal.exceptions import PipError
from pip._internal.index.collector import LinkCollector
from pip._internal.index.package_finder import PackageFinder
from pip._internal.models.search_scope import SearchScope
from pip._internal.models.selection_prefs import SelectionPreferences
from pip._internal.network.session import PipSession
from pip._internal.req.req_file import parse_requirements

from fatsqsh.core.causes import InstallError
from fatsqsh.guest.requirements import Flag, Target, TargetKind, parse_target, render_requirements
from fatsqsh.plan.inputs import NotShared, RequirementPaths, changing_url
from fatsqsh.plan.requirement_files import RequirementsReader

STARTS = ["", "", "", "a", "b[x]>=1 ; os_name == 'posix'", "./local", "c @ https://f.example/c#x"]
OPTIONS = [
    *("-r inner.txt", "-rinner.txt", "--requirement=inner.txt", "-r 'sub dir/deep.txt'"),
    *("-c inner.txt", "--constr 'sub dir/deep.txt'", "-e .", "--editable='my project[x]'"),
    *("-i https://one.example", "--index-url=https://two.example", "--no-index"),
    *("--extra-index-url https://three.example", "--extra https://four.example"),
    *("-f vendor", "--find-links=https://five.example", "--trusted-host six.example"),
    *("--pre", "--prefer-binary", "--require-hashes", "--no-binary :all:", "--only-binary=a"),
    *("--hash=sha256:00", "--hash sha256:11", "--nonsense", "stray", "'", "# -r inner.txt"),
]
SPACES = [" ", " ", " ", "  ", "\t", " \\\n", " \\\n  ", "\\\n# note\n", " \\\r\n"]

spaced_options = st.tuples(st.sampled_from(SPACES), st.sampled_from(OPTIONS)).map("".join)
lines = st.tuples(st.sampled_from(STARTS), st.lists(spaced_options, max_size=3).map("".join))
files = st.lists(lines.map("".join), max_size=4).map("\n".join)
SESSION = PipSession()


def why_not_shared(tree, entries):
    needs = RequirementPaths(tree, ".", {})
    try:
        needs.add(entries)
    except NotShared as why:
        return str(why)
    urls = filter(None, (changing_url(entry.directive, {}) for entry in entries))
    return "".join(f"the host must ask for {url}" for url in urls)


def as_pip_reads(*paths_and_kinds):
    """All that pip takes from these files. Each is a path, and whether it holds constraints."""
    collector = LinkCollector(SESSION, SearchScope([], ["https://default.example"], False))
    finder = PackageFinder.create(collector, SelectionPreferences(allow_yanked=True))
    options = Values({"require_hashes": False, "features_enabled": []})
    SESSION.pip_trusted_origins.clear()
    requirements = []
    for path, is_constraint in paths_and_kinds:
        for found in parse_requirements(str(path), SESSION, finder, options, is_constraint):
            hashes = (found.options or {}).get("hashes")
            kind = (found.is_editable, found.constraint and not found.is_editable)
            requirements.append((kind, found.requirement.strip(), hashes))
    return {
        "requirements": sorted(requirements, key=lambda one: one[0]),
        "indexes": finder.index_urls,
        "links": [link.removeprefix("file://").replace("%20", " ") for link in finder.find_links],
        "formats": (finder.format_control.no_binary, finder.format_control.only_binary),
        "switches": (finder.allow_all_prereleases, finder.prefer_binary, options.require_hashes),
        "trusted": list(SESSION.pip_trusted_origins),
    }


@settings(max_examples=400)
@given(files, files)
def test_what_is_understood_means_to_us_what_it_means_to_pip(top, inner):
    with tempfile.TemporaryDirectory() as name:
        tree = Path(name)
        (tree / "sub dir/vendor").mkdir(parents=True)
        (tree / "sub dir/deep.txt").write_text("deep\n-f vendor")
        (tree / "inner.txt").write_text(inner.replace("inner.txt", "'sub dir/deep.txt'"))
        (tree / "top.txt").write_text(top)
        entries = RequirementsReader(tree).read_file(tree / "top.txt")
        try:
            expected = as_pip_reads((tree / "top.txt", False))
        except PipError:
            assert why_not_shared(tree, entries)
            return
        if any(entry.directive.flag is Flag.UNKNOWN for entry in entries):
            assert why_not_shared(tree, entries)
            return
        constraints = [entry for entry in entries if entry.is_constraint]
        others = [entry for entry in entries if not entry.is_constraint]
        (tree / "out").mkdir()
        (tree / "out/r.txt").write_text(render_requirements(others, tree, {}))
        (tree / "out/c.txt").write_text(render_requirements(constraints, tree, {}))
        assert as_pip_reads((tree / "out/r.txt", False), (tree / "out/c.txt", True)) == expected


@pytest.mark.parametrize(
    "line, shared",
    [
        ("a==1 ; python_version > '3'  # ./comment", True),
        ("--extra-index-url https://i.example/simple --pre", True),
        (f"a @ git+https://g.example/a@{'0' * 40}", True),
        (f"a @ https://f.example/a.whl#sha256={'0' * 64}", True),
        (f"https://f.example/a.whl --hash=sha256:{'0' * 64}", True),
        ("a @ git+https://g.example/a@main", False),
        (f"a @ git+https://g.example/a@main#x=@{'0' * 40}", False),
        (f"a @ git+file:///a@{'0' * 40}", False),
        ("https://f.example/a.whl", False),
        ("-r https://f.example/more.txt", False),
        ("-r absent.txt", False),
        ("-e .", False),
        ("-e project", False),
        ("a.tar.gz", False),
        ("a @ file:///opt/src/a", False),
        ("--find-links vendor", False),
        ("--pre --find vendor", False),
        ("--index-url https://i.example -fvendor", False),
        ("--an-option-of-a-later-pip", False),
        ("a==${VERSION}", False),
        ("not a requirement", False),
    ],
)
def test_which_lines_allow_sharing(tmp_dir, line, shared):
    assert bool(why_not_shared(tmp_dir, RequirementsReader(tmp_dir).read_lines([line]))) != shared


@pytest.mark.parametrize(
    "text, target",
    [
        (
            "My_App[X, y]>=1; os_name=='a'",
            (TargetKind.NAME, "my-app", ("x", "y"), "", "os_name=='a'"),
        ),
        (
            "a @ https://f/a;b ; os_name=='a'",
            (TargetKind.URL, "a", (), "https://f/a;b", "os_name=='a'"),
        ),
        ("git+ssh://git@g/a@v1", (TargetKind.URL, "", (), "git+ssh://git@g/a@v1", "")),
        (".[test]", (TargetKind.PATH, "", ("test",), ".", "")),
        ("a @ file:///opt/my%20a", (TargetKind.PATH, "a", (), "/opt/my a", "")),
    ],
)
def test_what_a_requirement_points_to(text, target):
    assert parse_target(text) == Target(*target)


@pytest.mark.parametrize(
    "files, named",
    [
        ({f"{n}.txt": f"-r {n + 1}.txt" for n in range(600)}, "nested more than 50 deep"),
        ({"0.txt": "[" * 200_000}, "a line of more than 100000 characters"),
        ({"0.txt": "-r 3.txt\n" * 400, "3.txt": "a\n" * 400}, "past 100000"),
        ({"0.txt": "-r 1.txt", "1.txt": "-c 0.txt"}, "includes itself"),
    ],
)
def test_input_past_a_limit_is_refused(tmp_dir, files, named):
    for name, text in files.items():
        (tmp_dir / name).write_text(text)
    with pytest.raises(InstallError, match=named):
        RequirementsReader(tmp_dir).read_file(tmp_dir / "0.txt")


@pytest.mark.parametrize("line", ["[" * 99_000, "a;" + "(" * 99_000, "a" + " " * 99_000 + "!"])
def test_nonsense_within_the_limits_is_left_to_pip(tmp_dir, line):
    assert "not understood" in why_not_shared(
        tmp_dir, RequirementsReader(tmp_dir).read_lines([line])
    )
