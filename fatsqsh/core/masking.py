"""Masks secrets in text, on the host and in the container, in time linear in the text's length.

A secret is recognised by its value, in each spelling that programs print, or by its place in a URL.
"""

from __future__ import annotations

import base64
import json
import re
from typing import Collection, Iterator, Mapping
from urllib.parse import quote, quote_plus, unquote

from fatsqsh.core.passed_variables import PATHS_AND_INDEXES

MASK = "***"

LOGIN_IN_URL = re.compile(r"(?<=://)[^/\s]+(?=@)")
_QUERY = re.compile(r"(?<=[\w/]\?)[^\s'\"<>]+")
_PERCENT_ESCAPE = re.compile("%[0-9A-F]{2}")
_FIRST_LINE = re.compile(r"[^\r\n]*[\r\n]")
# Masking shorter words everywhere would garble logs. Inside a URL they are still masked.
_SHORTEST_SECRET = 6
# Outside its URL, a query value is masked only if its name suggests a secret or it is as long as a
# token. Otherwise ?ref=master would mask every `master` in the log.
_SECRET_NAME = re.compile(r"token|key|secret|pass|pw|sig|auth|cred|jwt", re.IGNORECASE)
_SHORTEST_TOKEN = 16
_LONGEST_URL = 2048
_LONGEST_LINE = 1 << 16


class Secrets:
    def __init__(self) -> None:
        self._values: set[str] = set()
        self._spellings: set[str] = set()
        self._longest_first: list[str] = []  # since one secret may contain another

    def add(self, secret: str) -> None:
        """Mask `secret`, and each of its lines, wherever it appears."""
        if secret in self._values:
            return
        self._values.add(secret)
        for part in {secret, unquote(secret), *secret.splitlines()}:
            if len(part.strip()) >= _SHORTEST_SECRET:
                self._spellings.update(spellings_of(part.strip()))
        self._longest_first = sorted(self._spellings, key=len, reverse=True)

    def add_from_urls(self, text: str) -> None:
        """Add the logins and tokens of each URL in `text`."""
        for login in LOGIN_IN_URL.findall(text):
            self._add_login(login)
        for query in _QUERY.findall(text):
            for parameter in re.split("[&#,]", query):
                name, _, value = parameter.partition("=")
                if may_be_a_token(name, value):
                    self.add(value or name)

    def add_variables(self, variables: Mapping[str, str], secret_names: Collection[str]) -> None:
        """Add the values of `secret_names`, and the logins and tokens in any variable's URLs."""
        for name, value in variables.items():
            self.add_from_urls(value)
            if name.lower().endswith("_proxy"):  # a proxy URL may have no scheme
                self._add_login(value.split("://", 1)[-1].rpartition("@")[0])
            if name in secret_names and name not in PATHS_AND_INDEXES:
                self.add(value)

    def _add_login(self, login: str) -> None:
        secret = secret_of_login(login)
        self.add(secret)
        if login.endswith(f":{secret}"):  # Basic credentials encode the user with the password
            self.add(login)

    def mask(self, text: str) -> str:
        for spelling in self._longest_first:
            text = text.replace(spelling, MASK)
        return mask_urls(text)

    @property
    def longest(self) -> int:
        return max(map(len, self._longest_first[:1]), default=0)

    def start_of_cut_secret(self, text: str, cut: int) -> int:
        """The start of a multi-line secret that may extend past `cut`. If none, `cut`."""
        for spelling in self._longest_first:
            first_line = _FIRST_LINE.match(spelling)
            if not first_line:
                continue
            start = text.find(first_line[0], max(0, cut - len(spelling) + 1), cut)
            while start >= 0:
                if spelling.startswith(text[start : start + len(spelling)]):
                    return start
                start = text.find(first_line[0], start + 1, cut)
        return cut


