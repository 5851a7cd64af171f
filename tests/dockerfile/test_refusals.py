"""A faulty Dockerfile is refused before any work, with its line."""

import os

import pytest

from tests.support.dockerfiles import Link, use_dockerfile

# Each follows a FROM and a comment, and so is on line 3.
FAULTY = {
    "RUNN true": "RUNN",
    "RUN --network=none true": "--network=none is not supported",
    "RUN --security=insecure true": "--security is not supported",
    "RUN --mount=type=ssh,required true": "mount a key as a secret",
    "RUN --mount=type=cache true": "needs a target",
    "RUN --mount=type=cache,tagret=/a true": "no field 'tagret'",
    "RUN --mount=type=bind,source=absent,target=/a true": "absent is not in the context",
    "RUN <<END\ntrue": "heredoc",
    "COPY absent /": "absent is not in the context",
    "COPY ignored /": "left out of the context by .dockerignore",
    "COPY file": "needs a source and a destination",
    "COPY --chmod=rwx file /": "is not a mode",
    "COPY --from=1 /a /a": "there is no stage 1",
    "COPY --from=0 /a /a": "must end before",
    "COPY https://files.invalid/a /": "use ADD",
    "ADD --checksum=md5:1 https://files.invalid/a /": "needs sha256:",
    "ENV A='open": "matching single-quote",
    "SHELL bash -c": "needs a list in JSON",
    "FROM --platform=linux/s390x other": "is not this build's",
    "FROM $UNSET": "needs a --build-arg",
    "FROM a b c d": "write FROM IMAGE",
}


@pytest.mark.parametrize("instruction, problem", FAULTY.items(), ids=list(FAULTY))
def test_the_refusal_has_the_line(fat, instruction, problem):
    files = {"file": "", "ignored": "", ".dockerignore": "ignored"}
    use_dockerfile(fat, f"FROM base\n# A comment.\n{instruction}\n", files)
    refused = fat("build")
    assert refused.code == 2
    assert "Dockerfile:3: " in refused.stderr
    assert problem in refused.stderr
    assert not fat.cache.exists()


@pytest.mark.parametrize(
    "text, words, problem",
    [
        ("", [], "Dockerfile:1: "),
        ("RUN true\nFROM base", [], "Dockerfile:1: only ARG may come before"),
        (b"\x89PNG\0\xff", [], "is not text"),
        ("FROM base AS one", ["--target=two"], "its named stages are: one"),
        ("FROM base", ["--tarball=https://files.invalid/a.tar"], "not from --tarball"),
        ("FROM base", ["--live"], "--live does not go with --dockerfile"),
        ("FROM base", ["--dockerfile=absent"], "cannot read absent"),
        ("FROM base", ["--dockerfile=", "--target=one", "--package=a"], "name one with"),
    ],
)
def test_a_faulty_request_is_refused(fat, text, words, problem):
    use_dockerfile(fat, text)
    refused = fat("build", *words)
    assert refused.code == 2
    assert problem in refused.stderr


def test_a_stage_that_the_target_does_not_need_may_be_faulty(fat):
    use_dockerfile(fat, "FROM base AS one\nFROM one\nRUN --network=none true\nCOPY absent /")
    assert fat("key").code == 2
    assert fat("key", "--target=one").code == 0


@pytest.mark.parametrize(
    "instruction",
    [
        "COPY {} /stolen",
        "ADD {} /stolen",
        "COPY --parents {} /stolen/",
        "RUN --mount=source={},target=/stolen true",
    ],
)
def test_no_path_leads_out_of_the_context(fat, instruction):
    outside = fat.write("outside/file", "")
    files = {
        "absolute": Link(str(outside)),
        "relative": Link("../outside/file"),
        "directory": Link("../outside"),
        "loop": Link("loop"),
    }
    for path in (outside, "../outside/file", "absolute", "relative", "directory/file", "loop"):
        use_dockerfile(fat, f"FROM base\n{instruction.format(path)}", files)
        refused = fat("key")
        assert refused.code == 2, path
        assert "Dockerfile:2: " in refused.stderr
        assert "context" in refused.stderr


def test_from_names_no_file_of_the_host(fat, base):
    use_dockerfile(fat, f"FROM base\nCOPY --from={base} /etc/passwd /stolen")
    assert "neither a stage nor the name of an image" in fat("key").stderr


def test_a_pipe_is_passed_over_unless_it_is_named(fat):
    context = use_dockerfile(fat, "FROM base\nCOPY . /all")
    os.mkfifo(context / "pipe")
    assert fat("key").code == 0
    use_dockerfile(fat, "FROM base\nCOPY pipe /")
    assert "Dockerfile:2: pipe is neither a file nor a directory" in fat("key").stderr


def test_a_context_past_the_limits_is_refused(fat):
    use_dockerfile(fat, "FROM base\nCOPY . /all", {f"data/{number}": "x" for number in range(20)})
    assert "--max-members" in fat("key", "--max-members=10").stderr
    assert "--max-unpacked-size" in fat("key", "--max-unpacked-size=10").stderr
