"""Tarballs over HTTP, and URLs that change under their name."""

import base64
import hashlib
import json
import os
import ssl
import subprocess
from pathlib import Path

import pytest

from scripts.server import Handler, serve
from tests.support.artifacts import project, read, tarball
from tests.support.driver import NO_CACHE
from tests.support.web import web_server

LARGE = tarball({"App/note": "one", "App/large": os.urandom(3 << 20)})
SHA256 = hashlib.sha256(LARGE).hexdigest()


@pytest.fixture
def url(fat, web):
    fat.env["FATSQSH_TARBALL"] = web.put("app.tar.gz", LARGE)
    return fat.env["FATSQSH_TARBALL"]


def in_turn(*answers):
    """For `web.tricks`: gives each answer to one request, and serves later requests normally."""
    remaining = list(answers)

    def respond(handler):
        if remaining:
            answer = remaining.pop(0)
            answer(handler)
        else:
            Handler.do_GET(handler)

    return respond


def cut_short(handler):
    handler.send_file(handler.server.directory / "app.tar.gz", stop_after=1_200_000)


def test_a_download_resumes_and_retries(fat, small_base, web, url):
    web.tricks["app.tar.gz"] = in_turn(cut_short, lambda handler: handler.send(503, b""), cut_short)
    fat.built("--sha256", SHA256)
    ranges = [headers.get("Range") for headers in web.asked_for("app")]
    assert ranges == [None, "bytes=1200000-", "bytes=1200000-", "bytes=2400000-"]


def test_a_file_that_changes_between_tries_is_not_spliced(fat, small_base, web, url):
    def cut_and_change(handler):
        cut_short(handler)
        web.put("app.tar.gz", {"App/note": "two", "App/large": os.urandom(3 << 20)})

    web.tricks["app.tar.gz"] = in_turn(cut_and_change)
    assert read(fat.built().image, "note") == "two"


def test_a_download_that_is_always_cut_short(fat, small_base, web, url):
    def ten_bytes(handler):
        handler.send_file(web.directory / "app.tar.gz", stop_after=10)

    web.tricks["app.tar.gz"] = ten_bytes
    assert "5 tries" in fat.fallback("download").reason


def test_the_checksum_is_checked_and_then_saves_asking(fat, small_base, web, url):
    assert SHA256 in fat.fallback("checksum", "--sha256", "0" * 64).reason
    fat.built("--sha256", SHA256)
    web.requests.clear()
    assert fat("build", "--sha256", SHA256).status == "hit"
    assert not web.requests


def test_a_changed_url_is_built_again_even_with_the_manifest_purged(fat, small_base, web, url):
    first = fat.built()
    assert fat("build").status == "hit"
    assert web.requests[-1][1]["Range"] == "bytes=0-0"
    Path(first.image).with_suffix(".json").unlink()
    web.put("app.tar.gz", {"App/note": "two"})
    assert fat("lookup").status == "miss"
    assert read(first.image, "note") == "one"
    with open(first.image, "rb") as reader:
        before = reader.read()
        assert fat.built().image == first.image
        assert read(first.image, "note") == "two"
        assert os.pread(reader.fileno(), len(before) + 1, 0) == before
        # The old image keeps a link, since NFS would take it away from a node that has it mounted.
        assert os.fstat(reader.fileno()).st_nlink == 1


def test_a_failed_rebuild_falls_back_and_keeps_the_old_image(fat, small_base, web, url):
    image = fat.built().image
    web.put("app.tar.gz", {"App/other": ""})
    fat.fallback("recipe")
    assert fat("lookup").status == "miss"
    assert read(image, "note") == "one"
    web.put("app.tar.gz", {"App/note": "three"})
    assert read(fat.built().image, "note") == "three"


def test_without_an_answer_the_entry_is_served(fat, small_base, web, url):
    fat.built()
    for status in (404, 500):
        web.tricks["app.tar.gz"] = lambda handler, status=status: handler.send(status, b"")
        assert fat("build").status == "hit"


