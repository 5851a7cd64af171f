"""An edit runs again only the instructions that can see it, and gives what a first build gives."""

import pytest

from tests.support.dockerfiles import (
    Link,
    WithMode,
    changes,
    lines_that_ran,
    listing_of_image,
    use_dockerfile,
    write_files,
)

DOCKERFILE = """FROM base AS tools
COPY tool.c /
RUN read first </tool.c && echo $first >/tool
FROM base
ARG FLAVOUR=plain
COPY requirements.txt /app/
RUN echo $FLAVOUR >/installed && cat /app/requirements.txt >>/installed
COPY --from=tools /tool /usr/local/bin/
RUN --mount=source=version,target=/version cat /version >/app/version
COPY src /app/src
"""
FILES = {
    "tool.c": "code\ncomment\n",
    "requirements.txt": "left\n",
    "version": "1\n",
    "src/main.py": "one\n",
    "src/other.py": "other\n",
    ".dockerignore": "**/*.log\n",
}
# Each has the files to change, and the lines that must run again.
EDITS = [
    ({"src/main.py": "two\n"}, {10}),
    ({"src/main.py": WithMode(0o755, "two\n")}, {10}),
    ({"src/other.py": None, "src/link": Link("main.py"), "src/new": WithMode(0o755, None)}, {10}),
    ({"version": "2\n"}, {9, 10}),
    ({"tool.c": "code\nanother comment\n"}, {2, 3}),
    ({"tool.c": "other code\n"}, {2, 3, 8, 9, 10}),
    ({"requirements.txt": "right\n"}, {6, 7, 8, 9, 10}),
    ({"Dockerfile": DOCKERFILE.replace("=plain", "=spicy")}, {7, 8, 9, 10}),
]


def test_each_edit_runs_what_can_see_it(fat):
    context = use_dockerfile(fat, DOCKERFILE, FILES)
    assert lines_that_ran(fat.built("--layered")) == {2, 3, 6, 7, 8, 9, 10}
    for files, lines in EDITS:
        write_files(context, files)
        assert lines_that_ran(fat.built("--layered")) == lines, files
    edited = listing_of_image(fat.built().image, fat.tmp_dir)
    fresh = listing_of_image(fat.built("--cache-dir=fresh", "--method=plain").image, fat.tmp_dir)
    assert edited["installed"].endswith(" spicy\nright\n")
    assert changes(fresh, edited) == {}


def test_what_no_instruction_can_see_is_not_in_the_key(fat):
    context = use_dockerfile(fat, DOCKERFILE, FILES)
    key = fat("key").stdout
    unseen = {"README": "", "src/run.log": "", "src/slurm-12.out": ""}
    write_files(context, {**unseen, **FILES, "Dockerfile": f"# A comment.\n\n{DOCKERFILE}"})
    proxy = "--build-arg=HTTP_PROXY=http://proxy.invalid"
    same = fat("key", proxy, "--build-arg=UNDECLARED=1")
    assert same.stdout == key
    assert "UNDECLARED is not used" in same.stderr
    moved = context.rename(fat.tmp_dir / "moved")
    fat.env["FATSQSH_DOCKERFILE"] = moved / "Dockerfile"
    assert fat("key").stdout == key
    others = [fat("key", word).stdout for word in ("--build-arg=FLAVOUR=spicy", "--target=tools")]
    assert len({key, *others}) == 3


def test_a_source_that_a_variable_of_the_base_decides_is_followed(fat):
    context = use_dockerfile(fat, "FROM base\nCOPY ${OF_THE_BASE:-note} /copy", {"note": "one"})
    assert fat("run", "--", "cat", "/copy").stdout == "one"
    write_files(context, {"note": "two"})
    assert fat("run", "--", "cat", "/copy").stdout == "two"


def test_only_refresh_runs_an_unchanged_instruction_again(fat):
    context = use_dockerfile(fat, "FROM base\nRUN : >/one\nCOPY note /", {"note": "one"})
    fat.built("--layered")
    fat.age(days=400)
    write_files(context, {"note": "two"})
    assert lines_that_ran(fat.built("--layered")) == {3}
    assert lines_that_ran(fat.built("--layered", "--refresh")) == {2, 3}


@pytest.mark.stress
def test_many_instructions_make_few_mounts_and_the_same_files(fat):
    commands = [
        "mkdir -p /a/b /c && echo 1 >/a/b/old && echo 1 >/c/file && ln /c/file /c/link",
        "rm -r /a/b /etc/issue",
        "mkdir /a/b && echo 2 >/a/b/new",
        "rm -r /etc/pam.d && echo file >/etc/pam.d",
        "rm /etc/pam.d && mkdir /etc/pam.d && : >/etc/pam.d/new",
        "chmod 700 /c && rm /c/file",
        *(f"echo {number} >>/count && rm -f /only-* && : >/only-{number}" for number in range(6)),
    ]
    text = "\nRUN ".join(["FROM base", *commands]) + "\nCOPY note /"
    context = use_dockerfile(fat, text, {"note": "one"})
    fat.built("--layered")
    write_files(context, {"note": "two"})
    edited = fat.built("--layered")
    assert lines_that_ran(edited) == {14}
    assert len(edited.layers) <= 8
    look = "ls -A /a/b /c /etc/pam.d; ls / /etc; cat /count /note"
    job = fat("run", "--strict", "--", "sh", "-c", look)
    assert job.stdout.endswith("4\n5\ntwo")
    plain = ["--cache-dir=fresh", "--method=plain", "--no-layered"]
    assert fat("run", *plain, "--", "sh", "-c", look).stdout == job.stdout
    fresh = listing_of_image(fat("lookup", *plain).image, fat.tmp_dir)
    assert changes(fresh, listing_of_image(fat.built().image, fat.tmp_dir)) == {}
