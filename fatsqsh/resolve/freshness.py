"""What a caller that may have to wait sees in the cache, each time that it looks."""

from __future__ import annotations

from fatsqsh.cache import failures
from fatsqsh.cache.entry import Entry
from fatsqsh.cache.layout import Cache
from fatsqsh.cache.marks import find
from fatsqsh.guest.errors import Cause
from fatsqsh.model.request import Request
from fatsqsh.sources import change_since
from fatsqsh.support import report
from fatsqsh.support.errors import Failure
from fatsqsh.support.units import show_duration


class FreshnessCheck:
    def __init__(self, request: Request, cache: Cache) -> None:
        self.request = request
        self.cache = cache
        self.outdated: Entry | None = None  # the image that a build would replace
        self._first_look = True
        self._dismissed_failure: str | None = None

    def look(self) -> Entry | None:
        """An image that may be served. Raises a failure that is remembered."""
        try:
            if entry := self._current_image():
                return entry
            self._raise_remembered_failure()
            return None
        finally:
            self._first_look = False

    def _current_image(self) -> Entry | None:
        entry = find(self.cache, self.request.key, self.request.settings.layered)
        if not entry or (self.outdated and entry.id == self.outdated.id):
            return None
        is_refreshed = self.request.settings.refresh and self._first_look
        if not is_refreshed:
            change = change_since(self.request, entry.stamp.validators)
            if not change:
                return entry
            report.note(f"{change} since {entry.path.name} was built")
        self.outdated = entry
        return None

    def _raise_remembered_failure(self) -> None:
        record = failures.recall(self.cache, self.request.key)
        if not record or record.id == self._dismissed_failure:
            return
        self._dismissed_failure = record.id
        settings = self.request.settings
        age = self.cache.now() - (record.time or 0)
        # One that appeared while we waited is fresh, whatever the clocks say.
        is_expired = self._first_look and (settings.refresh or age >= settings.retry_after)
        if is_expired or not settings.retry_after or not record.is_for(self.request):
            return
        if change_since(self.request, record.validators):
            return
        failure = Failure(
            Cause.REMEMBERED,
            f"this build failed {show_duration(age)} ago: {record.reason}. It is tried again after "
            f"--retry-after ({show_duration(settings.retry_after)}), or now with --refresh",
            record.output,
        )
        failure.log = record.log
        raise failure
