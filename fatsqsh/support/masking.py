"""Keeps passwords and query values out of everything that is printed or stored."""

import re
from typing import Any
from urllib.parse import unquote

from fatsqsh.support import context

MASK = "***"

_USERINFO = re.compile(r"(?<=://)[^/\s]+(?=@)")
_QUERY = re.compile(r"(?<=[\w/]\?)[^\s'\"<>]+")
# Masking a shorter word wherever it stands would garble logs. Inside a URL it is masked all the same.
_SHORTEST_SECRET = 6


def hide(secret: str) -> None:
    """Mask `secret` from now on, also where a program prints it outside a URL."""
    context.current().secrets.update(
        form for form in (secret, unquote(secret)) if len(form) >= _SHORTEST_SECRET
    )


def hide_passwords(text: str) -> None:
    """Hide the password of each URL in `text`, or its user name where that is all there is: then it is a token."""
    for userinfo in _USERINFO.findall(text):
        hide(userinfo.partition(":")[2] or userinfo)


def mask_urls(text: str) -> str:
    return _QUERY.sub(_mask_query, _USERINFO.sub(MASK, text))


def mask(text: str) -> str:
    for secret in sorted(context.current().secrets, key=len, reverse=True):
        text = text.replace(secret, MASK)
    return mask_urls(text)


def mask_json(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: mask_json(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [mask_json(item) for item in value]
    return mask_urls(value) if isinstance(value, str) else value


def _mask_query(match: re.Match[str]) -> str:
    before = match.string[max(0, match.start() - 2048) : match.start()]
    if "=" not in match[0] and not re.search(r"(://|url: /)\S*$", before):
        return match[0]  # a glob such as app-?.whl
    query = match[0].rstrip(":;,.)")
    masked = (
        f"{part.partition('=')[0]}={MASK}" if "=" in part else MASK for part in query.split("&")
    )
    return "&".join(masked) + match[0][len(query) :]
