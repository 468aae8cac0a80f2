"""The objects that the user has named in `state=`."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from typing import Any, Protocol

from torch.nn import Module

from cudnn_guard import torch_private
from cudnn_guard.state import trees
from cudnn_guard.state.containers import CONTAINERS, SavedContainer
from cudnn_guard.state.effects.check import Restored


class Stateful(Protocol):
    """An object that can give its state and take it back."""

    def state_dict(self) -> Any: ...
    def load_state_dict(self, state: Any, /) -> Any: ...


class UserState:
    """Their state at one moment. A scheduler's includes the learning rates, which it keeps in its optimizer."""

    def __init__(self, objects: Sequence[Stateful]) -> None:
        self.objects = objects
        self._states = [copy.deepcopy(each.state_dict()) for each in objects]
        groups = (group for each in objects for group in getattr(getattr(each, "optimizer", None), "param_groups", ()))
        self._groups = [SavedContainer.of(group, weakly=False) for group in groups]

    def restore(self) -> None:
        for each, state in zip(self.objects, self._states, strict=True):
            each.load_state_dict(copy.deepcopy(state))
        for group in self._groups:
            group.restore()

    def restored(self) -> Restored:
        """What `restore` puts back: each object, the containers that are its attributes, and its tensors."""
        parts: list[Any] = [group.holder for group in self._groups]
        found = Restored()
        for each in self.objects:
            owners: list[Any] = list(each.modules()) if isinstance(each, Module) else [each]
            owners += torch_private.inner_schedulers(each)
            values = (value for owner in owners for value in getattr(owner, "__dict__", {}).values())
            parts += [*owners, *(value for value in values if isinstance(value, CONTAINERS))]
            parts += getattr(each, "param_groups", ())
            found.tensors += trees.tensors(each.state_dict())
        found.objects = set(map(id, parts))
        return found