class MaskedStream:
    """Masks text that comes in pieces, holding back what the next piece may turn into a secret."""

    def __init__(self, secrets: Secrets) -> None:
        self._secrets = secrets
        self._held = ""

    def feed(self, piece: str) -> str:
        text = self._held + piece
        cut = _start_of_line(text, len(text))
        cut = _start_of_line(text, self._secrets.start_of_cut_secret(text, cut))
        margin = max(self._secrets.longest, _LONGEST_URL)
        if len(text) - cut <= _LONGEST_LINE + 2 * margin:
            self._held = text[cut:]
            return self._secrets.mask(text[:cut])
        # Mask an overlong line before cutting it, so that the cut cannot split a secret.
        text = self._secrets.mask(text)
        self._held = text[-margin:]
        return text[:-margin]

    def finish(self) -> str:
        rest = self._secrets.mask(self._held)
        self._held = ""
        return rest


def _start_of_line(text: str, position: int) -> int:
    return max(text.rfind("\n", 0, position), text.rfind("\r", 0, position)) + 1


def secret_of_login(login: str) -> str:
    """The password in a URL's `user:password`, or the user name if that is a token."""
    user, _, password = login.partition(":")
    if password in ("", "x-oauth-basic"):
        return user
    return password


def spellings_of(secret: str) -> Iterator[str]:
    """Each form in which programs print or store `secret`. Some may come twice."""
    data = secret.encode(errors="surrogateescape")
    yield secret
    # In a URL or a form, where an escape may be written as %2F or as %2f.
    for quoted in (quote(data), quote(data, safe=""), quote_plus(data)):
        yield quoted
        yield _PERCENT_ESCAPE.sub(lambda escape: escape[0].lower(), quoted)
    # In JSON and Python's repr. What bash prints as $'…' is repr's form with \' for a quote.
    yield json.dumps(secret)[1:-1]
    yield json.dumps(secret, ensure_ascii=False)[1:-1]
    yield repr(secret)[1:-1]
    yield repr('"' + secret)[2:-1]
    yield repr(data)[2:-1]
    # As shells quote it, for `set -x` and `export -p`.
    yield secret.replace("'", "'\\''")
    yield secret.replace("'", "'\"'\"'")
    yield re.sub("'+", "'\"\\g<0>\"'", secret)
    yield re.sub(r'[\\"$`]', r"\\\g<0>", secret)
    # In Basic credentials. The bytes before the secret shift its base64 in one of three ways, and
    # the character at each end also depends on the neighbouring bytes, so it is dropped.
    for shift in range(3):
        encoded = base64.b64encode(bytes(shift) + data).decode()
        yield encoded[(4 * shift + 2) // 3 : 4 * (shift + len(data)) // 3]
    yield base64.b64encode(data).decode()


def may_be_a_token(name: str, value: str) -> bool:
    """Whether a parameter of a URL's query looks like a secret."""
    return has_name_of_a_secret(name) or len(value or name) >= _SHORTEST_TOKEN


def has_name_of_a_secret(name: str) -> bool:
    return bool(_SECRET_NAME.search(name))


def mask_urls(text: str) -> str:
    """Mask the login and the query's values of anything that looks like a URL."""
    if "@" in text:
        text = LOGIN_IN_URL.sub(MASK, text)
    if "?" in text:
        text = _QUERY.sub(_mask_query, text)
    return text


def _mask_query(match: re.Match[str]) -> str:
    if not _is_query(match):
        return match[0]
    query = match[0].rstrip(":;,.)")
    punctuation = match[0][len(query) :]  # of the sentence around the URL
    parameters = [_mask_parameter(parameter) for parameter in query.split("&")]
    return "&".join(parameters) + punctuation


def _is_query(match: re.Match[str]) -> bool:
    """Whether the text after a question mark belongs to a URL, and not to a glob like app-?.whl."""
    if "=" in match[0]:
        return True
    start = max(0, match.start() - _LONGEST_URL)
    before = match.string[start : match.start()]
    word = before.rsplit(maxsplit=1)[-1]
    # urllib3's errors give only the path, as in "with url: /app.tar.gz?token".
    return "://" in word or (word.startswith("/") and before.endswith("url: " + word))


def _mask_parameter(parameter: str) -> str:
    name, equals, _ = parameter.partition("=")
    if equals:
        return f"{name}={MASK}"
    return MASK
