"""Shallow copies of lists, dictionaries and attributes, which keep no large tensor alive."""

from __future__ import annotations

import operator
from collections import OrderedDict, deque
from types import GetSetDescriptorType, MemberDescriptorType, ModuleType
from typing import Any

from torch import Tensor

from cudnn_guard.state import trees
from cudnn_guard.state.tensors import WeakTensor

ABSENT: Any = object()
GONE: Any = object()  # in the place of a tensor that the program has dropped
CONTAINERS = (list, dict, deque, set)
MAX_ITEMS = 1024  # a larger table is a vocabulary or the like
_MAX_HELD_BYTES = 2**14


class SavedContainer:
    """A container, and what it held when it was read. It is restored whole, since a cache is no use without its key."""

    __slots__ = ("holder", "saved")

    def __init__(self, holder: Any, saved: dict[Any, Any]) -> None:
        self.holder, self.saved = holder, saved

    @classmethod
    def of(cls, holder: Any, weakly: bool = True) -> SavedContainer:
        items = read(holder)
        return cls(holder, {key: held(value) for key, value in items.items()} if weakly else items)

    def then(self) -> dict[Any, Any]:
        """What it held, with `GONE` for what is no more."""
        now = read(self.holder)
        return {key: _resolved(value, now.get(key, ABSENT)) for key, value in self.saved.items()}

    def changes(self) -> dict[Any, Any]:
        """The new values by key; `ABSENT` for what was removed."""
        now, then = read(self.holder), self.then()
        pairs = ((key, then.get(key, ABSENT), now.get(key, ABSENT)) for key in {**then, **now})
        return {key: new for key, old, new in pairs if not _same(old, new)}

    def lost_keys(self) -> list[Any]:
        return [key for key, value in self.then().items() if value is GONE]

    def restore(self, but: frozenset[str] = frozenset()) -> None:
        """A value that is `GONE` stays as it is now."""
        holder, now = self.holder, read(self.holder)
        if len(now) == len(self.saved) and all(map(operator.is_, (*now, *now.values()), _flat(self.saved))):
            return
        then = {key: now.get(key) if value is GONE else value for key, value in self.then().items()}
        then.update((key, now[key]) for key in but if key in now)
        if isinstance(holder, dict):
            plain: Any = OrderedDict if isinstance(holder, OrderedDict) else dict  # a subclass may forbid removal
            for key in now if list(now)[: len(then)] != list(then) else now.keys() - then.keys():
                plain.pop(holder, key)
            for key, value in then.items():
                plain.__setitem__(holder, key, value)
        else:
            holder.clear()
            (holder.update if isinstance(holder, set) else holder.extend)(then.values())


def read(holder: Any) -> dict[Any, Any]:
    return dict(dict.items(holder)) if isinstance(holder, dict) else dict(enumerate(holder))


def held(value: Any) -> Any:
    """The value, or a weak reference where holding it would raise the program's peak."""
    if isinstance(value, Tensor):
        is_small = value.grad_fn is None and value.numel() * value.itemsize <= _MAX_HELD_BYTES
        return value if is_small else WeakTensor(value)
    return _WeakTuple(value) if isinstance(value, tuple) and trees.tensors(value) else value


class _WeakTuple:
    """A tuple whose tensors are held weakly."""

    __slots__ = ("items", "kind")

    def __init__(self, value: tuple[Any, ...]) -> None:
        self.kind, self.items = type(value), [held(item) for item in value]


def _resolved(saved: Any, now: Any) -> Any:
    if isinstance(saved, _WeakTuple):
        others = now if isinstance(now, tuple) and len(now) == len(saved.items) else [ABSENT] * len(saved.items)
        items = list(map(_resolved, saved.items, others))
        if any(item is GONE for item in items):
            return GONE
        return now if all(map(operator.is_, items, others)) else tuple.__new__(saved.kind, items)
    if type(saved) is not WeakTensor:
        return saved
    return GONE if (tensor := saved()) is None else tensor


def _flat(items: dict[Any, Any]) -> tuple[Any, ...]:
    return *items, *items.values()


def _same(old: Any, new: Any) -> bool:
    if isinstance(old, Tensor) and isinstance(new, Tensor) and old.is_meta and new.is_meta:
        return True  # offloading puts a new one in each weight's place at every call
    return old is new or (type(old) is type(new) and trees.is_constant(old) and trees.is_constant(new) and old == new)


def attributes(value: object) -> dict[str, Any]:
    """Its `__dict__`, unless its class has made that a property."""
    if type(value) is ModuleType:  # of which there are thousands
        return vars(value)
    descriptor = next((vars(base)["__dict__"] for base in type(value).__mro__ if "__dict__" in vars(base)), None)
    is_plain = type(descriptor) in (GetSetDescriptorType, MemberDescriptorType)
    found = descriptor.__get__(value) if descriptor is not None and is_plain else None
    return found if type(found) is dict else {}
