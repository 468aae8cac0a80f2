"""Tables that end with their keys, or stay small."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from functools import partial
from operator import attrgetter, methodcaller
from typing import Any, Generic, TypeVar

K = TypeVar("K")
V = TypeVar("V")

_DEREFERENCE, _ENTRIES = weakref.ref.__call__, attrgetter("entries")
_finalizers: dict[object, weakref.ref[object]] = {}


class WeakIdDict(Generic[V]):
    """A `WeakKeyDictionary` that compares its keys by identity: tensors and some modules compare by value."""

    def __init__(self) -> None:
        self.entries: dict[int, tuple[weakref.ref[object], V]] = {}

    def get(self, owner: object) -> V | None:
        entry = self.entries.get(id(owner))
        return entry[1] if entry is not None and entry[0]() is owner else None

    def put(self, owner: object, value: V) -> V:
        # The callback is all in C, since Python ignores a Ctrl-C that strikes in one. It makes no cycle either: Python
        # 3.10 crashes if it collects a dropped table's references while their owner is being freed.
        tables = filter(None, map(_DEREFERENCE, [weakref.ref(self)]))
        forget = partial(next, map(methodcaller("pop", id(owner), None), map(_ENTRIES, tables)))
        self.entries[id(owner)] = weakref.ref(owner, forget), value
        return value

    def setdefault(self, owner: object, make: Callable[[], V]) -> V:
        entry = self.entries.get(id(owner))
        return entry[1] if entry is not None and entry[0]() is owner else self.put(owner, make())

    def owners(self) -> list[Any]:
        return [owner for ref, _ in list(self.entries.values()) if (owner := ref()) is not None]


def when_gone(owner: object, function: Callable[[], object]) -> None:
    """As `weakref.finalize`, for a built-in function. No Python code runs, in which a Ctrl-C would be ignored."""
    key = object()
    calls = map(methodcaller("__call__"), [partial(_finalizers.pop, key, None), function])
    _finalizers[key] = weakref.ref(owner, partial(next, map(list, [calls])))


def put_bounded(table: dict[K, V], key: K, value: V, limit: int = 512) -> V:
    """Put a value in a table. Shapes may change at every step, so the oldest entries make room, a few at a time."""
    table[key] = value
    if len(table) > limit:
        for oldest in list(table)[: 1 + limit // 16]:
            table.pop(oldest, None)
    return value
