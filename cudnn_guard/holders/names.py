"""A name for each model, by which two of one class can be told apart."""

from __future__ import annotations

from torch.nn import Module

from cudnn_guard.environment import redact
from cudnn_guard.holders import program
from cudnn_guard.state.module_index import unwrapped
from cudnn_guard.state.weak import WeakIdDict

_names: WeakIdDict[str] = WeakIdDict()


def name_of(model: Module) -> str:
    """Its class and its variable, as in "ResNet (`teacher`)". A number tells it from a living model of that name."""
    if (name := _names.get(model)) is None:
        found = program.search(target=model).all("torch.Module")
        variable = next((each.name for each in found if unwrapped(each.value) is model and each.origin.is_users), None)
        first = name = type(model).__name__ + (f" (`{redact(variable)}`)" if variable else "")
        taken, number = set(map(_names.get, _names.owners())), 1
        while name in taken:
            name = f"{first} #{(number := number + 1)}"
    return _names.put(model, name)
