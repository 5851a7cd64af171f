"""Records are written as format 1 has them, and read whatever has become of them."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fatsqsh.cache.claim import Holder
from fatsqsh.cache.directory import Cache, json_bytes
from fatsqsh.cache.entry import inspect, stamp_bytes
from fatsqsh.cache.events import Event, EventKind
from fatsqsh.core.manifest import ImportFacts, Manifest, Stamp, TarballValidators, Validators
from fatsqsh.core.records import WrongKind, from_json, parse_json, to_json, without_wrong_kinds
from tests.support.driver import DATA

FORMAT_1 = DATA / "format-1"
KEY = "c9a46aaf1ba5ded6"


def test_a_manifest_of_format_1_is_written_as_it_was_read():
    document = parse_json((FORMAT_1 / f"fat-{KEY}.json").read_bytes())
    written = parse_json(json_bytes(from_json(Manifest, document).as_json()))
    # Fields only grow.
    assert (written.pop("layers"), written.pop("replaced")) == ([], [])
    assert written["layer"].pop("step") == ""
    assert written == document
    assert list(written) == list(document)


@pytest.mark.parametrize(
    "name",
    [KEY, "base-5674d1f78e421dc6-490ddb320560c95d", "deps-0123456789abcdef-0123456789ab"],
)
def test_a_stamp_of_format_1_is_written_as_it_was_read(name):
    def last_stamp(data):
        return json.loads(data.rpartition(b"fatsqsh\n")[2].rstrip(b"\0"))

    entry = inspect(Cache(FORMAT_1).slot(name))
    assert last_stamp(stamp_bytes(entry.stamp)) == last_stamp(entry.path.read_bytes())


def test_an_event_of_format_1_is_written_as_it_was_read():
    (path,) = FORMAT_1.glob("stats/*")
    document = parse_json(path.read_bytes())
    event = from_json(Event, document)
    assert event.event is EventKind.HIT
    assert list(to_json(event).items()) == list(document.items())


def test_none_is_left_out_unless_the_field_is_nullable():
    validators = Validators(TarballValidators(size=0))
    assert to_json(validators) == {"tarball": {"size": 0}, "base": None}


def test_only_a_graft_states_that_it_has_no_layer():
    assert Manifest(method="graft").as_json()["layer"] is None
    assert "layer" not in Manifest(method="plain").as_json()


def test_only_an_imported_base_states_that_its_digest_is_unknown():
    assert Stamp(imported=ImportFacts("ubuntu")).as_json()["digest"] is None
    assert "digest" not in Stamp().as_json()


@pytest.mark.parametrize(
    "damage",
    [
        {"seconds": "1"},
        {"seconds": True},
        {"size": 1.5},
        {"inputs": []},
        {"layer": 2},
        {"steps": {"pack": "slow"}},
        {"checksum": [{"offset": 0}]},
        {"validators": None},
    ],
    ids=str,
)
def test_a_field_of_the_wrong_kind_reads_as_its_default(damage):
    document = {"key": KEY, **damage}
    assert from_json(Manifest, document) == Manifest(key=KEY)
    assert without_wrong_kinds(Manifest, document) == {"key": KEY}


def test_damage_within_a_record_costs_only_that_field():
    stamp = Stamp.parse({"validators": {"tarball": {"etag": 1, "size": 2}, "base": "b"}}).built
    assert stamp.validators == Validators(TarballValidators(size=2), "b")


def test_an_unknown_field_is_ignored_in_the_record_and_kept_in_the_document():
    document = {"key": KEY, "colour": "red"}
    assert from_json(Manifest, document) == Manifest(key=KEY)
    assert without_wrong_kinds(Manifest, document) == document


@pytest.mark.parametrize("damage", [{"time": "1"}, {"event": "eaten"}, {"key": None}], ids=str)
def test_a_field_that_has_no_default_must_fit(damage):
    with pytest.raises(WrongKind):
        from_json(Event, {"time": 1, "event": "hit", "key": KEY} | damage)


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


FIELD_NAMES = st.sampled_from([*Manifest._fields, *Validators._fields, *TarballValidators._fields])
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.just(0.5) | st.just("text"),
    lambda values: st.lists(values, max_size=2) | st.dictionaries(FIELD_NAMES, values, max_size=3),
    max_leaves=6,
)


@settings(max_examples=50, derandomize=True, database=None, deadline=None)
@given(st.dictionaries(FIELD_NAMES, VALUES))
def test_any_object_reads_as_a_manifest_that_can_be_written_again(document):
    written = to_json(from_json(Manifest, document))
    assert to_json(from_json(Manifest, written)) == written
