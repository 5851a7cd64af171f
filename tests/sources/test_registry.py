"""Bases from a real registry."""

import base64
import json
import re
import shutil
import socket
import sys
from pathlib import Path

import pytest

from fatsqsh.core.references import parse_base
from fatsqsh.sources.credentials import find_logins
from tests.support.accounts import as_user
from tests.support.artifacts import read
from tests.support.registry import IDENTITY_TOKEN, LOGIN, registry_server, token_front
from tests.support.web import private_ca, tls_front, tunnel_to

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


@pytest.mark.stress
def test_one_import_serves_every_build_until_the_tag_moves(fat, registry, runtime):
    fat.env["FATSQSH_BASE"] = registry.push(f"a/{runtime}:1", "--config.env", "WHICH=first one")
    calls = [fat.start("build", "--tarball-id", number) for number in "12"]
    assert [call.wait().status for call in calls] == ["built"] * 2
    assert sum("import: done" in call.stderr for call in calls) == 1
    (imported,) = fat.cache.glob("base/*.sqsh")
    assert "WHICH=first one" in read(calls[0].image, "etc/environment")
    assert fat("lookup").image == str(imported)
    assert LOGIN[1] not in calls[0].stderr + calls[1].stderr

    registry.push(f"a/{runtime}:1", "--config.env", "WHICH=second")
    moved = fat("run", "--tarball-id", "1", "--", "sh", "-c", "echo $WHICH")
    assert moved.stdout == "second\n"
    assert "has moved" in moved.stderr
    assert imported.exists()

    digest = fat.manifest(calls[1])["validators"]["base"]
    by_digest = fat.built("--base", f"{registry.host}#a/{runtime}@{digest}")
    assert "first one" in read(by_digest.image, "etc/environment")
    assert fat("verify", "--deep").damaged == 0


@pytest.mark.stress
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


@pytest.mark.stress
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


@pytest.mark.stress
def test_an_import_that_fails_twice_succeeds(fat, registry):
    fat.env |= {"FATSQSH_BASE": registry.push("flaky:1"), "FATSQSH_RUNTIME": "bwrap"}
    tries = fat.tmp_dir / "tries"
    fat.fake("skopeo", f'echo >>{tries}; [ "$(wc -l <{tries})" = 3 ] && exec /usr/bin/skopeo "$@"')
    assert fat.built().stderr.count("trying again") == 2


def test_a_base_for_another_architecture_is_refused(fat, registry):
    foreign = registry.push("foreign:1", "--architecture", "s390x")
    answer = fat.fallback("architecture", "--base", foreign)
    assert "s390x" in answer.reason


@pytest.fixture(scope="module")
def shared_image(server):
    return server.push("shared:1").removeprefix(server.host)


@pytest.fixture
def front(fat, server, shared_image):
    with token_front(server) as front:
        fat.env["FATSQSH_BASE"] = front.host + shared_image
        yield front


def docker_login(fat, host, login, **fields):
    entry = {"auth": base64.b64encode(login.encode()).decode(), **fields}
    fat.write(".docker/config.json", json.dumps({"auths": {host: entry}}))


@pytest.mark.stress
def test_an_expired_login_does_not_bar_a_public_image(fat, front, runtime):
    front.is_public = True
    docker_login(fat, front.host, "reader:long-expired")
    fat.built()


@pytest.mark.stress
def test_an_identity_token_is_traded_for_access(fat, front, runtime):
    docker_login(fat, front.host, "nobody:", identitytoken=IDENTITY_TOKEN)
    assert IDENTITY_TOKEN not in fat.built().stderr


@pytest.mark.stress
def test_a_busy_registry_is_waited_for_and_no_layer_is_fetched_twice(fat, front, runtime):
    def busy_at_first(handler):
        is_first = len(front.paths) == 1
        if is_first:
            handler.send(429, b"", {"Retry-After": "1"})
        return is_first

    front.is_public = True
    front.trick = busy_at_first
    # The first try fails after its download.
    once = fat.tmp_dir / "once"
    program = {"enroot": "mksquashfs", "bwrap": "umoci"}[runtime]
    fat.fake(program, f'mkdir {once} && exit 1; exec {shutil.which(program)} "$@"')
    answer = fat.built()
    assert "asks to wait 1s" in answer.stderr
    assert answer.stderr.count("trying again") == 1
    blobs = [path for path in front.paths if "/blobs/" in path]
    layers = [path for path in blobs if path != blobs[0]]  # the first is the configuration
    assert len(layers) == 1


