"""What a decorated function can reach by name: its arguments, `self`, its closure and its globals.

Watching module calls finds the models. This finds what changes without such a call: a teacher that follows the
student, a buffer on `self`, a model inside a compiled function, a loader that the function reads from.
"""

from __future__ import annotations

import inspect
import weakref
from collections.abc import Iterator, Sequence
from itertools import islice
from types import FunctionType
from typing import Any

from torch.nn import Module

from cudnn_guard import torch_private
from cudnn_guard.recovery import trees
from cudnn_guard.recovery.inventory import Inventory, alive, is_due, read

_MAX_VALUES = 512
_SEQUENCE_ITERATORS: tuple[type, ...] = (type(iter([])), type(iter(())))


class Bystanders:
    """The reachable modules that were not part of any model call last time."""

    def __init__(self) -> None:
        self._inventory: Inventory | None = None
        self._given: list[int] = []
        self._calls = 0
        self.called: list[weakref.ref[Module]] = []

    def find(self, function: Any, roots: Sequence[Any]) -> Inventory | None:
        self._calls += 1
        given = [id(root) for root in roots if isinstance(root, Module) or root is roots[0]]
        if is_due(self._calls) or given != self._given:
            covered = {id(module) for model in alive(self.called) for module in model.modules()}
            found = (m for value in reachable(function, roots) if isinstance(value, Module) for m in value.modules())
            modules = list({id(module): module for module in found if id(module) not in covered}.values())
            self._inventory, self._given = Inventory(modules) if modules else None, given
            self.called = []
        return self._inventory

    def note(self, model: weakref.ref[Module]) -> None:
        if len(self.called) < _MAX_VALUES and not any(known is model for known in self.called):
            self.called.append(model)


def reachable(function: Any, roots: Sequence[Any]) -> Iterator[Any]:
    return islice(_walk([function, *roots], 3), _MAX_VALUES)


def reads_batches(function: Any, roots: Sequence[Any]) -> bool:
    """Whether it calls `next` and names an iterator of data, which no rollback can rewind."""
    plain = _plain(function)
    names = plain.__code__.co_names if isinstance(plain, FunctionType) else ()
    attributes = (value for root in roots for name, value in getattr(root, "__dict__", {}).items() if name in names)
    return "next" in names and any(map(_is_data, (*roots, *_named_by(plain), *attributes)))


def _walk(values: list[Any], depth: int) -> Iterator[Any]:
    yield from values
    if depth:
        plain = map(_plain, values)
        inner = (_named_by(v) if isinstance(v, FunctionType) else (trees.branches(v) or {}).values() for v in plain)
        found = (value for group in inner for value in group if not isinstance(value, trees.SCALARS))
        yield from _walk(list(islice(found, _MAX_VALUES)), depth - 1)


def _plain(value: Any) -> Any:
    function = getattr(value, "__func__", value) if inspect.ismethod(value) else value
    return inspect.unwrap(function) if isinstance(function, FunctionType) else function


def _named_by(function: Any) -> list[Any]:
    if not isinstance(function, FunctionType):
        return []
    named = (function.__globals__.get(name) for name in function.__code__.co_names)
    return [*map(read, function.__closure__ or ()), *named]


def _is_data(value: Any) -> bool:
    if isinstance(value, _SEQUENCE_ITERATORS):
        return bool(trees.tensors(value.__reduce__()[1][0][:1]))
    return isinstance(value, torch_private.LoaderIterator)
