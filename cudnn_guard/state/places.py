"""The places where Python code keeps state, each with what it held when it was read."""

from __future__ import annotations

import contextlib
import enum
import io
import operator
import pickle
import random
import sys
import warnings
from collections import OrderedDict, deque
from collections.abc import Callable
from contextvars import ContextVar
from functools import partial
from itertools import islice
from types import CellType, FrameType, GeneratorType
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Parameter

from cudnn_guard import torch_private
from cudnn_guard.state import trees
from cudnn_guard.state.weak import WeakIdDict

MAX_ITEMS = 256  # of a list's tail
ABSENT: Any = object()

Root = tuple[int, str]  # the id of a module or a function, and the name of the attribute that leads to a place

_raisers: WeakIdDict[bool] = WeakIdDict()


class Source(enum.Enum):
    """What leads to a place."""

    MODEL = "the model's"
    HOOK = "a hook's"
    SCOPE = "a global or a closure's"


class Origin(NamedTuple):
    """The way to a place."""

    source: Source
    root: Root
    name: str
    owners: tuple[object, ...]  # the objects and the code objects along the way


STEP = Origin(Source.SCOPE, (0, "step"), "argument", ())  # what a decorated function reaches
ARGUMENTS = Origin(Source.MODEL, (0, "arguments"), "argument", ())  # what a model is called with


class Place:
    """A container or a variable, and a shallow copy of it."""

    __slots__ = ("holder", "origin", "saved")

    def __init__(self, holder: Any, origin: Origin, saved: dict[Any, Any] | None = None) -> None:
        self.holder, self.origin = holder, origin
        self.saved = self.read() if saved is None else saved

    def read(self) -> dict[Any, Any]:
        raise NotImplementedError

    def write(self, key: Any, value: Any) -> None:
        raise NotImplementedError

    @property
    def identity(self) -> object:
        return id(self.holder)

    def changes(self) -> dict[Any, Any]:
        """The new values by key; `ABSENT` for what was removed."""
        now, saved = self.read(), self.saved
        found = {
            k: now.get(k, ABSENT) for k in {**saved, **now} if not self._same(saved.get(k, ABSENT), now.get(k, ABSENT))
        }
        return {} if found and self._is_a_log(now, found) else found

    def restore(self) -> None:
        for key in self.changes():
            self.write(key, self.saved.get(key, ABSENT))

    def describe(self, key: Any) -> str:
        name = key if isinstance(key, str) and key.isidentifier() else self.origin.name
        return f"{self.origin.source.value} `{name}`"

    def counts_failures(self) -> bool:
        """Code that raises a GPU error itself may count its failures, and must be left to do so."""
        return any(_raisers.get(owner) for owner in self.origin.owners)

    def _same(self, old: Any, new: Any) -> bool:
        if old is new or (old is ABSENT and type(new) is torch_private.ScriptMethod):
            return True
        return type(old) is type(new) and is_constant(old) and is_constant(new) and bool(old == new)

    def _is_a_log(self, now: dict[Any, Any], changes: dict[Any, Any]) -> bool:
        return self.counts_failures() and not holds_tensors([*self.saved.values(), *now.values()])


class DictPlace(Place):
    """A dictionary, or an object's attributes."""

    __slots__ = ()

    def read(self) -> dict[Any, Any]:
        return self.holder.copy() if type(self.holder) is dict else dict(self.holder.items())

    def write(self, key: Any, value: Any) -> None:
        if value is not ABSENT:
            self.holder[key] = value
        elif isinstance(self.holder, dict):
            self._plain_type().pop(self.holder, key)

    def changes(self) -> dict[Any, Any]:
        return {} if self._is_untouched() else super().changes()

    def restore(self) -> None:
        if self._is_untouched():
            return
        super().restore()
        if (
            isinstance(self.holder, dict)
            and list(self.holder) != list(self.saved)
            and self.holder.keys() == self.saved.keys()
        ):
            for key in self.saved:  # hooks run in the order of their table
                self.holder[key] = self._plain_type().pop(self.holder, key)

    def _is_untouched(self) -> bool:
        """As nearly all are. This test runs in C. TorchScript's tables have `keys`, but cannot be iterated."""
        now, saved = self.holder, self.saved
        pairs = map(operator.is_, (*now.keys(), *now.values()), (*saved, *saved.values()))
        return len(now) == len(saved) and all(pairs)

    def _plain_type(self) -> Any:
        """A subclass may forbid removal."""
        return OrderedDict if isinstance(self.holder, OrderedDict) else dict


class SequencePlace(Place):
    """The tail of a list; a deque; a set."""

    __slots__ = ("_start",)

    def __init__(self, holder: Any, origin: Origin) -> None:
        self._start = max(0, len(holder) - MAX_ITEMS) if isinstance(holder, list) else 0
        super().__init__(holder, origin)

    def read(self) -> dict[Any, Any]:
        return dict(enumerate(self.holder[self._start :] if self._start else self.holder))

    def restore(self) -> None:
        if not self.changes():
            return
        if isinstance(self.holder, list):
            self.holder[self._start :] = self.saved.values()
        else:
            self.holder.clear()
            (self.holder.extend if isinstance(self.holder, deque) else self.holder.update)(self.saved.values())

    def _is_a_log(self, now: dict[Any, Any], changes: dict[Any, Any]) -> bool:
        """So is a list outside the model and its hooks that only gains entries with no computed value in them."""
        if self.origin.source is Source.SCOPE and min(changes) >= len(self.saved):
            return not any(isinstance(leaf, (Tensor, float)) or is_array(leaf) for leaf in trees.walk(changes))
        return super()._is_a_log(now, changes)


