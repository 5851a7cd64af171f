"""A Dockerfile on the cluster, as an ordinary user. test_walk.py has it under every launcher."""

from tests.support.cluster import NEEDS_PYXIS
from tests.support.dockerfiles import use_dockerfile
from tests.support.driver import BUILDS_ON_NODE, NO_CACHE

DOCKERFILE = """FROM base
ARG WORD
ENV PATH=/app/bin:$PATH
WORKDIR /app
COPY --chmod=755 greet bin/
RUN --mount=type=secret,id=token,env=TOKEN,required echo $WORD ${#TOKEN} >built
ENTRYPOINT ["env", "ENTERED=yes"]
"""
SEEN = "it's 12\n"


def use_app(fat):
    use_dockerfile(fat, DOCKERFILE, {"greet": "#!/bin/sh\ncat built; echo -n $ENTERED"})
    fat.env |= {"FATSQSH_BUILD_ARG": '"WORD=it\'s"', "token": "CANARY-value"}


def test_a_builder_job_gets_the_context_the_arguments_and_the_secret(fat, cluster):
    use_app(fat)
    assert fat("submit", "--layered").status == "built"
    job = fat("srun", "--strict", "--", "greet")
    assert job.stdout == SEEN, job
    assert "building" not in job.stderr
    assert fat.spawn("grep", "-rs", "CANARY-", "cache").wait().stdout == ""


def test_a_node_builds_it_when_the_cache_fails(fat, cluster):
    use_app(fat)
    job = fat("srun", NO_CACHE, "--", "greet")
    assert job.stdout == SEEN, job
    assert BUILDS_ON_NODE in job.stderr


@NEEDS_PYXIS
def test_a_stub_and_a_fat_image_have_the_directory_and_the_entry_point(fat, cluster, hook):
    use_app(fat)
    for image in (fat.built("--layered", "--launcher=hook").image, fat.built().image):
        line = ["srun", f"--container-image={image}", "--container-entrypoint"]
        job = fat.spawn(*line, "greet").wait()
        assert job.stdout == f"{SEEN}yes", job
