"""A tarball whose server's word on it changes, with or without its content."""

import hashlib
import itertools
from email.utils import formatdate

import pytest

from tests.support.artifacts import read, tarball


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
    assert fat("lookup").status == "hit"

    web.tricks.clear()
    web.put("app.tar", original)
    assert fat("build").status == "hit"
    web.tricks["app.tar"] = lambda handler: handler.send(503, b"")
    assert fat("build").status == "hit"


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
