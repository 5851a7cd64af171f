"""What is masked, and what is left alone."""

import base64
import json
import shlex
from itertools import pairwise
from urllib.parse import quote, quote_plus

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fatsqsh.core import context
from fatsqsh.core.context import hide_variables, mask
from fatsqsh.core.masking import MaskedStream, Secrets

AWKWARD = 'Zq1 it\'s "é"/+\\\tZq2\nZq3'


def secrets_of(**variables):
    secrets = Secrets()
    secrets.add_variables(variables, ["TOKEN"])
    return secrets


def streamed(secrets, pieces):
    stream = MaskedStream(secrets)
    return "".join(map(stream.feed, pieces)) + stream.finish()


@pytest.mark.parametrize("spell", [str, repr, json.dumps, shlex.quote, quote, quote_plus])
def test_each_spelling_is_masked(spell):
    assert secrets_of(TOKEN=AWKWARD).mask(spell(AWKWARD)).strip("'\"") == "***"


def test_percent_escapes_in_lower_case_are_masked():
    assert secrets_of(TOKEN="Zq/to+ken").mask("Zq%2fto%2bken") == "***"


@pytest.mark.parametrize("user", ["a", "ab", "abc"])
def test_basic_credentials_are_masked_whoever_the_user_is(user):
    header = base64.b64encode(f"{user}:a-long-password".encode()).decode()
    assert header[8:-4] not in secrets_of(TOKEN="a-long-password").mask(header)


@pytest.mark.parametrize("proxy", ["me:Zq/1@host:3128", "http://me:Zq%2F1@host", "Zq-token@host"])
def test_the_login_of_a_proxy_is_masked(proxy):
    assert "Zq" not in secrets_of(https_proxy=proxy).mask(f"cannot connect to {proxy}")


@given(st.lists(st.integers(0, 90)))
def test_it_makes_no_difference_where_reads_divide_the_text(cuts):
    text = f"a {AWKWARD} b\nhttp://me:pw@host/a?x=1\nZq1 alone\n{AWKWARD}"
    edges = [0, *sorted(cuts), None]
    pieces = [text[start:end] for start, end in pairwise(edges)]
    expected = "a *** b\nhttp://***@host/a?x=***\nZq1 alone\n***"
    assert streamed(secrets_of(TOKEN=AWKWARD), pieces) == expected


def test_a_line_without_end_is_passed_on_with_no_secret_cut_in_half():
    text = "x Zq-secret " * 50_000
    pieces = [text[start : start + 4099] for start in range(0, len(text), 4099)]
    assert streamed(secrets_of(TOKEN="Zq-secret"), pieces) == "x *** " * 50_000
    assert MaskedStream(Secrets()).feed(text)


def test_an_ordinary_log_is_left_alone():
    secrets = secrets_of(
        TOKEN="{\n  1,\n\n}", PIP_FIND_LINKS="https://builder:hunter22@host/a?ref=master&raw=true"
    )
    log = "builder: on master {\n  1,\n2 } true? app-?.whl git@host:a.git app @ file:///a\r50%"
    assert streamed(secrets, log) == log


@pytest.mark.parametrize("piece", ["[", "://", "a?", "a?b ", "://a ", "://@", "://://:// a?b "])
def test_megabytes_that_nearly_look_like_urls_are_masked_without_backtracking(piece):
    """A pattern that is quadratic would take hours, and meet the suite's time limit."""
    text = piece * (2_000_000 // len(piece)) + " @?"
    assert secrets_of(TOKEN="Zq-secret").mask(text + " Zq-secret").endswith(" @? ***")


def test_the_host_hides_the_variables_that_a_recipe_names(monkeypatch):
    monkeypatch.setenv("TOKEN", "Zq-secret")
    monkeypatch.setenv("PIP_FIND_LINKS", "https://host/?token=Zq-query")
    with context.using(context.Context()):
        hide_variables("TOKEN")
        assert mask("Zq-secret Zq-query") == "*** ***"
