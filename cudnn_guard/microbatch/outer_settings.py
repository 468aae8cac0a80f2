"""The settings that a model's own code reads from outside the model: globals, closures, classes and the environment."""

from __future__ import annotations

import enum
import gc
import os
import weakref
from collections.abc import Iterable, Iterator
from types import CodeType, FunctionType
from typing import Any

from torch.nn import Module

from cudnn_guard.state import heap, trees
from cudnn_guard.state.containers import attributes
from cudnn_guard.state.effects.path import Path

_DEPTH = 4


class OuterSettings:
    """Their values at one moment. One counts if a single function has all the names that lead to it, as `cfg.dim`."""

    def __init__(self, path: Path, module: Module) -> None:
        self._code = [(code, namespace, _names_in(code)) for code, namespace in path.own_code.values()]
        closed = [code for code, *_ in self._code if set(code.co_freevars) - {"__class__"}]
        found = heap.objects(gc.get_referrers, *closed) if closed else ()
        self._closures = [weakref.ref(each) for each in found if type(each) is FunctionType]
        self._classes = [weakref.ref(each) for each in {type(layer) for layer in module.modules()}]
        self._values = dict(self._read())

    def have_changed(self) -> bool:
        return any(self._values.get(place) != value for place, value in self._read())

    def _read(self) -> Iterator[tuple[object, dict[object, str]]]:
        """The values under each root."""
        for index, (code, namespace, names) in enumerate(self._code):
            yield index, dict(_named(namespace, names, (), code.co_names))
            if not {"environ", "getenv"}.isdisjoint(names):
                yield (index, "environ"), {name: os.environ.get(name, "") for name in names if name.isidentifier()}
        for index, ref in enumerate(self._closures):
            if (function := ref()) is not None:
                cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
                variables = {name: each for name, cell in cells for each in gc.get_referents(cell)}
                yield (index, "closure"), dict(_named(variables, _names_in(function.__code__), (), variables))
        names = frozenset().union(*(names for *_, names in self._code))
        for index, kind in enumerate(self._classes if names else ()):
            yield (index, "class"), dict(_named(kind(), names, ()))


def _names_in(code: CodeType) -> frozenset[str]:
    return frozenset((*code.co_names, *(each for each in code.co_consts if type(each) is str)))


def _named(
    value: Any, names: frozenset[str], place: tuple[str, ...], first: Iterable[str] | None = None
) -> Iterator[tuple[object, str]]:
    """The plain values that these names lead to, as text, in which NaN equals itself."""
    kind = type(value)
    if issubclass(kind, (*trees.SCALARS, enum.Enum)):
        yield place, repr(value)
    elif len(place) < _DEPTH and not issubclass(kind, Module):
        tables = map(vars, value.__mro__) if issubclass(kind, type) else [attributes(value), vars(kind)]
        for table in reversed([value] if issubclass(kind, dict) else list(tables)):
            for name in filter(table.__contains__, names if first is None else first):
                yield from _named(table[name], names, (*place, name))
