"""A request's Dockerfile: what a builder needs of it, and what counts in the key."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from fatsqsh.core.masking import has_name_of_a_secret, mask_urls
from fatsqsh.core.records import JsonObject
from fatsqsh.core.references import BaseImage
from fatsqsh.core.variables import Variable

FILES_NOTE = " # files "  # between an instruction and the hash of its files


class KeyedInstruction(NamedTuple):
    line: int  # it does not count, so that a new comment costs no build
    text: str  # with a hash of the files that it takes from the context, if any


class Dockerfile(NamedTuple):
    name: str  # for messages: its path, from the context if it lies there
    text: str
    target: str
    build_args: Mapping[str, str]  # those that it declares
    proxies: Mapping[str, str]  # build arguments that every RUN gets, and that count in no key
    instructions: Sequence[KeyedInstruction]
    # The images that the stages need besides the request's base, by their names in the file.
    other_images: Mapping[str, BaseImage]
    urls: Sequence[str]  # of ADD, as requirement lines
    has_workdir: bool
    context_is_source: bool  # the recipe on top reads the source, and so gets the whole context

    @property
    def tokens(self) -> list[str]:
        """The values of the build arguments that are named like secrets."""
        return [value for name, value in self.build_args.items() if has_name_of_a_secret(name)]

    @property
    def all_text(self) -> str:
        return " ".join([self.text, *self.build_args.values(), *self.proxies.values()])

    @property
    def may_hold_a_login(self) -> bool:
        return any(self.tokens) or mask_urls(self.all_text) != self.all_text

    def keyed(self) -> JsonObject:
        table: JsonObject = {"instructions": [one.text for one in self.instructions]}
        if self.target:
            table["target"] = self.target
        for name, image in self.other_images.items():
            table[f"FROM {name}"] = image.identity()
        for name, value in self.build_args.items():
            table[f"ARG {name}"] = value
        return table

    def shown(self) -> JsonObject:
        """`keyed`, as a manifest may show it."""
        table: JsonObject = {"path": self.name, **self.keyed()}
        for name, value in self.build_args.items():
            if value in self.tokens or mask_urls(value) != value:
                table[f"ARG {name}"] = Variable(name, value, value, value in self.tokens).shown
        return table
