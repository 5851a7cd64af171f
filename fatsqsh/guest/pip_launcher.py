"""Runs pip with two patches. This is a script for the job's Python, and cannot import fatsqsh.

To build a source package, pip starts another pip with the index URLs as arguments, which every user
of the node can see. The first patch moves the URLs to the environment, and has that
pip report the build requirements that it installs.

pip reports a missing package when an index is down or refuses it. The second patch prints why.
"""

from __future__ import annotations

import logging
import os
import runpy
import subprocess
import sys
from typing import Any

BUILD_REPORTS_VARIABLE = "FATSQSH_BUILD_REPORTS"  # a directory, if the step records its builds

_VARIABLES = {
    "-i": "PIP_INDEX_URL",
    "--index-url": "PIP_INDEX_URL",
    "--extra-index-url": "PIP_EXTRA_INDEX_URL",
    "--find-links": "PIP_FIND_LINKS",
    "--proxy": "PIP_PROXY",
}
_LISTS = ("PIP_EXTRA_INDEX_URL", "PIP_FIND_LINKS")
_ERROR_STATUSES = (401, 403, 407, 408, 429, *range(500, 600))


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


def _with_report(arguments: list[str]) -> list[str]:
    """The requirements go to N.txt, and pip's report of them to N.json."""
    directory = os.environ.get(BUILD_REPORTS_VARIABLE)
    if not directory or "--" not in arguments:
        return arguments
    end = arguments.index("--")
    stem = os.path.join(directory, str(len(os.listdir(directory))))
    with open(f"{stem}.txt", "w", encoding="utf-8") as file:
        file.write("\n".join(sorted(arguments[end + 1 :])))
    return [*arguments[:end], f"--report={stem}.json", *arguments[end:]]


def _patch_children() -> None:
    start = subprocess.Popen.__init__

    def start_without_urls(self: Any, args: Any, *more: Any, **options: Any) -> None:
        if isinstance(args, list) and "install" in args and "--prefix" in args:
            options["env"] = dict(options.get("env") or os.environ)
            args = _with_report(move_urls([str(word) for word in args], options["env"]))
        start(self, args, *more, **options)

    subprocess.Popen.__init__ = start_without_urls  # type: ignore[method-assign]


def _watch_servers() -> set[str]:
    """Returns a set that collects HTTP and connection errors while pip runs."""
    import http.client  # the guest imports this module too, and has no use for it

    answers = set()
    get_response = http.client.HTTPConnection.getresponse

    def get_and_watch(self: http.client.HTTPConnection) -> http.client.HTTPResponse:
        response = get_response(self)
        if response.status in _ERROR_STATUSES:
            answers.add(f"HTTP error {response.status} {response.reason} from {self.host}")
        return response

    def keep_connection_error(record: logging.LogRecord) -> bool:
        if "connection error" in record.getMessage():
            answers.add(record.getMessage())
        return True

    http.client.HTTPConnection.getresponse = get_and_watch  # type: ignore[method-assign]
    # pip mentions an index that it cannot reach only in a debug message.
    index_log = logging.getLogger("pip._internal.index.collector")
    index_log.setLevel(logging.DEBUG)
    index_log.addFilter(keep_connection_error)
    return answers


def main() -> None:
    _patch_children()
    answers = _watch_servers()
    try:
        runpy.run_module("pip", run_name="__main__", alter_sys=True)
    except SystemExit as end:
        if end.code:
            print("\n".join(sorted(answers)), file=sys.stderr)
        raise


if __name__ == "__main__":
    main()
