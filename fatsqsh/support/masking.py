"""Keeps passwords and query values out of everything that is printed or stored."""

import re
from typing import Any
from urllib.parse import unquote

from fatsqsh.support import context

MASK = "***"

_USERINFO = re.compile(r"(?<=://)[^/\s]+(?=@)")
_QUERY = re.compile(r"(?<=[\w/]\?)[^\s'\"<>]+")
# Masking a shorter word wherever it stands would garble logs. Inside a URL it is still masked.
_SHORTEST_SECRET = 6
_LONGEST_URL = 2048


def hide(secret: str) -> None:
    """Mask `secret` for the rest of this call, also where a program prints it outside a URL."""
    for spelling in (secret, unquote(secret)):
        if len(spelling) >= _SHORTEST_SECRET:
            context.current().secrets.add(spelling)


def hide_passwords(text: str) -> None:
    """Hide the password of each URL in `text`. A user name with no password is a token."""
    for userinfo in _USERINFO.findall(text):
        _, _, password = userinfo.partition(":")
        hide(password or userinfo)


def mask_urls(text: str) -> str:
    return _QUERY.sub(_mask_query, _USERINFO.sub(MASK, text))


def mask(text: str) -> str:
    # The longest go first, since one secret may contain another.
    for secret in sorted(context.current().secrets, key=len, reverse=True):
        text = text.replace(secret, MASK)
    return mask_urls(text)


def mask_json(value: Any) -> Any:
    """A copy of a JSON value, with the URLs in its strings masked."""
    if isinstance(value, dict):
        return {name: mask_json(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [mask_json(item) for item in value]
    if isinstance(value, str):
        return mask_urls(value)
    return value


def _mask_query(match: re.Match[str]) -> str:
    if not _is_query(match):
        return match[0]
    query = match[0].rstrip(":;,.)")
    punctuation = match[0].removeprefix(query)  # of the sentence around the URL
    parameters = [_mask_parameter(parameter) for parameter in query.split("&")]
    return "&".join(parameters) + punctuation


def _is_query(match: re.Match[str]) -> bool:
    """Whether the text after a question mark belongs to a URL, and not to a glob like app-?.whl."""
    if "=" in match[0]:
        return True
    start = max(0, match.start() - _LONGEST_URL)
    before = match.string[start : match.start()]
    # urllib3's errors give only the path, as in "with url: /app.tar.gz?token".
    return re.search(r"(://|url: /)\S*$", before) is not None


def _mask_parameter(parameter: str) -> str:
    name, equals, _ = parameter.partition("=")
    if equals:
        return f"{name}={MASK}"
    return MASK
