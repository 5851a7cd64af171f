"""One table of server behaviours, which a download must get through or refuse with a reason."""

import base64
import hashlib
import os
import time
from contextlib import ExitStack
from email.utils import formatdate

import pytest

from fatsqsh.sources.http import RemoteFile, proxy_for
from fatsqsh.sources.step_files import sha256_at
from scripts.server import Handler, serve
from tests.support.artifacts import read, tarball, wheel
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


def a_login_outside_latin_1(site):
    site.require("Authorization", "Basic " + base64.b64encode("me:sésame€".encode()).decode())
    site.use(site.web.url.replace("//", "//me:sésame€@") + "/app.tar.gz")


def a_cookie_and_a_redirect_with_odd_characters(site):
    site.redirect({"Location": "/a b/\xc3\xa9/app.tar.gz", "Set-Cookie": "ticket=1; Path=/"})
    site.require("Cookie", "ticket=1")


def a_login_and_a_cookie(site):
    site.redirect({"Location": f"{site.web.url}/app.tar.gz", "Set-Cookie": "ticket=1; Path=/"})
    site.require("Cookie", "ticket=1")
    site.use(site.web.url.replace("//", "//me:open-sesame@") + "/latest")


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


def busy_without_a_valid_time(site):
    busy = [{"Retry-After": "soon"}]
    site.answer(lambda handler: handler.send(503, b"", busy.pop()) if busy else site.send(handler))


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


def a_certificate_for_another_host(site):
    a_private_ca_for_curl(site)
    site.use(site.secure_url.replace("127.0.0.1", "localhost") + "/app.tar.gz")


def a_ca_file_without_certificates(site):
    site.encrypt()
    site.fat.env["SSL_CERT_FILE"] = site.fat.write("empty.pem", "nothing")


def a_malformed_redirect(site):
    site.redirect({"Location": "http://127.0.0.1:open-sesame/"})


def a_socks_proxy(site):
    site.fat.env["all_proxy"] = site.web.url.replace("http://", "socks5://me:open-sesame@")


def a_proxy_that_refuses_the_tunnel(site):
    class Proxy(Handler):
        def do_CONNECT(self):
            self.send(407, b"")

    proxy = site.start(serve(None, Proxy))
    site.fat.env["https_proxy"] = proxy.url.replace("//", "//me:open-sesame@")
    site.use("https://index.invalid/app.tar.gz")


@pytest.fixture
def site(fat, web):
    with ExitStack() as stack:
        yield Site(fat, web, stack)


@pytest.mark.parametrize(
    "behaviour",
    first_is_quick(
        [
            a_login_and_a_redirect_on_the_same_host,
            a_login_outside_latin_1,
            a_cookie_and_a_redirect_with_odd_characters,
            a_login_and_a_cookie,
            a_private_ca_for_requests,
            a_private_ca_for_curl,
            a_private_ca_in_the_hosts_store,
            a_proxy_with_a_login,
            an_encrypted_proxy,
            connections_that_keep_dropping,
            busy_until_the_time_that_it_names,
            busy_until_the_date_that_it_names,
            busy_without_a_valid_time,
            a_silence_longer_than_the_network_timeout,
            chunks_that_are_labelled_as_gzip,
        ]
    ),
)
def test_the_tarball_arrives(fat, no_container, site, behaviour):
    behaviour(site)
    assert read(fat.built().image, "note") == "one"


@pytest.mark.parametrize(
    ("behaviour", "reason"),
    first_is_quick(
        [
            (a_wait_beyond_the_limit, "300s in all"),
            (endless_redirects, "30 redirects"),
            (a_redirect_to_a_file, "other than an http(s)"),
            (an_unknown_ca, "SSL_CERT_FILE"),
            (a_certificate_for_another_host, "Hostname mismatch"),
            (a_ca_file_without_certificates, "cannot read the certificates"),
            (a_malformed_redirect, "malformed"),
            (a_socks_proxy, "other than an http(s)"),
            (a_proxy_that_refuses_the_tunnel, "407"),
        ]
    ),
)
def test_a_hopeless_download_fails_at_once_and_says_why(fat, site, behaviour, reason):
    behaviour(site)
    answer = fat.fallback("download")
    assert reason in answer.reason
    assert "trying again" not in answer.stderr
    assert "open-sesame" not in answer.stdout + answer.stderr


