"""Tells from a failed program's output whether the network, not the recipe, was at fault.

Exit statuses do not say: pip, uv, apt, git and curl use the same one for most failures.
"""

from __future__ import annotations

import re
from enum import Enum


class Trouble(Enum):
    """The value completes a sentence about the failure."""

    UNAVAILABLE = "a server or the network was unavailable"
    REFUSED = "a server refused this caller; check the login and the certificates"


# What stands before an HTTP status in those programs' messages.
_STATUS = r"(HTTP( error|/[\d.]+)?:?|error:?|status( code)?:?|response\.\.\.)\s+\(?"
_PATTERNS = {
    Trouble.UNAVAILABLE: re.compile(
        rf"{_STATUS}(408|429|5\d\d)\b|Too Many Requests|Service Unavailable|Bad Gateway"
        r"|Gateway Time-?out|Internal Server Error|too many \d+ error responses"
        r"|Temporary failure (in name resolution|resolving)|Could not resolve|dns error"
        r"|Name or service not known|Network is unreachable|No route to host"
        r"|Connection (refused|reset|broken|aborted|timed out|closed)|(Read|operation) timed out"
        r"|(Failed|Could not|Couldn't|Unable) (to )?connect|IncompleteRead|Remote ?Disconnected",
        re.IGNORECASE,
    ),
    Trouble.REFUSED: re.compile(
        rf"{_STATUS}40[137]\b|40[13]\s+(Unauthorized|Forbidden|Client Error)"
        r"|Authentication (failed|required)|could not read (Username|Password)"
        r"|Permission denied \(publickey|CERTIFICATE_VERIFY_FAILED|invalid peer certificate"
        r"|certificate (problem|verification failed)",
        re.IGNORECASE,
    ),
}


def troubles_in(output: str) -> set[Trouble]:
    return {trouble for trouble, pattern in _PATTERNS.items() if pattern.search(output)}
