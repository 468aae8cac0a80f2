"""The state of a model's arguments: a batch that forward adds to, a key-value cache, a generator."""

from __future__ import annotations

import copy
import weakref
from typing import Any

from torch import Tensor

from cudnn_guard.state import tensors, trees
from cudnn_guard.state.errors import NotApplicable
from cudnn_guard.state.places import (
    ABSENT,
    ARGUMENTS,
    DictPlace,
    GeneratorPlace,
    Origin,
    Place,
    SequencePlace,
    is_generator,
)
from cudnn_guard.state.trees import Arguments

CHANGED = "the model's inputs have been changed in place"
_MAX_PLACES = 1024
_CACHES = "transformers.cache_utils"


class ArgumentState:
    """The containers among a call's arguments, as they were. Their tensors are held weakly, since a cache that the
    call replaces would otherwise take twice its memory."""

    __slots__ = ("_caches", "_places", "others", "versions")

    def __init__(self, arguments: Arguments, inputs: list[Tensor]) -> None:
        self.versions = tensors.Versions(inputs)
        self._places: list[Place] = []
        self._caches: list[tuple[weakref.ref[Any], list[Place]]] = []
        self.others: list[tuple[Any, Origin]] = []  # callbacks, modules, arrays and the like, which an audit watches
        for value in (*arguments[0], *arguments[1].values()):
            if not isinstance(value, trees.PLAIN_LEAVES):
                self._visit(value, trees.MAX_DEPTH - 2, self._places_for(value))

    @property
    def places(self) -> list[Place]:
        return [*self._places, *(place for _, places in self._caches for place in places)]

    def have_changed(self) -> bool:
        try:
            return bool(self.versions.changed()) or any(self._resolved(place).changes() for place in self.places)
        except NotApplicable:
            return True

    def check(self) -> None:
        """Raise `NotApplicable` unless `restore` would undo every change."""
        if self.versions.changed():
            raise NotApplicable(CHANGED)
        for place in self.places:
            self._resolved(place)

    def restore(self) -> None:
        for place in self.places:
            self._resolved(place).restore()

    def restore_generators(self) -> None:
        for place in self.places:
            if isinstance(place, GeneratorPlace):
                place.restore()

    def _places_for(self, argument: Any) -> list[Place]:
        """Those of transformers' caches go with the cache, or a step would hold the memory of its first `generate`."""
        if type(argument).__module__ != _CACHES:
            return self._places
        places: list[Place] = []
        self._caches.append((weakref.ref(argument, lambda _: places.clear()), places))
        return places

    def _visit(self, value: Any, depth: int, places: list[Place]) -> None:
        children = trees.branches(value) if depth > 0 and len(places) < _MAX_PLACES else None
        if children is None:
            places += [GeneratorPlace(value, ARGUMENTS)] if is_generator(value) else []
            self.others.append((value, ARGUMENTS))
            return
        if (holder := holder_of(value)) is not None:
            place = (SequencePlace if isinstance(holder, list) else DictPlace)(holder, ARGUMENTS)
            appends = type(value).__name__ == "DynamicLayer" and type(value).__module__ == _CACHES
            place.saved = {key: _weakly(child, appends) for key, child in place.saved.items()}
            places.append(place)
        for child in children.values():
            if not isinstance(child, trees.PLAIN_LEAVES):
                self._visit(child, depth - trees.cost(value), places)

    def _resolved(self, place: Place) -> Place:
        if isinstance(place, GeneratorPlace):
            return place
        now, resolved = place.read(), copy.copy(place)
        resolved.saved = {key: _strongly(saved, now.get(key, ABSENT)) for key, saved in place.saved.items()}
        return resolved


def holder_of(container: Any) -> Any:
    """The list or dictionary that holds its children, if they can be exchanged."""
    return container if isinstance(container, (list, dict)) else getattr(container, "__dict__", None)


class _WeakTensor:
    """A weak reference to a tensor. With `appends`, the tensor is known to be the start of what replaces it."""

    __slots__ = ("ref", "shape")

    def __init__(self, tensor: Tensor, appends: bool) -> None:
        self.ref, self.shape = weakref.ref(tensor), tensor.shape if appends else None


class _WeakTuple:
    """A tuple whose tensors are held weakly."""

    __slots__ = ("items", "kind")

    def __init__(self, value: tuple[Any, ...]) -> None:
        self.kind, self.items = type(value), [_weakly(item, False) for item in value]


def _weakly(value: Any, appends: bool) -> Any:
    if isinstance(value, Tensor):
        return _WeakTensor(value, appends) if value.dim() and value.numel() else value
    return _WeakTuple(value) if isinstance(value, tuple) and trees.tensors(value) else value


def _strongly(saved: Any, now: Any) -> Any:
    if isinstance(saved, _WeakTuple):
        others = now if isinstance(now, tuple) and len(now) == len(saved.items) else [ABSENT] * len(saved.items)
        items = list(map(_strongly, saved.items, others))
        same = all(item is other for item, other in zip(items, others, strict=True))
        return now if same else tuple.__new__(saved.kind, items)
    if not isinstance(saved, _WeakTensor):
        return saved
    if (tensor := saved.ref()) is not None:
        return tensor
    if saved.shape is None or not isinstance(now, Tensor) or now.requires_grad:
        raise NotApplicable(CHANGED)
    return now if now.shape == saved.shape else now[tuple(map(slice, saved.shape))]
