"""A tarball whose server's word on it changes, with or without its content."""

import hashlib
import itertools
import threading
import time
from email.utils import formatdate

import pytest

from tests.support.artifacts import read, tarball
from tests.support.driver import QUICK, WITH_A_LAYER


@pytest.fixture
def url(fat, web):
    fat.env["FATSQSH_TARBALL"] = web.put("app.tar", {"App/note": "one"})


@pytest.mark.parametrize("options", [(), ("--refresh",)])
def test_a_change_that_was_seen_outlasts_the_servers_silence(fat, small_base, web, url, options):
    fat.built()
    original = (web.directory / "app.tar").read_bytes()
    web.put("app.tar", {"App/another-name": ""})
    fat.fallback("recipe", *options)
    web.tricks["app.tar"] = lambda handler: handler.send(404, b"")
    assert fat("build").status == "fallback"
    assert fat("lookup").status == "miss"
    assert fat("lookup", "--offline").status == "miss"

    web.tricks.clear()
    web.put("app.tar", original)
    assert fat("build").status == "hit"
    web.tricks["app.tar"] = lambda handler: handler.send(503, b"")
    assert fat("build").status == "hit"


def test_lookup_asks_about_the_url_unless_it_is_offline(fat, small_base, web, url):
    fat.built()
    assert fat("lookup").status == "hit"
    web.put("app.tar", {"App/note": "two"})
    web.requests.clear()
    assert fat("lookup", "--offline").status == "hit"
    assert fat("build", FATSQSH_OFFLINE=1).status == "hit"
    assert not web.requests

    answer = fat("lookup")
    assert (answer.status, answer.image) == ("miss", fat.env["FATSQSH_BASE"])
    assert "the tarball has changed" in answer.stderr


def test_a_seen_change_counts_for_every_image_and_outlasts_prune(fat, small_base, web, url):
    fat.built()
    fat.recipe(WITH_A_LAYER)
    fat.built()
    web.put("app.tar", {"App/note": "two"})
    assert fat("lookup").status == "miss"

    web.tricks["app.tar"] = lambda handler: handler.send(404, b"")
    fat.recipe(QUICK)
    fat.age(400)
    assert fat("lookup").status == "miss"
    fat("prune")
    assert list(fat.cache.glob("fat-*.sqsh"))
    assert fat("lookup").status == "miss"


@pytest.fixture
def release():
    """An event for a server to hang on, until the test ends."""
    event = threading.Event()
    yield event
    event.set()


def test_a_server_that_hangs_or_shows_a_portal_leaves_the_hit(fat, small_base, web, url, release):
    fat.built()
    for trick in (
        lambda handler: release.wait(),
        lambda handler: handler.send(200, b"<html>Please log in</html>"),
    ):
        web.tricks["app.tar"] = trick
        answer = fat("lookup")
        assert answer.status == "hit"
        assert "no answer about http://" in answer.stderr


@pytest.mark.stress
def test_build_waits_for_a_slow_server_as_long_as_a_download_would(fat, small_base, web, url):
    def slow_once(handler):
        web.tricks.clear()
        time.sleep(6)
        handler.do_GET()

    fat.built()
    web.put("app.tar", {"App/note": "two"})
    web.tricks["app.tar"] = slow_once
    assert read(fat.built().image, "note") == "two"


@pytest.mark.parametrize("label", ["application/x-tar", "text/html"])
def test_without_an_etag_or_a_date_the_contents_decide(fat, small_base, web, url, label):
    content = tarball({"App/note": "one"}).ljust(4096, b"\0")
    web.tricks["app.tar"] = lambda handler: handler.send(200, content, {"Content-Type": label})
    fat.built()
    answer = fat("lookup")
    assert answer.status == "hit"
    assert "--sha256" in answer.stderr

    content = tarball({"App/note": "two"}).ljust(4096, b"\0")
    assert fat("lookup").status == "miss"
    assert read(fat.built().image, "note") == "two"


def test_lookup_misses_if_it_cannot_compare_in_time(fat, small_base, web, url, release):
    content = tarball({"App/note": "one"})
    headers = {"Content-Type": "application/x-tar"}
    web.tricks["app.tar"] = lambda handler: handler.send(200, content, headers)
    fat.built()

    def trickle(handler):
        handler.send_head(200, len(content), headers)
        while not release.wait(0.2):
            handler.wfile.write(b"x")

    web.tricks["app.tar"] = trickle
    answer = fat("lookup")
    assert answer.status == "miss"
    assert "cannot be read in time" in answer.stderr
    assert fat("lookup", "--offline").status == "hit"  # no change has been seen


def test_equal_content_is_a_hit_whatever_its_date(fat, small_base, web, url):
    seconds = itertools.count(1_700_000_000)
    content = tarball({"App/note": "one"})

    def dated_anew(handler):
        date = formatdate(next(seconds), usegmt=True)
        handler.send(200, content, {"Last-Modified": date, "Content-Type": "application/x-tar"})

    content = content.ljust(4096, b"\0")
    web.tricks["app.tar"] = dated_anew
    fat.built()
    assert fat("build").status == "hit"
    content = tarball({"App/note": "two"}).ljust(4096, b"\0")
    assert read(fat.built().image, "note") == "two"


def test_a_repeated_upload_is_read_once_and_its_record_is_pruned(fat, small_base, web, url):
    fat.built()
    before = set(fat.files())
    web.put("app.tar", (web.directory / "app.tar").read_bytes())
    web.requests.clear()
    assert fat("build").status == "hit"
    assert fat("build").status == "hit"
    ranges = [headers.get("Range") for headers in web.asked_for("app")]
    assert ranges == ["bytes=0-0", None, "bytes=0-0"]

    (record,) = set(fat.files()) - before
    fat.age(400)
    fat("prune")
    assert record not in fat.files()


def test_a_pinned_hit_and_a_lookup_load_no_downloader(fat, web, url):
    fat.env["FATSQSH_SHA256"] = hashlib.sha256((web.directory / "app.tar").read_bytes()).hexdigest()
    calls = [fat("lookup", PYTHONVERBOSE=1)]
    fat.built()
    calls.append(fat("build", PYTHONVERBOSE=1))
    for call in calls:
        assert "import 'fatsqsh.bake.lookup'" in call.stderr
        assert "import 'http.client'" not in call.stderr
        assert "import 'ssl'" not in call.stderr
