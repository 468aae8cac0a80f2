"""The state of a model's arguments: a batch that forward adds to, or a key-value cache."""

from __future__ import annotations

import weakref
from functools import partial
from typing import Any

from torch import Tensor

from cudnn_guard.state import tensors, trees
from cudnn_guard.state.containers import MAX_ITEMS, SavedContainer
from cudnn_guard.state.errors import NotApplicable
from cudnn_guard.state.trees import Arguments

CHANGED = "the model's inputs have been changed in place"
_CACHES = "transformers.cache_utils"


class ArgumentState:
    """The containers among a call's arguments, as they were."""

    __slots__ = ("_caches", "_owners", "plain", "versions")

    def __init__(self, arguments: Arguments, inputs: list[Tensor]) -> None:
        self.versions = tensors.Versions(inputs)
        self.plain: list[SavedContainer] = []  # another thread may share these, unlike a cache
        self._caches: dict[int, tuple[weakref.ref[Any], list[SavedContainer]]] = {}
        self._owners: dict[int, int] = {}  # the ids of objects, by those of their `__dict__`
        for value in (*arguments[0], *arguments[1].values()):
            if not isinstance(value, trees.PLAIN_LEAVES):
                self._visit(value, trees.MAX_DEPTH - 2, self._list_for(value))

    @property
    def caches(self) -> list[SavedContainer]:
        return [container for _, containers in list(self._caches.values()) for container in containers]

    def ids_of(self, containers: list[SavedContainer]) -> set[int]:
        """Of the containers, and of the objects whose attributes they are."""
        holders = {id(container.holder) for container in containers}
        return holders | {self._owners[key] for key in holders & self._owners.keys()}

    def have_changed(self) -> bool:
        return bool(self.versions.changed()) or any(each.changes() for each in (*self.plain, *self.caches))

    def check(self) -> None:
        """Raise `NotApplicable` unless restoring its containers would undo every change."""
        if self.versions.changed() or any(each.lost_keys() for each in (*self.plain, *self.caches)):
            raise NotApplicable(CHANGED)

    def _list_for(self, argument: Any) -> list[SavedContainer]:
        """Those of transformers' caches go with the cache, or a step would hold the memory of its first `generate`."""
        if type(argument).__module__ != _CACHES:
            return self.plain
        containers: list[SavedContainer] = []
        clear = partial(next, map(list.clear, [containers]))  # all in C, so that no Ctrl-C is lost in it
        self._caches[id(argument)] = weakref.ref(argument, clear), containers
        return containers

    def _visit(self, value: Any, depth: int, containers: list[SavedContainer]) -> None:
        children = trees.branches(value) if depth > 0 and len(containers) < MAX_ITEMS else None
        if children is None:
            return
        if isinstance(holder := holder_of(value), (list, dict)):
            appends = type(value).__name__ == "DynamicLayer" and type(value).__module__ == _CACHES
            containers.append(SavedContainer.of(holder, appends=appends))
            self._owners[id(holder)] = id(value)
        for child in children.values():
            if not isinstance(child, trees.PLAIN_LEAVES):
                self._visit(child, depth - trees.cost(value), containers)


def holder_of(container: Any) -> Any:
    """The list or dictionary that holds its children, if they can be exchanged."""
    return container if isinstance(container, (list, dict)) else getattr(container, "__dict__", None)
