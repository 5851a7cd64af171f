"""Bases from a real registry."""

import base64
import json
import shutil

import pytest

from tests.support.accounts import as_user
from tests.support.artifacts import read
from tests.support.registry import LOGIN, registry_server

pytestmark = [
    pytest.mark.skipif(
        not shutil.which("docker-registry"), reason="docker-registry is not installed"
    ),
    pytest.mark.xdist_group("registry"),
]
ENROOT_LOGIN = f"machine 127.0.0.1 login {LOGIN[0]} password $TOKEN\n"


@pytest.fixture(scope="module")
def server(session_dir, base):
    with registry_server(session_dir / "registry", base) as registry:
        yield registry


@pytest.fixture
def registry(fat, server):
    """The server, with its login in Enroot's credentials file."""
    fat.write(".config/enroot/.credentials", ENROOT_LOGIN)
    fat.env["TOKEN"] = LOGIN[1]
    return server


def test_one_import_serves_every_build_until_the_tag_moves(fat, registry, runtime):
    fat.env["FATSQSH_BASE"] = registry.push(f"a/{runtime}:1", "--config.env", "WHICH=first one")
    calls = [fat.start("build", "--tarball-id", number) for number in "12"]
    assert [call.wait().status for call in calls] == ["built"] * 2
    assert sum("import: started" in call.stderr for call in calls) == 1
    (imported,) = fat.cache.glob("base/*.sqsh")
    assert "WHICH=first one" in read(calls[0].image, "etc/environment")
    assert fat("lookup").image == str(imported)
    assert LOGIN[1] not in calls[0].stderr + calls[1].stderr

    registry.push(f"a/{runtime}:1", "--config.env", "WHICH=second")
    assert fat("build", "--tarball-id", "1").status == "hit"  # the digest is checked hourly
    fat.age(2 / 24, "base/*.json")
    moved = fat("run", "--tarball-id", "1", "--", "sh", "-c", "echo $WHICH")
    assert moved.stdout == "second\n"
    assert "has moved" in moved.stderr
    assert imported.exists()

    digest = fat.manifest(calls[1])["validators"]["base"]
    by_digest = fat.built("--base", f"{registry.host}#a/{runtime}@{digest}")
    assert "first one" in read(by_digest.image, "etc/environment")
    assert fat("verify", "--deep").damaged == 0


def test_an_ordinary_user_imports_a_base_whose_entry_point_swallows_commands(
    fat, registry, runtime, users
):
    settings = ["--config.entrypoint", "/bin/true", "--config.env", "NVIDIA_VISIBLE_DEVICES=all"]
    fat.env |= {
        "FATSQSH_BASE": registry.push("odd:1", *settings),
        "ENROOT_CONFIG_PATH": fat.tmp_dir / ".config/enroot",
    }
    image = fat.built(prefix=as_user("first")).image
    assert read(image, "note") == "one"
    assert "NVIDIA_VISIBLE_DEVICES=all" in read(image, "etc/environment")
    assert "/bin/true" in read(image, "etc/rc")


def test_skopeos_login_is_found_and_its_absence_is_explained(fat, server):
    fat.env["FATSQSH_BASE"] = server.push("private:1")
    answer = fat.fallback("import")
    assert "access denied" in answer.reason
    assert answer.stderr.count("trying again") == 2
    assert answer.image == f"{server.host}#private:1"
    assert not list(fat.cache.glob("base/*.sqsh"))
    auth = {server.host: {"auth": base64.b64encode(":".join(LOGIN).encode()).decode()}}
    fat.write(".config/containers/auth.json", json.dumps({"auths": auth}))
    fat.built()


def test_an_import_that_fails_twice_succeeds(fat, registry):
    fat.env |= {"FATSQSH_BASE": registry.push("flaky:1"), "FATSQSH_RUNTIME": "bwrap"}
    tries = fat.tmp_dir / "tries"
    fat.fake("skopeo", f'echo >>{tries}; [ "$(wc -l <{tries})" = 3 ] && exec /usr/bin/skopeo "$@"')
    assert fat.built().stderr.count("trying again") == 2


def test_a_base_for_another_architecture_is_refused(fat, registry):
    foreign = registry.push("foreign:1", "--architecture", "s390x")
    answer = fat.fallback("architecture", "--base", foreign)
    assert "s390x" in answer.reason
