"""A Dockerfile under each command that takes a request. Those of Slurm are in tests/slurm."""

import os
import sys

import pytest

from fatsqsh.container.image_config import DEFAULT_PATH
from tests.support.accounts import as_user
from tests.support.artifacts import wheel
from tests.support.bases import use_base
from tests.support.dockerfiles import lines_that_ran, use_dockerfile, write_files
from tests.support.driver import BUILDS_ON_NODE, NO_CACHE
from tests.support.marks import first_is_quick

APP = """FROM base
ENV PATH=/app/bin:$PATH GREETING="it's me"
WORKDIR /app
COPY --chmod=755 greet bin/
RUN greet >greeted
"""
FILES = {"greet": '#!/bin/sh\necho "$GREETING in $PWD"\n'}
LOOK = ("--", "sh", "-c", "greet; cat greeted")
SEEN = "it's me in /app\n" * 2
HIDE_PYTHON = "mkdir -p opt/hidden; mv usr/bin/python3* opt/hidden"


@pytest.mark.parametrize("word", first_is_quick([NO_CACHE, "--layered", "--no-layered"]))
def test_a_job_has_the_files_variables_and_directory(fat, runtime, word):
    use_dockerfile(fat, APP, FILES)
    job = fat("run", word, *LOOK)
    assert job.stdout == SEEN, job
    assert (BUILDS_ON_NODE in job.stderr) == (word == NO_CACHE)


def test_a_job_has_the_variables_that_a_run_has(fat, runtime):
    text = """FROM base
RUN echo 'echo banner; export PATH=/old:$PATH A=profile' >/etc/profile && cp /etc/profile ~/.profile
ENV A="'single'" B='"two" "words"' C='${A} $A' D=" é " HOME=/absent odd.name=1
RUN echo "$A|$B|$C|$D|$PATH" >/seen
WORKDIR /tmp/hidden
"""
    use_dockerfile(fat, text)
    job = fat("run", "--", "sh", "-c", 'echo "$A|$B|$C|$D|$PATH"; cat /seen')
    assert job.stdout == f"""'single'|"two" "words"|${{A}} $A| é |{DEFAULT_PATH}\n""" * 2, job
    assert "not odd.name" in job.stderr
    assert "hides the files in /tmp/hidden" in job.stderr


def test_a_key_starts_the_job_without_the_context(fat):
    context = use_dockerfile(fat, APP, FILES)
    key = fat.built("--layered").key
    context.rename(fat.tmp_dir / "moved")
    assert fat("run", f"--key={key}", *LOOK, FATSQSH_DOCKERFILE=None).stdout == SEEN


def test_without_workdir_a_job_stays_in_the_current_directory(fat):
    use_dockerfile(fat, "FROM base")
    assert fat("run", "--", "sh", "-c", "pwd").stdout == f"{fat.tmp_dir}\n"


def test_an_ordinary_user_builds_and_runs(fat, users, runtime):
    closed = "RUN mkdir -m 0 closed && chmod 400 greeted\nCOPY greet closed/"
    use_dockerfile(fat, APP + closed, FILES)
    job = fat("run", "--strict", "--no-container-mount-home", *LOOK, prefix=as_user("first"))
    assert job.stdout == SEEN, job


def test_from_python(fat):
    context = use_dockerfile(fat, "FROM base AS one\nARG A\nRUN echo $A >/a\nFROM one\nRUN false")
    call = f"fatsqsh.build(dockerfile='{context}/Dockerfile', build_arg=['A=b c'], target='one')"
    script = f"import fatsqsh; print({call}.key)"
    key = fat.spawn(sys.executable, "-c", script, FATSQSH_DOCKERFILE=None).wait().stdout.strip()
    assert fat("lookup", "--build-arg=A=b c", "--target=one").key == key
    assert fat("run", f"--key={key}", "--", "cat", "/a").stdout == "b c\n"


def test_the_projects_file_names_the_dockerfile_and_its_context(fat, base):
    write_files(fat.tmp_dir, {"docker/Dockerfile": APP, **FILES})
    fat.write("fatsqsh.toml", f'dockerfile = "docker/Dockerfile"\nsource = "."\nbase = "{base}"')
    fat.env |= dict.fromkeys(["FATSQSH_TARBALL", "FATSQSH_BASE", "FATSQSH_RECIPE"])
    assert fat("run", *LOOK).stdout == SEEN
    assert fat("lookup", "--layered", "--dockerfile=docker/Dockerfile").status == "hit"


