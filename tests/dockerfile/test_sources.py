"""Where a Dockerfile's files and images come from: URLs, git, a registry, and nothing at all."""

import hashlib
import shutil

import pytest

from tests.support.artifacts import read
from tests.support.dockerfiles import (
    WithMode,
    changes,
    lines_that_ran,
    listing_of_image,
    use_dockerfile,
)
from tests.support.git import Repository
from tests.support.registry import LOGIN, registry_server


def added(fat, base_files, answer):
    return changes(base_files, listing_of_image(answer.image, fat.tmp_dir))


def test_add_follows_what_a_url_serves(fat, web, base_files):
    note = web.put("a-note", b"one")
    archive = web.put("archive.tar.gz", {"inner": "inner"})
    use_dockerfile(fat, f"FROM base\nADD --unpack {archive} /in\nADD {note} /in/")
    assert added(fat, base_files, fat.built()) == {
        "in": "drwxr-xr-x",
        "in/a-note": "-rw------- one",
        "in/inner": "-rw-r--r-- inner",
    }
    assert fat("build").status == "hit"
    web.put("a-note", b"longer")
    again = fat.built()
    assert read(again.image, "in/a-note") == "longer"
    assert lines_that_ran(again) == {3}


def test_a_checksum_is_checked_and_saves_the_question(fat, web):
    url = web.put("note", b"one")
    checksum = hashlib.sha256(b"one").hexdigest()
    use_dockerfile(fat, f"FROM base\nADD --checksum=sha256:{'0' * 64} {url} /")
    reason = fat.fallback("checksum").reason
    assert reason.startswith("Dockerfile:2 ADD")
    assert checksum in reason
    use_dockerfile(fat, f"FROM base\nADD --checksum=sha256:{checksum} {url} /")
    fat.built("--layered")
    web.requests.clear()
    assert fat("build", "--layered").status == "hit"
    assert web.requests == []


def test_add_follows_a_branch_of_git(fat, web, base_files):
    repository = Repository(web, fat.tmp_dir / "git")
    repository.commit("1.0", "first")
    url = repository.url
    use_dockerfile(fat, f"FROM base\nADD --keep-git-dir {url}#first /old\nADD {url}#main /new")
    fat.built("--layered")
    repository.commit("2.0", "second")
    answer = fat.built()
    assert lines_that_ran(answer) == {3}
    files = added(fat, base_files, answer)
    assert "1.0" in files["old/pyproject.toml"]
    assert "2.0" in files["new/pyproject.toml"]
    assert "old/.git/HEAD" in files
    assert "new/.git" not in files


def test_the_forms_that_buildah_lacks_or_reads_otherwise(fat, base_files):
    """The expected results are those that Docker's reference for the Dockerfile describes."""
    text = """FROM base AS First
COPY --parents a/./*/*.py /parents/
COPY --chmod=go-r,u+x a/b/one.py /mode
COPY ../a/b/one.py nothing* /clamped/
ENV LATER=env
ARG LATER=arg
RUN <<END
#!/usr/bin/python3
import os
open("/script", "w").write(os.environ["LATER"])
END
COPY <<END /expanded
$LATER "quoted"
END
FROM first
"""
    use_dockerfile(fat, text, {"a/b/one.py": WithMode(0o644, "1"), "a/b/two.txt": "2"})
    assert added(fat, base_files, fat.built()) == {
        "clamped": "drwxr-xr-x",
        "clamped/one.py": "-rw-r--r-- 1",
        "expanded": '-rw-r--r-- arg "quoted"\n',
        "mode": "-rwx------ 1",
        "parents": "drwxr-xr-x",
        "parents/b": "drwxr-xr-x",
        "parents/b/one.py": "-rw-r--r-- 1",
        "script": "-rw-r--r-- arg",
    }


def test_an_image_from_scratch_runs(fat):
    use_dockerfile(fat, "FROM base AS whole\nFROM scratch\nCOPY --from=whole / /\nRUN echo 1 >/one")
    assert fat("run", "--strict", "--", "cat", "/one").stdout == "1\n"
    use_dockerfile(fat, "FROM scratch\nRUN true")
    assert "Dockerfile:2: the image has no /bin/sh" in fat("build", FATSQSH_BASE=None).reason


def test_from_may_name_a_file_beside_the_dockerfile(fat, base):
    use_dockerfile(fat, "FROM ./base.sqsh\nRUN : >/one", {"base.sqsh": base.read_bytes()})
    fat.built("--layered", FATSQSH_BASE=None)


@pytest.mark.skipif(not shutil.which("docker-registry"), reason="docker-registry is not installed")
@pytest.mark.stress
def test_images_of_a_registry_bring_their_settings_and_are_followed(fat, base):
    login = f"machine 127.0.0.1 login {LOGIN[0]} password {LOGIN[1]}\n"
    fat.write(".config/enroot/.credentials", login)
    fat.env |= {"FATSQSH_RUNTIME": "bwrap", "FATSQSH_BASE": None}
    with registry_server(fat.tmp_dir / "registry", base) as registry:
        settings = ["--config.user=daemon", "--config.workingdir=/opt", "--config.env=OWN=its"]
        first = registry.push("base:1", *settings)
        registry.add_layer({"tool": "one"})
        tool = registry.push("tool:1")
        text = f"FROM {first}\nRUN echo $HOME $OWN >seen\nCOPY --from={tool} /tool $OWN"
        use_dockerfile(fat, text)
        look = ["--", "cat", "/opt/seen", "/opt/its"]
        assert fat("run", *look).stdout == "/usr/sbin its\none"
        assert fat("lookup", "--layered").status == "hit"
        registry.add_layer({"tool": "two"})
        registry.push("tool:1")
        assert fat("lookup", "--layered").status == "miss"
        assert lines_that_ran(fat.built("--layered")) == {3}
        assert fat("run", *look).stdout == "/usr/sbin its\ntwo"
