"""Asks what the URLs of a step's requirements name now."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from fatsqsh.model.request import Request


class Unanswered(Exception):
    """The message names the URL, and why this host cannot tell what it names."""


def remote_versions(
    urls: Sequence[str], request: Request, env: Mapping[str, str]
) -> dict[str, str]:
    """For each URL, without its secrets, text that changes whenever its content does."""
    for url in urls:
        raise Unanswered(f"{url} is an unpinned URL or branch")
    return {}
