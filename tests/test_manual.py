"""The manual: the tutorial's commands give its output, and its pages and links are in order."""

import re
import shlex

import pytest

from scripts import reference
from scripts.debian import debian_base
from tests.support import artifacts
from tests.support.driver import REPOSITORY

PAGES = [
    REPOSITORY / "README.md",
    REPOSITORY / "CHANGELOG.md",
    *sorted((REPOSITORY / "docs").rglob("*.md")),
]
TUTORIAL_DIRECTORY = "/tmp/tutorial"
NEXT_COMMAND = "=== next command ==="
MASKS = [
    (r"\b[0-9a-f]{16,}\b", "KEY"),
    (r"\b\d\d:\d\d:\d\d\b", "CLOCK"),
    (r"\b\d[\d.]* (B|[KMG]iB)\b", "SIZE"),
    (r"\b\d[\d.]*[sm]( ?\d+s)?\b", "TIME"),
    (r" +", " "),  # a column is as wide as its sizes and times
]
# A busy machine also announces slow steps, and reports internal ones.
ONLY_WHEN_SLOW = re.compile(
    r"fatsqsh: CLOCK (.*: started TIME ago|(?!requirements).*: done in TIME)"
)


def masked(output):
    for pattern, mask in MASKS:
        output = re.sub(pattern, mask, output)
    lines = [line.strip() for line in output.strip().splitlines()]
    return [line for line in lines if not ONLY_WHEN_SLOW.fullmatch(line)]


def commands_and_outputs(page):
    """From the page's `console` blocks, in which a command is one line that starts with `$ `."""
    session = "".join(re.findall(r"^```console\n(.*?)^```", page, re.DOTALL | re.MULTILINE))
    return re.findall(r"^\$ (.*)\n((?:(?!\$ ).*\n)*)", session, re.MULTILINE)


def test_the_tutorial(fat, web):
    debian_base()
    for name, version in [("tabulate", "0.9.0"), ("six", "1.17.0")]:
        web.put(*artifacts.wheel(name, version, code="__version__ = VERSION"))
    fat.write(".gitconfig", "[user]\nname = Reader\nemail = reader@example.com\n")
    page = (REPOSITORY / "docs/tutorial.md").read_text()
    steps = commands_and_outputs(page.replace(TUTORIAL_DIRECTORY, f"{fat.tmp_dir}/tutorial"))
    assert steps

    script = f"set -e; exec 2>&1; cd {shlex.quote(str(REPOSITORY))}\n"
    script += f"\necho {NEXT_COMMAND}\n".join(command for command, _ in steps)
    unset = dict.fromkeys(
        ["FATSQSH_BASE", "FATSQSH_CACHE_DIR", "FATSQSH_TARBALL", "FATSQSH_RECIPE"]
    )
    done = fat.shell(script, **unset)

    assert done.code == 0, done
    for (command, shown), printed in zip(steps, done.stdout.split(NEXT_COMMAND), strict=True):
        assert masked(printed) == masked(shown), f"$ {command}\n{printed}"


def test_the_page_of_commands_is_up_to_date():
    assert reference.PAGE.read_text() == reference.render(), "run `python -m scripts.reference`"


def prose(page):
    return re.sub(r"^```.*?^```", "", page.read_text(), flags=re.DOTALL | re.MULTILINE)


def anchors(page):
    """As GitHub makes them from the headings."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def relative_links(page):
    """Each as the file and the anchor that it leads to."""
    for target in re.findall(r"\]\(([^)\s]+)\)", prose(page)):
        if "://" not in target:
            path, _, anchor = target.partition("#")
            yield (page.parent / (path or page.name)).resolve(), anchor


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_resolves(page):
    for file, anchor in relative_links(page):
        assert file.exists()
        assert not anchor or anchor in anchors(file), f"{file.name} has no #{anchor}"


def test_the_readme_links_to_every_page():
    readme, *others = PAGES
    assert set(others) <= {file for file, _ in relative_links(readme)}


def test_the_picture_of_the_demo_stands_alone():
    picture = (REPOSITORY / "docs/demo.svg").read_text()
    assert re.findall(r"\w+://[^\"]*", picture) == ["http://www.w3.org/2000/svg"]
    # /opt/src is the source's place inside an image.
    assert not re.search(r"[ =]/(?!dev/null|opt/src )\w", picture), "it shows a path of the host"