def test_netrc_is_used_and_does_not_follow_a_redirect(fat, no_container, web, url):
    fat.write(".netrc", "machine 127.0.0.1 login me password open-sesame\n").chmod(0o600)
    with web_server(fat.tmp_dir / "other", "127.0.0.2") as other:
        redirect = {"Location": other.put("x", LARGE)}
        web.tricks["app.tar.gz"] = lambda handler: handler.send(302, b"", redirect)
        logins = {url: b"me:open-sesame", url.replace("//", "//you:p%40ss@"): b"you:p@ss"}
        for address, login in logins.items():
            fat.built("--refresh", "--tarball", address)
            fallback = ["--tarball", address, "--cache-dir", "/proc/none"]
            assert fat("run", *fallback, "--", "cat", "/note").stdout == "one"
            sent = [headers["Authorization"] for _, headers in web.requests[-2:]]
            assert sent == [f"Basic {base64.b64encode(login).decode()}"] * 2
        assert len(other.requests) == 4
        assert not any("Authorization" in headers for _, headers in other.requests)


def test_a_proxy_and_a_private_ca_reach_the_download_and_pip(fat, web, app, tmp_dir, runtime):
    key = tmp_dir / "key"
    certificate = tmp_dir / "my ca.pem"
    request = ["openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes"]
    subject = ["-subj", "/CN=private", "-addext", "subjectAltName=DNS:index.invalid"]
    subprocess.run([*request, *subject, "-keyout", key, "-out", certificate], check=True)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(certificate, key)

    class Proxy(Handler):
        """It answers inside the tunnel itself, so the host need not exist."""

        def do_CONNECT(self):
            self.send_response(200)
            self.end_headers()
            self.close_connection = True
            try:
                with context.wrap_socket(self.connection, server_side=True) as inner:
                    Handler(inner, self.client_address, self.server)
            except OSError:
                pass

    web.put("app.tar.gz", project())
    with serve(web.directory, Proxy) as proxy:
        fat.env |= {"https_proxy": proxy.url, "PIP_INDEX_URL": "https://index.invalid/simple/"}
        fat.env["FATSQSH_TARBALL"] = "https://index.invalid/app.tar.gz"
        assert "SSL_CERT_FILE" in fat.fallback("download").reason
        answer = fat.built(SSL_CERT_FILE=certificate, PIP_CERT=certificate)
    assert "left" in fat.manifest(answer)["packages"]

    # The image keeps no trace of the proxy, the certificate or the index.
    fat.spawn("unsquashfs", "-d", "root", answer.image).wait()
    certificate_line = certificate.read_text().split()[4]
    traces = ["-e", proxy.url, "-e", certificate_line, "-e", "index.invalid"]
    search = fat.spawn("grep", "-rlF", "-D", "skip", *traces, "root").wait()
    assert search.code == 1


@pytest.mark.stress
def test_the_header_reaches_its_origin_alone_and_is_never_printed(fat, no_container, web):
    token = "a-secret-token"
    fat.env["FATSQSH_TARBALL_HEADER"] = f"Authorization: Bearer {token}"
    fat.env["FATSQSH_TARBALL"] = f"{web.url}/app.tgz"
    with web_server(fat.tmp_dir / "store") as store:
        target = store.put("app.tgz", {"App/note": "one"})

        def redirect(handler):
            handler.send_response(302)
            handler.send_header("Location", target)
            handler.send_header("Content-Length", "0")
            handler.end_headers()

        web.tricks["app.tgz"] = redirect
        calls = [fat("lookup"), fat("install-script"), fat.built(), fat("build")]
        assert fat("run", NO_CACHE, "--", "cat", "/note").stdout == "one"
        web.tricks["app.tgz"] = lambda handler: handler.send_error(403, f"not {token}")
        calls += [fat("build", "--refresh"), fat("run", NO_CACHE, "--", "true")]
    assert {headers["Authorization"] for headers in web.asked_for("app")} == {f"Bearer {token}"}
    assert {headers.get("Authorization") for headers in store.asked_for("app")} == {None}
    assert token not in json.dumps([[call.stdout, call.stderr] for call in calls])


def test_a_malformed_header_is_refused_and_not_quoted(fat):
    refused = fat("build", FATSQSH_TARBALL_HEADER="Bearer a-secret-token")
    assert refused.code == 2
    assert "a-secret-token" not in refused.stdout + refused.stderr
