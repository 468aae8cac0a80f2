"""Telling the objects that a run has made, which it may change at will, from those that were there before it.

The garbage collector's youngest generation holds all that was made since its last collection. So automatic collections
are off for the length of the run, and the ids of that generation are noted before each of our own.
"""

from __future__ import annotations

import gc
import threading
from typing import Any

_lock = threading.RLock()
_open: list[NewObjects] = []
_collector_was_on = True


class NewObjects:
    """The objects that are made between `open` and `close`. An id stays valid: no older object can come to have it."""

    def __init__(self) -> None:
        self._ids: set[int] = set()

    def open(self) -> None:
        global _collector_was_on
        with _lock:
            _collector_was_on = _collector_was_on if _open else gc.isenabled()
            older: list[object] = []
            _note_young()
            _open.append(self)
            gc.disable()
            if self.holds(older, set()):
                raise NotImplementedError("this Python's collector has no generations")

    def close(self) -> None:
        with _lock:
            if self in _open:
                _open.remove(self)
                if _collector_was_on and not _open:
                    gc.enable()

    def holds(self, value: Any, origin: set[str]) -> bool:
        """`origin`: the kinds of expression that the value may have come from."""
        if id(value) in self._ids:
            return True
        if gc.is_tracked(value):
            _note_young()
        elif origin == {"display"} or self._has_no_older_owner(value, origin):
            self._ids.add(id(value))
        return id(value) in self._ids

    def _has_no_older_owner(self, value: Any, origin: set[str]) -> bool:
        """For an array, or a dictionary of plain values. Whatever holds a dictionary is known to the collector."""
        if type(value) is not dict and not (origin and origin <= {"call", "computed"}):
            return False
        owners = gc.get_referrers(value)
        _note_young()
        return all(id(owner) in self._ids for owner in owners)


def _note_young() -> None:
    with _lock:
        young = list(map(id, gc.get_objects(0))) if _open else []
        gc.collect(0)
        for each in _open:
            each._ids.update(young)
