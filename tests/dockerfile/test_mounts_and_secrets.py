"""What `RUN --mount` keeps, and what must reach no layer."""

import pytest

from tests.support.artifacts import read
from tests.support.dockerfiles import use_dockerfile, write_files

CACHED = """FROM base
COPY note /
RUN --mount=type=cache,target=/cache cat /note >>/cache/seen && cp /cache/seen / \\
    && [ "$(cat /note)" != x ]
"""


def test_a_cache_mount_outlives_builds_and_failures_but_not_prune(fat):
    context = use_dockerfile(fat, CACHED, {"note": "1"})
    fat.built("--layered")
    write_files(context, {"note": "x"})
    fat.fallback("recipe", "--layered")
    write_files(context, {"note": "2"})
    assert fat("run", "--", "sh", "-c", "cat /seen; ls /cache").stdout == "1x2"
    assert len(list(fat.cache.glob("wheels/*.sqsh"))) == 1
    fat.age(days=30)
    assert fat("prune", "--older-than=7d").code == 0
    assert not list(fat.cache.rglob("*.sqsh"))
    assert fat("run", "--", "cat", "/seen").stdout == "2"


def test_a_secret_is_neither_keyed_printed_nor_stored(fat, runtime):
    text = """FROM base
RUN --mount=type=secret,id=pip-token --mount=type=secret,id=other,env=OTHER \\
    --mount=type=secret,id=absent \\
    cat /run/secrets/* && echo $OTHER && ls /run/secrets >/names && echo ${#OTHER} >>/names
RUN test -z "$OTHER$other$pip_token" && test ! -e /run/secrets
"""
    use_dockerfile(fat, text)
    answer = fat.built(pip_token="CANARY-file", other="CANARY-variable")
    assert read(answer.image, "names") == "pip-token\n15\n"
    assert fat("lookup").status == "hit"
    assert "***" in fat("show", answer.key, "--log").log
    assert fat.spawn("unsquashfs", "-d", "cache/unpacked", answer.image).wait().code == 0
    assert fat.spawn("grep", "-rs", "CANARY-", "cache").wait().stdout == ""
    assert not any("CANARY-" in call.stdout + call.stderr for call in fat.calls)


@pytest.mark.parametrize("target", ["/kept", "/cache/kept"])
def test_a_copy_of_a_secret_is_not_stored(fat, target):
    mounts = "--mount=type=secret,id=token,required --mount=type=cache,target=/cache"
    use_dockerfile(fat, f"FROM base\nRUN {mounts} cp /run/secrets/token {target}")
    answer = fat("build", "--layered", token="CANARY-value")
    if target == "/kept":
        assert answer.cause == "secret"
        assert not list(fat.cache.glob("deps/*.sqsh"))
    else:
        assert "not keeping the cache mount /cache" in answer.stderr
    assert not list(fat.cache.glob("wheels/*.sqsh"))


def test_a_required_secret_that_is_missing_is_named(fat):
    use_dockerfile(fat, "FROM base\nRUN --mount=type=secret,id=hf-token,required true")
    reason = fat.fallback("recipe").reason
    assert "Dockerfile:2: a required secret is missing; export it as hf_token" in reason
    fat.built("--layered", hf_token="a-long-value")


def test_a_token_in_a_build_argument_is_masked_and_closes_the_image_to_others(fat):
    use_dockerfile(fat, "FROM base\nARG HF_TOKEN\nRUN echo $HF_TOKEN")
    fat.env["FATSQSH_BUILD_ARG"] = "HF_TOKEN=CANARY-argument"
    answer = fat.built("--layered")
    fat.text("show", answer.key)
    fat.text("explain", FATSQSH_BUILD_ARG="HF_TOKEN=CANARY-another")
    assert fat.spawn("grep", "-rs", "CANARY-", "cache").wait().stdout == ""
    assert not any("CANARY-" in call.stdout + call.stderr for call in fat.calls)
    layers = list(fat.cache.glob("deps/*.sqsh"))
    assert [layer.stat().st_mode & 0o007 for layer in layers] == [0]


def test_a_link_in_the_image_leads_no_copy_to_the_host(fat):
    outside = fat.write("outside/file", "of the host").parent
    text = f"""FROM base AS first
RUN ln -s {outside} /out && mkdir -p {outside} && echo -n 'of the image' >{outside}/file
COPY note /out/
FROM first
COPY --from=first /out/file /taken
"""
    context = use_dockerfile(fat, text, {"note": ""})
    image = fat.built().image
    assert read(image, "taken") == "of the image"
    assert [path.name for path in outside.iterdir()] == ["file"]
    write_files(context, {"Dockerfile": "FROM base\nRUN --mount=target=/context : >/context/new"})
    assert "Read-only file system" in fat.fallback("recipe").stderr
