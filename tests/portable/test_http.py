"""One table of server behaviours, which the build and the fallback must both get through."""

import base64
import os
import time
from contextlib import ExitStack
from email.utils import formatdate

import pytest

from fatsqsh.portable.http import RemoteFile
from fatsqsh.portable.http_settings import proxy_for
from scripts.server import Handler
from tests.support.artifacts import read, tarball
from tests.support.marks import first_is_quick
from tests.support.web import private_ca, tls_front, tunnel_to, web_server

CONTENT = tarball({"App/note": "one", "App/large": os.urandom(1 << 20)})
LOGIN = "Basic " + base64.b64encode(b"me:open-sesame").decode()


class Site:
    """What a behaviour sets up: the server's tricks, and the caller's variables."""

    def __init__(self, fat, web, stack):
        self.fat = fat
        self.web = web
        self.start = stack.enter_context
        self.use(web.put("app.tar.gz", CONTENT))

    def use(self, url):
        self.fat.env["FATSQSH_TARBALL"] = url

    def answer(self, trick):
        self.web.tricks["app.tar.gz"] = trick

    def send(self, handler, **options):
        handler.send_file(self.web.directory / "app.tar.gz", **options)

    def redirect(self, headers):
        self.web.tricks["latest"] = lambda handler: handler.send(302, b"", headers)
        self.use(f"{self.web.url}/latest")

    def require(self, header, value):
        def guarded(handler):
            if handler.headers.get(header) == value:
                self.send(handler)
            else:
                handler.send(401, b"")

        self.answer(guarded)

    def encrypt(self):
        self.certificate, self.tls = private_ca(self.fat.tmp_dir)
        self.secure_url = self.start(tls_front(self.web.url, self.tls))
        self.use(f"{self.secure_url}/app.tar.gz")


def a_login_and_a_redirect_on_the_same_host(site):
    site.redirect({"Location": "/app.tar.gz"})
    site.require("Authorization", LOGIN)
    site.use(site.web.url.replace("//", "//me:open-sesame@") + "/latest")


def a_cookie_and_a_redirect_with_odd_characters(site):
    site.redirect({"Location": "/a b/\xc3\xa9/app.tar.gz", "Set-Cookie": "ticket=1; Path=/"})
    site.require("Cookie", "ticket=1")


def a_private_ca_for_requests(site):
    site.encrypt()
    site.fat.env["REQUESTS_CA_BUNDLE"] = site.certificate


def a_private_ca_for_curl(site):
    site.encrypt()
    site.fat.env["CURL_CA_BUNDLE"] = site.certificate


def a_private_ca_in_the_hosts_store(site):
    store = "/etc/ssl/certs/ca-certificates.crt"
    if os.geteuid() or not os.path.exists(store):
        pytest.skip("only root can stand in for Debian's store")
    site.encrypt()
    script = f'mount --bind "$0" {store} && exec "$@"'
    site.fat.prefix = ["unshare", "--mount", "sh", "-c", script, str(site.certificate)]


def a_proxy_with_a_login(site):
    site.require("Proxy-Authorization", LOGIN)
    site.fat.env["http_proxy"] = site.web.url.replace("http://", "me:open-sesame@")
    site.use("http://index.invalid/app.tar.gz")


def an_encrypted_proxy(site):
    a_private_ca_for_curl(site)
    proxy = site.start(tunnel_to(site.secure_url))
    site.fat.env["https_proxy"] = site.start(tls_front(proxy, site.tls))
    site.use("https://index.invalid/app.tar.gz")


def connections_that_keep_dropping(site):
    site.answer(lambda handler: site.send(handler, stop_after=100_000))


def busy_until_the_time_that_it_names(site, status=429, spell=lambda until: "2"):
    deadlines = []

    def busy(handler):
        if not deadlines:
            deadlines.append(int(time.time()) + 2)
            handler.send(status, b"", {"Retry-After": spell(deadlines[0])})
        elif time.time() < deadlines.pop():
            handler.send(403, b"too early")
        else:
            site.send(handler)

    site.answer(busy)


def busy_until_the_date_that_it_names(site):
    busy_until_the_time_that_it_names(site, 503, lambda until: formatdate(until, usegmt=True))


