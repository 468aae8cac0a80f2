"""The state of a model's arguments: a batch that forward adds to, or a key-value cache."""

from __future__ import annotations

import weakref
from functools import partial
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor

from cudnn_guard.state import tensors, trees
from cudnn_guard.state.containers import GONE, MAX_ITEMS, SavedContainer
from cudnn_guard.state.errors import NotApplicable
from cudnn_guard.state.trees import Arguments

CHANGED = "the model's inputs have been changed in place"
_CACHES = "transformers.cache_utils"
_KEYS_SHAPE = attrgetter("keys.shape")


class ArgumentState:
    """A call's arguments as they were: their containers, and the versions and the layout of their tensors."""

    def __init__(self, arguments: Arguments) -> None:
        self.plain: list[SavedContainer] = []  # another thread may share these, unlike a cache
        self._caches: list[tuple[weakref.ref[Any], list[SavedContainer]]] = []
        self._growing: list[tuple[weakref.ref[Any], list[torch.Size]]] = []  # caches, with their layers' shapes
        self._owners: dict[int, int] = {}  # the ids of objects, by those of their `__dict__`
        found: list[Tensor] = []
        for value in (*arguments[0], *arguments[1].values()):
            if isinstance(value, Tensor):
                found.append(value)
            elif not isinstance(value, trees.SCALARS):
                self._visit(value, trees.MAX_DEPTH - 2, self.plain, found)
        self.versions, self.layout = tensors.Versions(found), tuple(map(tensors.layout, found))
        self.size = sum(map(Tensor.numel, found))

    @property
    def caches(self) -> list[SavedContainer]:
        found = [container for _, containers in self._caches for container in containers]
        for ref, shapes in self._growing:
            for layer, shape in zip(getattr(ref(), "layers", ()), shapes, strict=False):
                self._owners[id(vars(layer))] = id(layer)
                cropped = {name: _cropped(vars(layer)[name], shape[-2]) for name in ("keys", "values")}
                found.append(SavedContainer(vars(layer), {**vars(layer), **cropped}))
        return found

    def ids_of(self, containers: list[SavedContainer]) -> set[int]:
        """The ids of the containers, and of the objects whose attributes they are."""
        holders = {id(container.holder) for container in containers}
        return holders | {self._owners[key] for key in holders & self._owners.keys()}

    def have_changed(self) -> bool:
        return bool(self.versions.changed()) or any(each.changes() for each in (*self.plain, *self.caches))

    def check(self) -> None:
        """Raise `NotApplicable` unless restoring its containers would undo every change."""
        if self.versions.changed() or any(each.lost_keys() for each in (*self.plain, *self.caches)):
            raise NotApplicable(CHANGED)

    def _visit(self, value: Any, depth: int, containers: list[SavedContainer], found: list[Tensor]) -> None:
        if type(value).__module__ == _CACHES:
            if shapes := _shapes_if_growing(value):  # `generate` gives it for each token, so one layer stands for all
                self._growing.append((weakref.ref(value), shapes))
                found += value.layers[0].keys, value.layers[0].values
                return
            if containers is self.plain:  # they go with the cache, or a step would hold that of its first `generate`
                containers = []
                clear = partial(next, map(list.clear, [containers]))  # all in C, so that no Ctrl-C is lost in it
                self._caches.append((weakref.ref(value, clear), containers))
        children = trees.branches(value) if depth > 0 and len(containers) < MAX_ITEMS else None
        if children is None:
            return
        if isinstance(holder := holder_of(value), (list, dict)):
            containers.append(SavedContainer.of(holder))
            self._owners[id(holder)] = id(value)
        for child in children.values():
            if isinstance(child, Tensor):
                found.append(child)
            elif not isinstance(child, trees.SCALARS):
                self._visit(child, depth - trees.cost(value), containers, found)


def holder_of(container: Any) -> Any:
    """The list or dictionary that holds its children, if they can be exchanged."""
    return container if isinstance(container, (list, dict)) else getattr(container, "__dict__", None)


def _shapes_if_growing(cache: Any) -> list[torch.Size] | None:
    """The keys' shapes in a filled cache whose layers only append, so that cropping restores it; else None."""
    layers = vars(cache).get("layers") or [None]
    kind, *others = set(map(type, layers))
    if others or (kind.__module__, kind.__name__) != (_CACHES, "DynamicLayer"):
        return None
    try:
        shapes = list(map(_KEYS_SHAPE, layers))
    except AttributeError:  # a layer is empty
        return None
    return shapes if min(map(len, shapes)) > 1 and not layers[0].keys.requires_grad else None


def _cropped(now: Any, length: int) -> Any:
    if not isinstance(now, Tensor) or now.dim() < 2 or now.shape[-2] < length:
        return GONE
    return now if now.shape[-2] == length else GONE if now.requires_grad else now[..., :length, :]
