"""Reads from a program's output whether it failed for the network's sake.

pip, uv, apt, git and curl use one status for most failures.
"""

from __future__ import annotations

import re
from enum import Enum

# The text before an HTTP status in the messages of pip, uv, apt, git and curl.
_STATUS = r"(HTTP( error|/[\d.]+)?:?|error:?|status( code)?:?|response\.\.\.)\s+\(?"


class NetworkFault(Enum):
    """Why a program could not download. The value ends the error's message."""

    UNAVAILABLE = "a server or the network was unavailable"
    REFUSED = "a server refused this caller; check the login and the certificates"


_PATTERNS = {
    NetworkFault.UNAVAILABLE: re.compile(
        rf"{_STATUS}(408|429|5\d\d)\b|Too Many Requests|Service Unavailable|Bad Gateway"
        r"|Gateway Time-?out|Internal Server Error|too many \d+ error responses"
        r"|Temporary failure (in name resolution|resolving)|Could not resolve|dns error"
        r"|Name or service not known|Network is unreachable|No route to host"
        r"|Connection (refused|reset|broken|aborted|timed out|closed)|(Read|operation) timed out"
        r"|(Failed|Could not|Couldn't|Unable) (to )?connect|IncompleteRead|Remote ?Disconnected",
        re.IGNORECASE,
    ),
    NetworkFault.REFUSED: re.compile(
        rf"{_STATUS}40[137]\b|40[13]\s+(Unauthorized|Forbidden|Client Error)"
        r"|Authentication (failed|required)|could not read (Username|Password)"
        r"|Permission denied \(publickey|CERTIFICATE_VERIFY_FAILED|invalid peer certificate"
        r"|certificate (problem|verification failed)",
        re.IGNORECASE,
    ),
}


def network_faults_in(output: str) -> set[NetworkFault]:
    return {fault for fault, pattern in _PATTERNS.items() if pattern.search(output)}


def main_network_fault_in(output: str) -> NetworkFault | None:
    faults = network_faults_in(output)
    return next((fault for fault in NetworkFault if fault in faults), None)