def a_silence_longer_than_the_network_timeout(site):
    def silent_at_first(handler):
        if len(site.web.requests) % 2 == 0:
            site.send(handler)
            return
        handler.connection.settimeout(20)
        try:
            handler.connection.recv(1)  # returns when the client hangs up
        except TimeoutError:
            handler.send(403, b"too patient")

    site.fat.env["FATSQSH_NETWORK_TIMEOUT"] = "1s"
    site.answer(silent_at_first)


def chunks_that_are_labelled_as_gzip(site):
    def chunked(handler):
        handler.wfile.write(b"HTTP/1.1 200 OK\r\nContent-Encoding: gzip\r\n")
        handler.wfile.write(b"Transfer-Encoding: chunked\r\n\r\n")
        handler.wfile.write(b"%x\r\n%b\r\n0\r\n\r\n" % (len(CONTENT), CONTENT))

    site.answer(chunked)


def a_wait_beyond_the_limit(site):
    site.answer(lambda handler: handler.send(503, b"", {"Retry-After": "3600"}))


def endless_redirects(site):
    site.redirect({"Location": "/latest"})


def a_redirect_to_a_file(site):
    site.redirect({"Location": f"file://{site.web.directory}/app.tar.gz"})


def an_unknown_ca(site):
    site.encrypt()


@pytest.fixture
def site(fat, web):
    with ExitStack() as stack:
        yield Site(fat, web, stack)


def run_fallback(fat):
    return fat("run", "--cache-dir", "/proc/none", "--", "cat", "/note")


@pytest.mark.parametrize(
    "behaviour",
    first_is_quick(
        [
            a_login_and_a_redirect_on_the_same_host,
            a_cookie_and_a_redirect_with_odd_characters,
            a_private_ca_for_requests,
            a_private_ca_for_curl,
            a_private_ca_in_the_hosts_store,
            a_proxy_with_a_login,
            an_encrypted_proxy,
            connections_that_keep_dropping,
            busy_until_the_time_that_it_names,
            busy_until_the_date_that_it_names,
            a_silence_longer_than_the_network_timeout,
            chunks_that_are_labelled_as_gzip,
        ]
    ),
)
def test_both_get_the_tarball(fat, no_container, site, behaviour):
    behaviour(site)
    assert read(fat.built().image, "note") == "one"
    job = run_fallback(fat)
    assert job.stdout == "one", job


@pytest.mark.parametrize(
    ("behaviour", "reason"),
    first_is_quick(
        [
            (a_wait_beyond_the_limit, "300s in all"),
            (endless_redirects, "30 redirects"),
            (a_redirect_to_a_file, "other than an http(s)"),
            (an_unknown_ca, "SSL_CERT_FILE"),
        ]
    ),
)
def test_both_refuse_for_the_same_reason(fat, site, behaviour, reason):
    behaviour(site)
    assert reason in fat.fallback("download").reason
    job = run_fallback(fat)
    assert job.code == 1
    assert reason in job.stderr


def test_secrets_do_not_reach_another_port_of_the_same_host(site, web, tmp_dir):
    with web_server(tmp_dir / "other") as other:
        site.redirect({"Location": other.put("x", b"content")})
        other.tricks["x"] = Handler.do_GET
        environ = {"HOME": str(tmp_dir)}
        secrets = {"login": "me:open-sesame", "origin_headers": {"Private-Token": "secret"}}
        remote = RemoteFile(f"{web.url}/latest", environ, [], timeout=30, **secrets)
        assert remote.probe().size == len("content")
    (at_origin,) = web.asked_for("latest")
    (elsewhere,) = other.asked_for("x")
    assert at_origin["Private-Token"] == "secret"
    assert at_origin["Authorization"] == LOGIN
    assert "Private-Token" not in elsewhere
    assert "Authorization" not in elsewhere


@pytest.mark.parametrize(
    ("no_proxy", "host", "is_direct"),
    [
        ("*", "files.example", True),
        ("other, .example", "files.example", True),
        ("example:8080", "files.example:8080", True),
        ("example:8080", "files.example", False),
        ("les.example", "files.example", False),
        ("192.0.2.0/24", "192.0.2.7", True),
        ("::1", "[::1]", True),
    ],
)
def test_exceptions_to_the_proxy(no_proxy, host, is_direct):
    environ = {"ALL_PROXY": "proxy.example:3128", "no_proxy": no_proxy}
    assert (proxy_for(f"https://{host}/app.tar", environ) == "") == is_direct
