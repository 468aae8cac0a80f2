"""Sending a call's idle tensors to host memory, so that its busy ones find room on the GPU.

By itself the allocator gives host memory to what comes last, which is the hottest. Here a key-value cache, a skip
connection or what compiled code keeps for backward makes way. It stays usable where it is. idle.py finds such tensors.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

import torch
from torch import UntypedStorage
from torch.nn import Module

from cudnn_guard import torch_private
from cudnn_guard.allocator import fallback
from cudnn_guard.memory import placement, rates, reclaim, replay
from cudnn_guard.state.weak import WeakIdDict

_MARGIN, _MORE_MARGIN, _MOST_MARGIN = 0.07, 0.03, 0.2  # shares of the GPU, for gaps and for what is not foreseen
_IDLE_CALLS = 3
_WATCHED_OP = 4  # Python's work for each operation, in calls of a tiny one


@dataclass
class EvictionHistory:
    """What is known of a model's calls with inputs of about one size."""

    margin: float = _MARGIN
    has_evicted: bool = False
    idle_calls: int = 0  # in a row, which have evicted nothing
    calls_in_vain: int = 0  # in a row, which have lost more time to Python than the bus would have taken
    results: dict[object, int] = field(default_factory=dict)  # their bytes, by operation and rough size of its inputs
    latest: Tally | None = None


@dataclass
class Tally:
    """What one call has done."""

    ops: int = 0
    spared: int | None = None  # the bytes that it has allocated since its first eviction
    was_too_little: bool = False


_histories: WeakIdDict[dict[int, EvictionHistory]] = WeakIdDict()  # by the model, and the bit length of an input's size
_on_host: WeakIdDict[tuple[torch.device, int]] = WeakIdDict()  # by storage; torch counts their bytes as allocated


class Eviction:
    """That of one call, on one device and one stream."""

    def __init__(self, history: EvictionHistory, device: torch.device) -> None:
        self.history, self.device, self.smallest = history, device, 4 * replay.SMALLEST[device.type]
        self.tally = history.latest = Tally()
        self.is_on_own_stream = torch_private.stream_check(device)  # a CUDA graph is warmed up and captured on another
        self._limit, self._room = reclaim.limit_of(device), 0  # which is at least so much

    def note(self, storage: UntypedStorage) -> bool:
        """The call has made it. Returns whether it could make way."""
        if storage.nbytes() < self.smallest or storage.device != self.device:
            return False
        if fallback.holds(storage):
            _on_host.put(storage, (self.device, storage.nbytes()))
            return False
        return storage.resizable()

    def make_room(self, size: int, idle: Callable[[], Iterable[UntypedStorage]]) -> None:
        """For so many bytes, at the cost of the first of these. None goes if all of them would be too little."""
        margin, tally = self.history.margin * self._limit, self.tally
        if self._room < size + margin:
            evicted = sum(nbytes for _, (where, nbytes) in list(_on_host.entries.values()) if where == self.device)
            self._room = self._limit - reclaim.held_in_a_call(self.device, evicted)
        if (missing := size + margin - self._room) > 0:
            leaving = _first(idle(), missing)
            if sum(map(UntypedStorage.nbytes, leaving)) < missing - margin:
                tally.was_too_little = True
            elif leaving and placement.move_out_now(leaving):
                reclaim.note_use(has_overflowed=False)
                self._room += sum(each.nbytes() for each in leaving if not self.note(each))
                tally.spared, self.history.has_evicted = tally.spared or 0, True
        self._room -= size
        tally.spared = None if tally.spared is None else tally.spared + size


def note_overflow(model: Module, size: int) -> None:
    """In a call with an input of that size."""
    history = _histories.setdefault(model, dict).setdefault(size.bit_length(), EvictionHistory())
    _widen_margin(history)
    history.idle_calls = 0


def note_later_overflow(model: Module) -> None:
    """In the backward pass after a call."""
    for history in list((_histories.get(model) or {}).values()):
        _widen_margin(history)


def for_call(model: Module, size: int, device: torch.device, limit: fallback.Limit) -> Eviction | None:
    """For a call like one that has overflowed, or no smaller than one that has evicted; and only while that pays."""
    histories, kind = _histories.get(model) or {}, size.bit_length()
    has_served = (key <= kind + 1 for key, each in list(histories.items()) if each.has_evicted)
    if not ((kind in histories or any(has_served)) and (device.type == "cuda" or fallback.simulated)):
        return None
    history = histories.get(kind) or histories.setdefault(kind, EvictionHistory())
    if (tally := history.latest) is not None:
        history.latest, history.idle_calls = None, history.idle_calls + 1 if tally.spared is None else 0
        if tally.spared is not None and tally.ops:
            speeds = rates.of(device, limit)
            is_in_vain = tally.spared / speeds.bus < _WATCHED_OP * tally.ops / speeds.calls
            history.calls_in_vain = history.calls_in_vain + 1 if is_in_vain else 0
    return Eviction(history, device) if max(history.idle_calls, history.calls_in_vain) < _IDLE_CALLS else None


def _widen_margin(history: EvictionHistory) -> None:
    """If the latest call has found all the room that it looked for."""
    if (tally := history.latest) is not None and tally.spared is not None and not tally.was_too_little:
        history.margin, tally.was_too_little = min(_MOST_MARGIN, history.margin + _MORE_MARGIN), True


def _first(idle: Iterable[UntypedStorage], size: float) -> list[UntypedStorage]:
    """Those that can move, until they have so many bytes."""
    shared, found = torch_private.shared_storages(), []
    for storage in idle:
        is_here = _on_host.get(storage) is None
        if is_here and storage.resizable() and torch_private.storage_address(storage) not in shared:
            found.append(storage)
            if (size := size - storage.nbytes()) <= 0:
                break
    return found
