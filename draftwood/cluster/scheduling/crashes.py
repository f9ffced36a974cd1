"""Finds the request whose steps crash the ranks, so that it can be failed and the others can go on."""

from collections.abc import Collection, Mapping
from weakref import WeakKeyDictionary

from draftwood.cluster.scheduling.entry import Entry

_SUSPECT_CRASHES, _FATAL_CRASHES = 2, 3
_CLEARING_TOKENS = 16  # A request that gets this much further did not cause the crash.


class CrashHistory:
    """A request that was in two crashed steps runs alone for a while. If it crashes a third, it is to blame."""

    def __init__(self) -> None:
        self._crashes: WeakKeyDictionary[Entry, tuple[int, int]] = WeakKeyDictionary()  # How many, and at what length.

    def count(self, entry: Entry) -> int:
        count, length = self._crashes.get(entry, (0, 0))
        return count if len(entry.sequence.tokens) < length + _CLEARING_TOKENS else 0

    def suspect(self, running: Mapping[int, Entry]) -> Entry | None:
        return next((e for e in running.values() if self.count(e) >= _SUSPECT_CRASHES), None) if self._crashes else None

    def record(self, in_flight: Collection[Entry], running: Mapping[int, Entry]) -> Entry | None:
        """Either step in flight may have crashed. Returns the request that is to blame, if that is known by now."""
        entries = [entry for entry in in_flight if entry.id in running]
        for entry in entries:
            self._crashes[entry] = self.count(entry) + 1, len(entry.sequence.tokens)
        is_alone = len(in_flight) == len(entries) == 1
        return entries[0] if is_alone and self.count(entries[0]) >= _FATAL_CRASHES else None