def test_a_default_base_of_the_users_file_does_not_replace_from(fat, base):
    use_dockerfile(fat, "FROM registry.invalid/own:1")
    fat.write(".config/fatsqsh/config.toml", f'base = "{base}"\n')
    assert fat("lookup", "--offline", FATSQSH_BASE=None).image == "registry.invalid#own:1"


def test_packages_and_a_recipe_go_on_top(fat, web):
    use_dockerfile(fat, APP, {**FILES, "requirements.txt": "not-detected"})
    fat.built("--layered")
    fat.recipe('[install]\nsetup = ["greet >/from-recipe"]')
    assert lines_that_ran(fat.built("--layered", "--package=left")) == set()
    look = "greet; python3 -c 'import left' && cat /from-recipe"
    job = fat("run", "--package=left", "--", "sh", "-c", look)
    assert job.stdout.count("it's me") == 2, job


def test_a_dockerfile_needs_no_python_and_may_bring_its_own(fat, base):
    use_base(fat, base, HIDE_PYTHON)
    name, data = wheel("own")
    use_dockerfile(fat, APP, {**FILES, name: data})
    assert fat("run", *LOOK).stdout == SEEN
    package = f"--package=./{name}"
    assert "has no python3" in fat("build", "--layered", package).reason
    use_dockerfile(fat, f"{APP}RUN cp -a /opt/hidden/* /usr/bin")
    job = fat("run", package, "--", "python3", "-c", "import own")
    assert job.code == 0, job.stderr


def test_a_python_that_does_not_start_fails_no_dockerfile(fat):
    use_dockerfile(fat, "FROM base\nRUN ln -s /bin/false /usr/local/sbin/python3")
    assert fat.manifest(fat.built())["packages"] == {}


@pytest.mark.parametrize("word", first_is_quick(["--strict", "--method=plain"]))
def test_a_recipes_setup_may_install_python(fat, base, runtime, word):
    use_base(fat, base, HIDE_PYTHON)
    fat.tarball(dict([wheel("own")]))
    fat.recipe('[install]\nsetup = ["cp -a /opt/hidden/* /usr/bin"]\nwheels = ["*.whl"]')
    job = fat("run", word, "--", "python3", "-c", "import own")
    assert job.code == 0, job.stderr


def test_explain_names_the_instruction(fat):
    text = APP.replace("FROM base", "FROM base\nARG LEVEL=1")
    context = use_dockerfile(fat, text, FILES)
    fat.built()
    other = fat.write("other/Dockerfile", text.replace("LEVEL", "OTHER").replace("/app", "/other"))
    write_files(other.parent, {"greet": "#!/bin/sh"})
    fat.built(f"--dockerfile={other}")

    def instruction(*words):
        return fat("explain", *words).nearest["instruction"]

    assert instruction("--build-arg=LEVEL=2") == "Dockerfile:2: ARG LEVEL=1"
    write_files(context, {"Dockerfile": "# One more line.\n" + text.replace("greeted", "other")})
    assert instruction() == "Dockerfile:7: RUN greet >other"
    write_files(context, {"greet": "edited"})
    told = fat.text("explain").stdout
    assert "that differs: Dockerfile:6: COPY --chmod=755 greet bin/\n" in told
    assert "Files that differ: greet" in told


def test_explain_prefers_the_same_context_to_a_newer_image_that_is_as_near(fat):
    context = use_dockerfile(fat, "FROM base\nCOPY note /", {"note": "one"})
    own = fat.built().key
    write_files(fat.tmp_dir / "other", {"Dockerfile": "FROM base\nCOPY its /", "its": ""})
    fat.built("--dockerfile=other/Dockerfile")
    write_files(context, {"note": "two"})
    assert fat("explain").nearest["key"] == own


def test_debug_enters_the_instruction_that_failed(fat, runtime):
    failing = "RUN --mount=source=greet,target=/mounted echo half >made; exit 3"
    use_dockerfile(fat, f"{APP}ARG ONLY=here\n{failing}", FILES)
    failed = fat.fallback("recipe")
    assert failed.reason.startswith("Dockerfile:7 RUN echo half")
    assert "fatsqsh debug" in failed.stderr
    before = fat.files()
    done = fat.text("debug", "--", "sh", "-c", "cat made; sh /mounted; echo $ONLY; exit 7")
    assert done.stdout == "half\nit's me in /app\nhere\n", done
    assert done.code == 7
    assert fat.files() == before
    assert not os.listdir(fat.work)
