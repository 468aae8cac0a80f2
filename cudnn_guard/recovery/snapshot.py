"""The state that a forward pass may change: buffers, and tensors kept on modules or collected by hooks.

Counters and flags in plain Python are not rolled back. They may just as well be the record of the failure itself.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from cudnn_guard import torch_private
from cudnn_guard.recovery import trees
from cudnn_guard.recovery.copies import Copies, copies_of
from cudnn_guard.recovery.fault import Fault
from cudnn_guard.recovery.inventory import Inventory, Variable, alive, read

_MAX_COPIED_BYTES = 2**20  # a larger buffer is nearly always a constant, and is only checked for changes
_MAX_COPIED_ITEMS = 256
_ABSENT: Any = object()


class Snapshot:
    def __init__(self, inventory: Inventory, backward_too: bool = False) -> None:
        self.inventory = inventory
        self._copies: list[Copies] = []
        self._watched: list[tuple[Tensor, int]] = []
        self._tables: list[tuple[Any, dict[str, Any]]] = []  # attributes and buffers by name
        self._lists: list[tuple[list[Any], int, list[Any]]] = []  # each with its tail, and where that starts
        self._variables: list[tuple[Variable, Any]] = []
        self._small: list[Tensor] = []
        for module in alive(inventory.buffered):
            buffers = torch_private.own_buffers(module)
            self._tables.append((buffers, dict(buffers.items())))
            for buffer in buffers.values():
                self._keep(buffer)
        for ref, names in inventory.stateful:
            if (owner := ref()) is not None:
                attributes = owner.__dict__
                self._tables.append((attributes, attributes.copy()))
                for name in names:
                    self._keep(attributes.get(name))
        for variable in (*inventory.variables, *inventory.hook_variables(backward_too)):
            self._variables.append((variable, value := read(variable)))
            if not isinstance(value, Tensor):
                self._keep(value)
        if self._small:
            self._copies += copies_of(self._small)
        self._before_statistics = len(self._copies)
        if norms := [torch_private.own_buffers(norm) for norm in alive(inventory.norms) if norm.training]:
            self._copy_norms(norms)

    def restore(self, counters_too: bool = False) -> None:
        for table, saved in self._tables:
            for name, old, new in _differences(table, saved):
                if _is_state(name, old, new) or (counters_too and _is_counter(table, name, old, new)):
                    table.pop(name) if old is _ABSENT else table.__setitem__(name, old)
        for items, start, tail in self._lists:
            if _list_changed(items, start, tail):
                items[start:] = tail
        for variable, value in self._rebound():
            if isinstance(variable, tuple):
                variable[0][variable[1]] = value
            else:
                variable.cell_contents = value
        for copies in self._copies:
            copies.restore()

    def copied(self) -> list[Tensor]:
        """The buffers and the tensor attributes that `restore` writes to, but for the statistics of norm layers."""
        return self._small

    def agrees_with(self, other: Snapshot, statistics_too: bool = True) -> bool:
        """Whether the copied tensors had the same values both times."""
        count = None if statistics_too else self._before_statistics
        pairs = zip(self._copies[:count], other._copies, strict=False)
        return all(trees.close(mine.flat, theirs.flat, 0.0) for mine, theirs in pairs)

    def replaced(self) -> dict[str, list[Tensor]]:
        """The tensors that were put into attributes, lists and variables since, by the name of the place."""
        found: dict[str, list[Tensor]] = {}
        for table, saved in self._tables:
            for name, old, new in _differences(table, saved):
                if _is_state(name, old, new) and (kept := _as_tensors(new)) and not _is_derived_weight(table, name):
                    found.setdefault(f"`{name}`", []).extend(kept)
        for items, start, tail in self._lists:
            if _list_changed(items, start, tail):
                known = set(map(id, tail))
                found.setdefault("a list", []).extend(_as_tensors([i for i in items[start:] if id(i) not in known]))
        for variable, _ in self._rebound():
            found.setdefault("a hook's variable", []).extend(_as_tensors(read(variable)))
        return found

    def counters_changed(self) -> list[str]:
        changes = ((table, *change) for table, saved in self._tables for change in _differences(table, saved))
        return sorted({change[1] for change in changes if _is_counter(*change)})

    def note_counters(self, fault: Fault) -> None:
        if names := self.counters_changed():
            note = f"The failed attempt has changed {', '.join(names[:5])} on the model, which is not taken back."
            fault.notes += [] if note in fault.notes else [note]

    def why_incomplete(self, model: Module | None) -> str | None:
        """What `restore` could not undo."""
        if any(trees.version(tensor) != version for tensor, version in self._watched):
            return "the failed attempt has changed a buffer of more than 1 MiB, of which the guard keeps no copy"
        if model is None:
            return None
        now = Inventory(list(model.modules()))
        covered = {id(table) for table, _ in self._tables} | {id(items) for items, _, _ in self._lists}
        covered |= {id(torch_private.own_buffers(norm)) for norm in alive(self.inventory.norms)}
        tables = [torch_private.own_buffers(module) for module in alive([*now.norms, *now.buffered])]
        places = [value for value in map(read, now.hook_variables()) if isinstance(value, (list, dict))]
        known = [value for _, value in self._variables]
        if any(id(table) not in covered for table in tables) or any(
            id(place) not in covered and not any(place is value for value in known) and trees.tensors(place)
            for place in places
        ):
            return "layers or hooks were added to the model since the guard last looked at it"
        return None

    def _keep(self, value: Any) -> None:
        if isinstance(value, Tensor):
            plain = type(value) is Tensor and value.layout == torch.strided and not value.is_meta
            if plain and value.nbytes <= _MAX_COPIED_BYTES and not value.requires_grad:
                self._small.append(value)
            else:
                self._watched.append((value, trees.version(value)))
        elif isinstance(value, list):
            start = max(0, len(value) - _MAX_COPIED_ITEMS)
            self._lists.append((value, start, value[start:]))
        elif isinstance(value, dict) and len(value) <= _MAX_COPIED_ITEMS:
            self._tables.append((value, dict(value)))
            for item in value.values():
                if isinstance(item, list):
                    self._keep(item)

    def _copy_norms(self, norms: list[dict[str, Any]]) -> None:
        statistics = [norm[name] for norm in norms for name in ("running_mean", "running_var")]
        counts = [norm["num_batches_tracked"] for norm in norms]
        try:
            self._copies += [Copies(statistics), Copies(counts)]
        except (RuntimeError, TypeError, AttributeError):  # on several devices, or some are None
            self._copies += copies_of(tensor for tensor in (*statistics, *counts) if tensor is not None)

    def _rebound(self) -> list[tuple[Variable, Any]]:
        return [(place, old) for place, old in self._variables if (new := read(place)) is not old and _held(old, new)]


def _differences(table: Any, saved: dict[str, Any]) -> list[tuple[str, Any, Any]]:
    now = dict(table.items())
    triples = ((name, saved.get(name, _ABSENT), now.get(name, _ABSENT)) for name in {**saved, **now})
    return [(name, old, new) for name, old, new in triples if old is not new]


def _is_array(leaf: Any) -> bool:
    return isinstance(leaf, Tensor) or (type(leaf).__name__ == "ndarray" and leaf.dtype.kind in "bif")


def _held(*values: Any) -> bool:
    return any(map(_is_array, trees.leaves(values)))


def _as_tensors(value: Any) -> list[Tensor]:
    return [v if isinstance(v, Tensor) else torch.tensor(v.copy()) for v in trees.leaves(value) if _is_array(v)]


def _is_state(name: str, old: Any, new: Any) -> bool:
    return name not in torch_private.MODULE_INTERNALS and _held(old, new)


def _is_counter(table: Any, name: str, old: Any, new: Any) -> bool:
    """A module's plain attribute. What a hook counts is its own affair."""
    plain = isinstance(old, (int, float, str)) and isinstance(new, type(old))
    return plain and old != new and name != "training" and "training" in table


def _is_derived_weight(table: Any, name: str) -> bool:
    """Weight norm, spectral norm and pruning compute `weight` anew before each call."""
    sources = torch_private.parameters_in(table)
    return f"{name}_g" in sources or f"{name}_orig" in sources


def _list_changed(items: list[Any], start: int, tail: list[Any]) -> bool:
    now = items[start:]
    same = len(now) == len(tail) and all(new is old for new, old in zip(now, tail, strict=True))
    return not same and _held(*now, *tail)
