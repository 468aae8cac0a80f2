"""Asking the garbage collector for objects, without breaking other threads.

The collector also lists a tuple that `tuple(generator)` is still filling. If that thread goes on while we hold the
tuple, it gets a `SystemError`. So the collector's list is made, read and freed within one call of native code, during
which no other thread runs.
"""

from __future__ import annotations

import gc
from collections.abc import Callable, Iterator
from functools import partial
from itertools import chain, compress, repeat, starmap
from operator import is_, is_not, methodcaller
from typing import Any, cast

Search = Callable[..., list[Any]]  # `gc.get_objects` or `gc.get_referrers`


def ids(search: Search, *args: Any) -> list[int]:
    return list(map(id, _lazily(search, args)))


def objects(search: Search, *args: Any) -> list[Any]:
    """One tuple stands for all that are found, and has their items."""
    found: list[Any] = []
    tuples, rest = (compress(found, map(test, map(type, found), repeat(tuple))) for test in (is_, is_not))
    steps: tuple[Callable[[], object], ...] = (
        partial(found.extend, _lazily(search, args)),
        partial(tuple, chain.from_iterable(map(gc.get_referents, tuples))),
        partial(list, rest),
        found.clear,
    )
    _, items, others, _ = map(methodcaller("__call__"), steps)
    others.append(items)
    return cast("list[Any]", others)


def _lazily(search: Search, args: tuple[Any, ...]) -> Iterator[Any]:
    return chain.from_iterable(starmap(search, [args]))
