"""A step's layer: found in the cache, or else built once for all who want it, and published."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping
from contextlib import AbstractContextManager
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace

from fatsqsh.bake.layer_key import LayerKey, describe_changes, project_identity
from fatsqsh.bake.stack import Layer, Stack
from fatsqsh.cache.claim import Claim, one_at_a_time
from fatsqsh.cache.entry import Entry
from fatsqsh.cache.layers import Layers, recent_layers
from fatsqsh.cache.marks import use
from fatsqsh.cache.publish import publish, staging
from fatsqsh.core import report
from fatsqsh.core.causes import Cause
from fatsqsh.core.errors import Failure
from fatsqsh.core.files import unique
from fatsqsh.core.manifest import Stamp
from fatsqsh.core.request import digest
from fatsqsh.sources.remote_versions import Unanswered


class NewLayer(NamedTuple):
    changes: Path  # to be packed
    stamp: Stamp


class SharedLayer(ABC):
    def __init__(
        self,
        stack: Stack,
        step_name: str,
        key: LayerKey,
        versions: Mapping[str, str],
        max_age: float,
    ) -> None:
        """`versions` are those of the step's URLs that went into `key`."""
        self.stack = stack
        self.runner = stack.runner
        self.step_name = step_name
        self.key = key
        self._versions = versions
        self._project = project_identity(self.runner.request, self.runner.plan)
        self._cached = Layers(stack.cache, key.key, max_age, self.runner.request.settings.refresh)

    @abstractmethod
    def made(self, claim: Claim) -> AbstractContextManager[NewLayer]:
        """Perform the step, and search what it wrote for secrets."""

    @abstractmethod
    def ask_urls(self) -> Mapping[str, str]:
        """The versions that the step's URLs have now. Raises Unanswered."""

    def objection_to(self, entry: Entry) -> str:
        """Why a layer is of no use although it has the right key."""
        return ""

    def find_or_build(self) -> Layer | None:
        """None if it is not cached, and the stack builds no layers."""
        layer = self._find()
        if layer or not self.stack.builds_layers:
            return layer
        return one_at_a_time(self.stack.cache, self._cached.claim_name, self._find, self._build)

    def _find(self) -> Layer | None:
        entry = self._cached.newest(self._is_usable)
        if entry is None:
            return None
        report.note(f"reusing the layer of {self.step_name}")
        return Layer(self.step_name, entry, reused=True)

    def _is_usable(self, entry: Entry) -> bool:
        layer = Layer(self.step_name, entry, reused=True)
        return not self.objection_to(entry) and self.stack.may_hold(layer)

    def _build(self, claim: Claim) -> Layer:
        if why := self._rebuild_reason():
            report.note(f"{self.step_name} runs again: {why}")
        with self.made(claim) as made:
            entry = self._publish(made, claim)
        return Layer(self.step_name, entry, reused=entry.stamp.is_empty)

    def _publish(self, made: NewLayer, claim: Claim) -> Entry:
        key = self.key.key
        stamp = replace(
            made.stamp,
            inputs=self.key.parts,
            install_options=self.key.install_options or None,
            project=self._project,
            key=self.runner.request.key,
        )
        if not self._urls_are_unchanged():  # then no later build may find this layer
            key = digest(unique())
            stamp = replace(stamp, install_options=None)
        slot = self.stack.cache.new_layer(key, self.key.name_prefix)
        with staging(claim) as staged, report.step("pack dependencies"):
            staged.require_ours()
            with staged.syncing():
                self.stack.pack(made.changes, staged.path)
                checksum = staged.hash_packed()
            staged.seal(slot, stamp, checksum)
            publish(staged, slot)
        entry = use(self.stack.cache, slot)
        if entry is None:
            message = f"the layer under {slot.path} was removed during the build; try again"
            raise Failure(Cause.CHANGED, message)
        return entry

    def _urls_are_unchanged(self) -> bool:
        try:
            return self.ask_urls() == self._versions
        except Unanswered:
            return False

    def _rebuild_reason(self) -> str:
        """Explain the rebuild by comparing with this project's most similar layer, if any."""
        recent = recent_layers(self.stack.cache, self.key.step_identity)
        earlier = [entry for entry in recent if entry.stamp.project == self._project]
        changes = [self.key.changes_since(entry.stamp.inputs or {}) for entry in earlier]
        if not changes:
            return ""
        if self.runner.request.settings.refresh:
            return "asked for with --refresh"
        fewest = min(changes, key=len)
        if fewest:
            return describe_changes(fewest)
        for objection in filter(None, map(self.objection_to, earlier)):
            return objection
        if self._cached.has_expired:
            return "its layer is older than --deps-max-age"
        return ""
