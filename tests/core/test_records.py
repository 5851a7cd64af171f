"""Records are written as format 1 has them, and read whatever has become of them."""

import json
import os
import shutil

import pytest

from fatsqsh.cache.catalog import manifest_of, stored_manifest
from fatsqsh.cache.claim import Holder
from fatsqsh.cache.directory import Cache, json_bytes, replace_file, write_record
from fatsqsh.cache.entry import has_newer_format, inspect, peek, stamp_bytes
from fatsqsh.cache.events import Event, EventKind
from fatsqsh.core.build_records import Replacement, Resolved
from fatsqsh.core.manifest import Manifest
from fatsqsh.core.records import from_json, parse_json, to_json
from fatsqsh.squashfs.superblock import PAGE
from tests.support.driver import DATA

FORMAT_1 = DATA / "format-1"
KEY = "c9a46aaf1ba5ded6"


def test_a_manifest_of_format_1_keeps_every_field_when_it_is_written_again():
    document = parse_json((FORMAT_1 / f"fat-{KEY}.json").read_bytes())
    written = parse_json(json_bytes(to_json(from_json(Manifest, document))))
    # Fields only grow.
    assert written["layer"].pop("step") == ""
    assert [written["validators"].pop(name) for name in ("git", "urls", "images")] == [None] * 3
    assert {name: written[name] for name in document} == document


@pytest.mark.parametrize(
    "name",
    [KEY, "base-5674d1f78e421dc6-490ddb320560c95d", "deps-0123456789abcdef-0123456789ab"],
)
def test_a_stamp_of_format_1_keeps_every_value_when_it_is_written_again(name):
    def last_stamp(data):
        text = data.rpartition(b"fatsqsh\n")[2].rstrip(b"\0")
        return json.loads(text, object_pairs_hook=without_nulls)

    def without_nulls(pairs):
        return {name: value for name, value in pairs if value is not None}

    entry = inspect(Cache(FORMAT_1).slot(name))
    stored = last_stamp(entry.path.read_bytes())
    stored.pop("demands", None)  # no build reuses such a layer, so its bounds are not read
    assert last_stamp(stamp_bytes(entry.stamp)) == stored


def test_an_event_of_format_1_is_written_as_it_was_read():
    (path,) = FORMAT_1.glob("stats/*")
    document = parse_json(path.read_bytes())
    event = from_json(Event, document)
    assert event.event is EventKind.HIT
    assert list(to_json(event).items()) == list(document.items())


@pytest.fixture
def cache(tmp_path):
    return Cache(shutil.copytree(FORMAT_1, tmp_path / "cache"))


def restamp(slot, document):
    squashfs = slot.path.read_bytes().rpartition(b"fatsqsh\n")[0]
    stamp = b"fatsqsh\n" + json.dumps(document).encode()
    slot.path.unlink()
    slot.path.write_bytes(squashfs + stamp.ljust(PAGE, b"\0"))


def test_a_stamp_opens_with_its_packages_as_earlier_releases_wrote_them(cache):
    resolved = {"name": "a", "version": "1", "is-requested": True, "is-plain-wheel": True}
    replaced = {"name": "b", "old": "1", "new": "2"}
    document = {"resolved": [resolved], "replaced": [replaced], "demands": [], "setting": "abc"}
    restamp(cache.image(KEY), document)
    stamp = inspect(cache.image(KEY)).stamp
    assert stamp.resolved == [Resolved("a", "1")]
    assert stamp.replaced == [Replacement("b", "1", "2")]
    assert stamp.install_options is None  # so no later layer is a difference from this one


@pytest.mark.parametrize("damage", [{"id": 1}, {"checksum": [{"offset": 0}]}, {"\udc80": 1}])
def test_a_damaged_stamp_is_a_miss_unless_its_format_is_newer(cache, damage):
    slot = cache.image(KEY)
    restamp(slot, {"format": 1, **damage})
    assert (peek(slot), has_newer_format(slot)) == (None, False)
    restamp(slot, {"format": 9, **damage})
    assert has_newer_format(slot)


def test_a_manifest_with_a_field_of_the_wrong_type_is_blank(cache):
    replace_file(cache, cache.manifest(KEY), json_bytes({"key": KEY, "seconds": "1"}))
    assert manifest_of(cache, KEY) == Manifest()
    assert stored_manifest(cache, KEY) == {}


def test_an_unknown_field_is_ignored_in_the_record_and_kept_in_the_document(cache):
    document = {"key": KEY, "colour": "red"}
    replace_file(cache, cache.manifest(KEY), json_bytes(document))
    assert manifest_of(cache, KEY) == Manifest(key=KEY)
    assert stored_manifest(cache, KEY) == document


def test_a_path_that_is_not_utf_8_is_stored_and_read_back(cache):
    path = os.fsdecode(b"/caf\xe9")
    manifest = Manifest(host=path, inputs={path: path}, layers=[], checksum=[], replaced=[])
    write_record(cache, cache.manifest(KEY), manifest)
    assert manifest_of(cache, KEY) == manifest


@pytest.mark.parametrize(
    "damage", [{"time": "1"}, {"event": "eaten"}, {"event": "\udc80"}, {"key": None}], ids=ascii
)
def test_a_damaged_record_reads_as_absent(damage):
    assert from_json(Event, {"time": 1, "event": "hit", "key": KEY} | damage) is None


@pytest.mark.parametrize("data", [b"", b"[]", b"\xff", b"[" * 100_000], ids=lambda data: data[:2])
def test_what_is_no_object_parses_as_empty(data):
    assert parse_json(data) == {}


@pytest.mark.parametrize(
    "holder, words",
    [
        (Holder(), "another process"),
        (Holder(host="node1", pid=5), "node1 (pid 5)"),
        (Holder(host="node1", pid=5, job="7"), "node1 (job 7)"),
    ],
)
def test_a_holder_in_words(holder, words):
    assert str(holder) == words