def test_a_rate_limit_is_not_blamed_on_the_tag(fat, front):
    front.trick = lambda handler: handler.send(429, b"", {"Retry-After": "21600"}) or True
    fat.env["FATSQSH_RUNTIME"] = "bwrap"
    fat.fake("skopeo", "exit 1")
    assert "rate limit" in fat.fallback("import").reason


@pytest.mark.stress
def test_a_moved_tag_is_seen_through_the_proxy_and_ca_of_enroots_configuration(fat, server):
    if not shutil.which("enroot"):
        pytest.skip("Enroot is not installed")
    certificate, tls = private_ca(fat.tmp_dir)
    configuration = fat.tmp_dir / "enroot.conf"
    script = Path(shutil.which("enroot")).read_text()
    script = re.sub(r'(?m)^config::init ".*"', f'config::init "{configuration}"', script)
    fat.fake("enroot", "")
    fat.write("fakes/enroot", script)
    fat.write(".config/enroot/.credentials", ENROOT_LOGIN.replace("127.0.0.1", "index.invalid"))
    fat.env |= {"TOKEN": LOGIN[1], "FATSQSH_BASE": "index.invalid/site:1"}

    with tls_front(f"http://{server.host}", tls) as secure, tunnel_to(secure) as proxy:
        configuration.write_text(f"https_proxy {proxy}\nSSL_CERT_FILE {certificate}\n")
        server.push("site:1", "--config.env", "WHICH=first")
        fat.built()
        server.push("site:1", "--config.env", "WHICH=second")
        assert "WHICH=second" in read(fat.built().image, "etc/environment")


@pytest.mark.parametrize(
    ("text", "password"),
    [
        ('machine r.example login me password "two \\"words\\""', 'two "words"'),
        ("machine r.example login me password pass#word # until May", "pass#word"),
        (
            "# machine r.example login me password old\nmachine r.example\n password new login me",
            "new",
        ),
        ("machine r.example login me password $(echo from a command) # note", "from a command"),
        ('machine r.example login me password "$literal"', "$literal"),
    ],
)
def test_enroots_credentials_are_read_as_curl_reads_them(tmp_dir, monkeypatch, text, password):
    (tmp_dir / ".credentials").write_text(text)
    monkeypatch.setenv("ENROOT_CONFIG_PATH", str(tmp_dir))
    assert next(find_logins(parse_base("r.example/app"))) == ("me", password)


def test_sixteen_imports_at_once_download_once_and_the_next_fetches_no_blob(fat, registry, runtime):
    image = registry.push(f"crowd/{runtime}:1", "--config.env", f"CROWD={runtime}")
    before = registry.layers_fetched()
    calls = [fat.start("import", image) for _ in range(16)]
    (path,) = {call.wait().stdout for call in calls}
    assert f"CROWD={runtime}" in read(path.strip(), "etc/environment")
    fetched = registry.blobs_fetched()
    assert registry.layers_fetched() == before + 1
    assert sum("import: done" in call.stderr for call in calls) == 1
    again = fat("import", image)
    assert (again.stdout, again.stderr) == (path, "")
    assert registry.blobs_fetched() == fetched


def test_import_survives_a_registry_that_is_down_and_a_cache_that_fails(fat, registry):
    image = registry.push("down:1")
    path = fat("import", image).stdout
    with socket.create_server(("127.0.0.1", 0)) as closed:
        proxy = f"http://127.0.0.1:{closed.getsockname()[1]}"
    down = fat("import", image, all_proxy=proxy)
    assert down.stdout == path
    assert "using the earlier import" in down.stderr
    assert fat("import", image, "--cache-dir=/proc/no").stdout == image.replace("/", "#") + "\n"
    assert fat("import", image, "--cache-dir=/proc/no", "--strict").code == 1


@pytest.mark.parametrize("is_public", [False, True])
def test_only_an_image_that_needs_a_login_is_closed_to_those_outside_the_group(
    fat, no_container, front, is_public
):
    front.is_public = is_public
    docker_login(fat, front.host, ":".join(LOGIN))
    fat.cache.mkdir()
    fat.cache.chmod(0o2775)
    script = "import fatsqsh, sys; print(fatsqsh.import_image(sys.argv[1], launcher='hook'))"
    stub = fat.spawn(sys.executable, "-c", script, fat.env["FATSQSH_BASE"]).wait().stdout
    (imported,) = fat.cache.glob("base/*.sqsh")
    image = Path(fat.built().image)
    files = [imported, Path(stub.strip()), image, image.with_suffix(".json")]
    assert {path.stat().st_mode & 0o044 for path in files} == {0o044 if is_public else 0o040}
