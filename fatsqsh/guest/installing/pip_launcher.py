"""Runs pip, with two changes. It is a script for the job's Python, and imports nothing of ours.

To build a source package, pip starts another pip with the indexes as arguments, which every user of
the node can see. Here they go in the environment.

pip takes an index that refuses it, or is down, for one that lacks the package. Here it says which.
"""

from __future__ import annotations

import http.client
import os
import runpy
import subprocess
import sys
from typing import Any

_VARIABLES = {
    "-i": "PIP_INDEX_URL",
    "--index-url": "PIP_INDEX_URL",
    "--extra-index-url": "PIP_EXTRA_INDEX_URL",
    "--find-links": "PIP_FIND_LINKS",
    "--proxy": "PIP_PROXY",
}
_LISTS = ("PIP_EXTRA_INDEX_URL", "PIP_FIND_LINKS")
_TROUBLE = (401, 403, 407, 408, 429, *range(500, 600))


def move_urls(arguments: list[str], env: dict[str, str]) -> list[str]:
    """Take the URLs that pip gives another pip out of `arguments`, and put them in `env`."""
    kept: list[str] = []
    for word in arguments:
        variable = _VARIABLES.get(kept[-1]) if kept else None
        if variable is None or not word.startswith(("http://", "https://")):
            kept.append(word)
            continue
        kept.pop()
        earlier = env.get(variable, "").split() if variable in _LISTS else []
        env[variable] = " ".join(dict.fromkeys([*earlier, word]))
    return kept


def _hide_urls_from_children() -> None:
    start = subprocess.Popen.__init__

    def start_discreetly(self: Any, args: Any, *more: Any, **options: Any) -> None:
        if isinstance(args, list) and "install" in args and "--prefix" in args:
            options["env"] = dict(options.get("env") or os.environ)
            args = move_urls([str(word) for word in args], options["env"])
        start(self, args, *more, **options)

    subprocess.Popen.__init__ = start_discreetly  # type: ignore[method-assign]


def _watch_servers() -> set[str]:
    """A set that fills with what servers answer, where that is trouble."""
    answers = set()
    get_response = http.client.HTTPConnection.getresponse

    def get_and_watch(self: http.client.HTTPConnection) -> http.client.HTTPResponse:
        response = get_response(self)
        if response.status in _TROUBLE:
            answers.add(f"HTTP error {response.status} {response.reason} from {self.host}")
        return response

    http.client.HTTPConnection.getresponse = get_and_watch  # type: ignore[method-assign]
    return answers


def main() -> None:
    _hide_urls_from_children()
    answers = _watch_servers()
    try:
        runpy.run_module("pip", run_name="__main__", alter_sys=True)
    except SystemExit as end:
        if end.code:
            print("\n".join(sorted(answers)), file=sys.stderr)
        raise


if __name__ == "__main__":
    main()