class VariablePlace(Place):
    """A closure's variable, a global, or one attribute of a class, of a function or in a slot."""

    __slots__ = ()

    @property
    def identity(self) -> object:
        return id(self.holder), self.origin.name

    def read(self) -> dict[Any, Any]:
        holder, name = self.holder, self.origin.name
        with contextlib.suppress(ValueError, KeyError, AttributeError):  # not assigned yet
            if isinstance(holder, CellType):
                return {name: holder.cell_contents}
            if isinstance(holder, type):
                return {name: getattr(vars(holder)[name], "__func__", vars(holder)[name])}
            return {name: holder[name] if type(holder) is dict else getattr(holder, name)}
        return {}

    def write(self, key: Any, value: Any) -> None:
        key = "cell_contents" if isinstance(self.holder, CellType) else key
        if type(self.holder) is dict:
            self.holder.pop(key) if value is ABSENT else self.holder.__setitem__(key, value)
        else:
            delattr(self.holder, key) if value is ABSENT else setattr(self.holder, key, value)


class GeneratorPlace(Place):
    """A random generator of torch's, Python's or NumPy's."""

    __slots__ = ()

    def read(self) -> dict[Any, Any]:
        return {0: _accessors(self.holder)[0]()}

    def write(self, key: Any, value: Any) -> None:
        _accessors(self.holder)[1](value)

    def describe(self, key: Any) -> str:
        return f"the random generator `{self.origin.name}`"

    def _same(self, old: Any, new: Any) -> bool:
        with torch_private.unobserved():
            return torch.equal(old, new) if isinstance(old, Tensor) else pickle.dumps(old) == pickle.dumps(new)

    def _is_a_log(self, now: dict[Any, Any], changes: dict[Any, Any]) -> bool:
        return False


class OpaquePlace(Place):
    """An iterator, a file, a queue, a large container or a long list's head. A change shows, but cannot be undone."""

    __slots__ = ("_length",)

    def __init__(self, holder: Any, origin: Origin) -> None:
        self._length = len(holder) - MAX_ITEMS if isinstance(holder, list) else None
        super().__init__(holder, origin)

    @property
    def identity(self) -> object:
        return None

    def read(self) -> dict[Any, Any]:
        holder = self.holder
        with contextlib.suppress(Exception):
            if isinstance(holder, GeneratorType):
                return dict(enumerate(holder.gi_frame.f_locals.values() if holder.gi_frame else ()))
            if isinstance(holder, ContextVar):
                return {0: holder.get(None)}
            if isinstance(holder, io.IOBase):
                return {0: None if holder in (sys.stdout, sys.stderr) else holder.tell()}
            if type(holder).__module__ == "itertools":
                with warnings.catch_warnings():  # it is deprecated, and nothing else shows where a cycle is
                    warnings.simplefilter("ignore")
                    return dict(enumerate(trees.leaves(holder.__reduce__()[1:])))
            if isinstance(holder, (list, dict, deque, set)):
                values = holder.values() if isinstance(holder, dict) else holder
                return {0: hash(tuple(map(id, islice(values, self._length))))}
            return {0: holder.qsize() if hasattr(holder, "qsize") else operator.length_hint(holder)}
        return {}


def is_generator(value: Any) -> bool:
    if isinstance(value, (torch.Generator, random.Random)):
        return not isinstance(value, random.SystemRandom)
    numpy = sys.modules.get("numpy.random")
    return numpy is not None and isinstance(value, (numpy.Generator, numpy.RandomState, numpy.BitGenerator))


def holds_tensors(values: Any) -> bool:
    """Arrays count, and parameters do not."""
    leaves = islice(trees.walk(values, 4), trees.MAX_ITEMS)
    return any(is_array(leaf) or (isinstance(leaf, Tensor) and not isinstance(leaf, Parameter)) for leaf in leaves)


def note_raiser(frame: FrameType) -> None:
    """The frame has raised a GPU error with a `raise` statement of its own."""
    for owner in (frame.f_code, frame.f_locals.get("self")):
        with contextlib.suppress(TypeError):
            _raisers.put(owner, True)


def is_array(value: Any) -> bool:
    return type(value).__name__ == "ndarray"


def is_constant(value: Any) -> bool:
    if isinstance(value, tuple):
        return all(map(is_constant, value))
    return isinstance(value, (*trees.SCALARS, torch.device))


def _accessors(generator: Any) -> tuple[Callable[[], Any], Callable[[Any], object]]:
    if isinstance(generator, random.Random):
        return generator.getstate, generator.setstate
    if hasattr(generator, "get_state"):
        return generator.get_state, generator.set_state
    bits = getattr(generator, "bit_generator", generator)
    return partial(getattr, bits, "state"), partial(setattr, bits, "state")
