"""Telling the objects that a run has made, which it may change at will, from those that were there before it.

The garbage collector's youngest generation holds all that was made since its last collection. So automatic collections
are off for the length of the run, and the ids of that generation are noted before each of our own.
"""

from __future__ import annotations

import gc
import threading
from typing import Any

from cudnn_guard.state import heap

_OWN_FROZEN = 2**12  # Python 3.12 freezes a few objects by itself


class _Collector:
    """The process's garbage collector, as the open runs share it."""

    def __init__(self) -> None:
        self.lock, self.runs, self.was_on = threading.RLock(), list[set[int]](), True

    def note_young(self) -> None:
        with self.lock:
            young = heap.ids(gc.get_objects, 0) if self.runs else []
            gc.collect(0)
            for ids in self.runs:
                ids.update(young)


_collector = _Collector()


class NewObjects:
    """The objects that are made between `open` and `close`. An id stays valid: no older object can come to have it."""

    def __init__(self) -> None:
        self._ids: set[int] = set()

    def open(self) -> None:
        with _collector.lock:
            _collector.was_on = _collector.was_on if _collector.runs else gc.isenabled()
            older: list[object] = []
            _collector.note_young()
            _collector.runs.append(self._ids)
            gc.disable()
            if self.holds(older, set()):
                raise NotImplementedError("this Python's collector has no generations")

    def close(self) -> None:
        with _collector.lock:
            before, _collector.runs = _collector.runs, [ids for ids in _collector.runs if ids is not self._ids]
            if _collector.was_on and before and not _collector.runs:
                gc.enable()

    def holds(self, value: Any, origin: set[str]) -> bool:
        """Whether it is new. `origin`: the kinds of expression that it may have come from."""
        if id(value) in self._ids:
            return True
        if gc.is_tracked(value):
            _collector.note_young()
        elif origin == {"display"} or self._has_no_older_owner(value, origin):
            self._ids.add(id(value))
        return id(value) in self._ids

    def _has_no_older_owner(self, value: Any, origin: set[str]) -> bool:
        """Whether only new objects hold an array or a plain dictionary. The collector does not show frozen ones."""
        if type(value) is not dict and not (origin and origin <= {"call", "computed"}):
            return False
        owners = heap.ids(gc.get_referrers, value)
        _collector.note_young()
        return self._ids.issuperset(owners) and gc.get_freeze_count() < _OWN_FROZEN
