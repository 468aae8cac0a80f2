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
from cudnn_guard.memory import placement, reclaim, replay
from cudnn_guard.state.weak import WeakIdDict

_MARGIN, _MORE_MARGIN, _MOST_MARGIN = 0.05, 0.03, 0.2  # shares of the GPU, for gaps and for what is not foreseen
_IDLE_CALLS = 3
_AS_LARGE = 0.5


@dataclass
class Need:
    """What is known of a model whose calls have overflowed."""

    size: int  # of the smallest input that has
    margin: float = _MARGIN
    idle_calls: int = 0  # in a row, which have evicted nothing
    has_evicted: bool = False  # in the latest call
    results: dict[object, int] = field(default_factory=dict)  # their bytes, by operation and rough size of its inputs


_needs: WeakIdDict[Need] = WeakIdDict()
_on_host: WeakIdDict[tuple[torch.device, int]] = WeakIdDict()  # by storage; torch counts their bytes as allocated


class Eviction:
    """That of one call, on one device and one stream."""

    def __init__(self, need: Need, device: torch.device) -> None:
        self.need, self.device, self.smallest = need, device, 4 * replay.SMALLEST[device.type]
        self._stream = torch_private.raw_stream(device.index) if device.type == "cuda" else None
        self._margin, self._room = need.margin * reclaim.limit_of(device), 0.0  # which is at least so much
        need.idle_calls += 1

    def is_on_own_stream(self) -> bool:
        """A CUDA graph is warmed up and captured on another."""
        return self._stream is None or torch_private.raw_stream(self.device.index) == self._stream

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
        if self._room < size + self._margin:
            self._room = _room_on(self.device)
        if (missing := size + self._margin - self._room) > 0:
            shared, leaving = torch_private.shared_storages(), list[UntypedStorage]()
            for storage in idle():
                is_here = _on_host.get(storage) is None and storage.resizable()
                if is_here and torch_private.storage_address(storage) not in shared:
                    leaving.append(storage)
                    if (missing := missing - storage.nbytes()) <= 0:
                        break
            if leaving and missing <= self._margin and placement.move_out_now(leaving):
                self.need.idle_calls, self.need.has_evicted = 0, True
                reclaim.note_use(has_overflowed=False)
                self._room += sum(each.nbytes() for each in leaving if not self.note(each))
        self._room -= size


def note_overflow(model: Module, size: int | None) -> None:
    """In a call with an input of that size, or with None, in the backward pass after one."""
    if (need := _needs.get(model)) is not None and need.has_evicted:
        need.margin, need.has_evicted = min(_MOST_MARGIN, need.margin + _MORE_MARGIN), False
    if size is not None:
        need = need or _needs.put(model, Need(size))
        need.size, need.idle_calls = min(need.size, size), min(need.idle_calls, 1)


def for_call(model: Module, size: int, device: torch.device) -> Eviction | None:
    """None if such calls have never overflowed, or have had room lately."""
    if (need := _needs.get(model)) is None:
        return None
    need.has_evicted = False
    if size < _AS_LARGE * need.size or need.idle_calls > _IDLE_CALLS:
        return None
    return Eviction(need, device) if device.type == "cuda" or fallback.simulated else None


def _room_on(device: torch.device) -> float:
    evicted = sum(size for _, (where, size) in list(_on_host.entries.values()) if where == device)
    return reclaim.room_on(device, besides=evicted) or 0.0
