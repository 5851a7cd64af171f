"""Runs pip, with three changes. It is a script for the job's Python, and imports nothing of ours.

To build a source package, pip starts another pip with the indexes as arguments, which every user of
the node can see. Here they go in the environment.

pip takes an index that refuses it, or is down, for one that lacks the package. Here it says which.

Before 24.2, pip works out some things again for each package. Here it remembers them.
"""

from __future__ import annotations

import gc
import http.client
import os
import re
import runpy
import subprocess
import sys
from contextlib import suppress
from typing import Any, Callable, TypeVar

T = TypeVar("T")

_VARIABLES = {
    "-i": "PIP_INDEX_URL",
    "--index-url": "PIP_INDEX_URL",
    "--extra-index-url": "PIP_EXTRA_INDEX_URL",
    "--find-links": "PIP_FIND_LINKS",
    "--proxy": "PIP_PROXY",
}
_LISTS = ("PIP_EXTRA_INDEX_URL", "PIP_FIND_LINKS")
_OBJECTS_BETWEEN_COLLECTIONS = 50_000
_DOWNLOAD_CHUNK_SIZE = 1 << 18  # as in later releases. The old ones read 10 KiB at a time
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


def _spare_repeated_work() -> None:
    """Only old releases are touched, whose insides will not change any more."""
    import pip

    release = tuple(map(int, re.findall(r"\d+", pip.__version__)[:2]))
    if not (22, 0) <= release < (24, 2):
        return
    from pip._internal.network import download
    from pip._internal.utils import compatibility_tags
    from pip._vendor.packaging import requirements, specifiers

    compatibility_tags.get_supported = _remembering(compatibility_tags.get_supported)
    vars(download)["CONTENT_CHUNK_SIZE"] = _DOWNLOAD_CHUNK_SIZE
    _remember_satisfied_requirements()
    if sys.version_info >= (3, 11):  # there pip finds a package by parsing the metadata of all
        _remember_names()
    if release < (24, 1):  # which brought another parser
        grammar = vars(requirements)["REQUIREMENT"]
        grammar.parseString = _remembering(grammar.parseString)
        vars(specifiers)["parse"] = _remembering(vars(specifiers)["parse"])


def _remembering(function: Callable[..., T]) -> Callable[..., T]:
    answers: dict[str, T] = {}

    def answer(*arguments: object, **keywords: object) -> T:
        question = repr((arguments, keywords))
        if question not in answers:
            answers[question] = function(*arguments, **keywords)
        return answers[question]

    return answer


def _remember_satisfied_requirements() -> None:
    """After each package, the resolver checks all that it has chosen so far."""
    from pip._internal.resolution.resolvelib.provider import PipProvider

    # By id, as requirements cannot be compared. An answer holds both, so that no id is used again.
    answers: dict[tuple[int, int], tuple[bool, object, object]] = {}

    def is_satisfied_by(self: object, requirement: Any, candidate: Any) -> bool:
        question = (id(requirement), id(candidate))
        if question not in answers:
            answers[question] = (requirement.is_satisfied_by(candidate), requirement, candidate)
        return answers[question][0]

    PipProvider.is_satisfied_by = is_satisfied_by  # type: ignore[method-assign]


def _remember_names() -> None:
    from importlib.metadata import Distribution

    parse_name = vars(Distribution)["name"].fget
    names: dict[str | None, str] = {}  # by the text of the metadata

    def name(self: Distribution) -> str:
        text = self.read_text("METADATA")
        if not text or text not in names:
            names[text] = parse_name(self)
        return names[text]

    Distribution.name = property(name)  # type: ignore[assignment,method-assign]


def main() -> None:
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    with suppress(ImportError, AttributeError):
        _spare_repeated_work()
    _hide_urls_from_children()
    answers = _watch_servers()
    try:
        runpy.run_module("pip", run_name="__main__", alter_sys=True)
    except SystemExit as end:
        if end.code:
            print("\n".join(sorted(answers)), file=sys.stderr)
        raise
    finally:
        gc.freeze()  # or Python would go through all of pip's objects as it exits


if __name__ == "__main__":
    main()