def test_secrets_stay_on_their_origin_through_redirects(fat, no_container, site, web, tmp_dir):
    fat.write(".netrc", "default login me password open-sesame\n").chmod(0o600)
    fat.env["FATSQSH_TARBALL_HEADER"] = "Private-Token: secret"
    with web_server(tmp_dir / "other") as other_port:
        site.redirect({"Location": f"{other_port.url}/x"})
        back = {"Location": f"{web.url}/app.tar.gz"}
        other_port.tricks["x"] = lambda handler: handler.send(302, b"", back)
        fat.built()
    (before,) = web.asked_for("latest")
    (elsewhere,) = other_port.asked_for("x")
    (after,) = web.asked_for("app")
    assert before["Private-Token"] == after["Private-Token"] == "secret"
    assert before["Authorization"] == after["Authorization"] == LOGIN
    assert "Private-Token" not in elsewhere
    assert "Authorization" not in elsewhere


def test_another_host_gets_its_own_netrc_entry(fat, no_container, site, tmp_dir):
    fat.write(".netrc", "machine 127.0.0.2 login me password open-sesame\n").chmod(0o600)
    with web_server(tmp_dir / "other", "127.0.0.2") as other:
        site.redirect({"Location": other.put("x", CONTENT)})
        fat.built()
    assert [headers["Authorization"] for headers in other.asked_for("x")] == [LOGIN]


def test_the_limit_on_waits_covers_all_the_requests_of_a_download(fat, site, web):
    def busy_and_cut_by_turns(handler):
        if len(web.requests) % 2:
            handler.send(429, b"", {"Retry-After": "0"})
        else:
            site.send(handler, stop_after=70_000)

    site.answer(busy_and_cut_by_turns)
    assert "the limit is 10 waits" in fat.fallback("download").reason
    assert len(web.requests) == 21


def test_a_refusal_of_the_freshness_question_is_not_called_silence(fat, small_base, site):
    fat.built()
    site.answer(lambda handler: handler.send(404, b""))
    answer = fat("lookup")
    assert answer.status == "hit"
    assert "the server answers HTTP 404" in answer.stderr
    assert "no answer" not in answer.stderr


@pytest.mark.stress
def test_a_refusal_for_a_requirement_is_not_called_silence(fat, web):
    name, content = wheel("left", "1.0")
    package = f"--package=left @ {web.put(name, content)}"
    fat.built(package)
    web.tricks[name] = lambda handler: handler.send(404, b"")
    answer = fat("lookup", package)
    assert answer.status == "hit"
    assert "HTTP 404 Not Found; going by what was last seen" in answer.stderr


def test_a_requirement_is_hashed_with_the_login_of_its_index_and_only_if_complete(site, web):
    url = f"{web.url}/app.tar.gz"
    variables = {"PIP_INDEX_URL": web.url.replace("//", "//me:open-sesame@") + "/simple"}
    site.require("Authorization", LOGIN)
    assert sha256_at(url, variables, seconds=30) == hashlib.sha256(CONTENT).hexdigest()
    assert sha256_at(url, {}, seconds=30) is None
    connections_that_keep_dropping(site)
    assert sha256_at(url, variables, seconds=30) is None


def test_the_process_environment_is_not_read(web, monkeypatch):
    monkeypatch.setenv("http_proxy", web.url)
    with RemoteFile(web.put("x", b"content"), {}, environ={}, timeout=30) as remote:
        assert remote.probe().size == len("content")
    assert [path for path, _ in web.requests] == ["/x"]  # a proxy is sent the whole URL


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
