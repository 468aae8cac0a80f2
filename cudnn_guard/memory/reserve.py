"""Room to work in on a GPU that overflows. Every refusal empties torch's cache, so room is asked for sparingly."""

from __future__ import annotations

import contextlib
import math
import threading
import time
from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from cudnn_guard import torch_private
from cudnn_guard.allocator import fallback
from cudnn_guard.state import device_memory, tensors, trees
from cudnn_guard.torch_private import AtenOp

_PARTS = 8
_SHARE_FOR_A_CHUNK = 0.1  # of the GPU
_MOST_FOR_A_CHUNK = 512 * device_memory.MIB
_REFUSAL_HOLDS, _LARGE_REFUSAL_HOLDS = 0.5, 30.0  # seconds
_LARGE = 3  # chunks
_TRIES = 4
_IDLE_LOOKS = 2  # after backward, and before the next pass
_SMALL = device_memory.MIB  # torch has a pool of its own for these

_reserves: dict[torch.device, Reserve] = {}
_refusals: dict[torch.device, tuple[float, float]] = {}  # the size of the latest, and its time


class Reserve:
    """Room on the GPU for one chunk at a time. It is held in parts, so that a chunk's result can stay among them."""

    idle = 0  # the looks since it was used

    def __init__(self, device: torch.device) -> None:
        self._device, self._size = device, chunk_bytes(device) // _PARTS
        self._parts: list[UntypedStorage] = []  # tensors in a list would pass for collected outputs
        self._most, self._next_try, self._lock = 0, 0.0, threading.Lock()
        self._chunks = 0  # of the operation that is running

    def begin(self, make_room: Callable[[int], object]) -> None:
        """For one operation."""
        self.idle = self._chunks = 0
        self.fill(make_room)

    def fill(self, make_room: Callable[[int], object] | None = None) -> None:
        """If much of it is missing, and that was not tried a moment ago."""
        if 2 * self._most <= _PARTS and time.monotonic() > self._next_try:
            start = time.monotonic()
            if not self.take(_PARTS) and make_room and make_room((_PARTS - self._most + 1) * self._size):
                self.take(_PARTS)
            self._next_try = time.monotonic() + max(_REFUSAL_HOLDS, 10 * (time.monotonic() - start))

    def take(self, count: int | None = None) -> bool:
        """Back to as many parts as it had, or up to a count. Returns whether it has got them."""
        wanted = self._most if count is None else count
        self._most = self._hold(wanted)
        return self._most == wanted

    def run(self, op: AtenOp, *args: Any, **kwargs: Any) -> Any:
        """With the reserve free for it, and with copies there of the arguments that are in host memory.

        The whole result is allocated after the first chunk. It must not take the reserve, nor leave free host memory
        in torch's cache, where a workspace would find it.
        """
        self._chunks += 1
        if self._chunks <= 2:
            torch.cuda.empty_cache()
        self._parts.clear()
        room = self._size * self._most
        fits = [isinstance(each, Tensor) and each.nbytes < room and is_on_host(each) for each in args]
        result = op(*(_copy(a) if is_small else a for a, is_small in zip(args, fits, strict=True)), **kwargs)
        if self._chunks == 1:
            self._hold(self._most - 1 - sum(each.nbytes for each in trees.tensors(result)) // self._size)
        return result

    def _hold(self, count: int) -> int:
        with self._lock:
            while len(self._parts) < count and (part := on_the_gpu([self._size], self._device)):
                self._parts.append(part[0].untyped_storage())
            return len(self._parts)


def of(device: torch.device) -> Reserve:
    return _reserves.get(device) or _reserves.setdefault(device, Reserve(device))


def look() -> None:
    """Between two passes, when there is room. A reserve that is in use is filled, and another is given up."""
    _limit_on.cache_clear()
    for device in [device for device, (size, _) in list(_refusals.items()) if not _is_large(size, device)]:
        _refusals.pop(device, None)
    for device, each in list(_reserves.items()):
        each.idle += 1
        if each.idle > _IDLE_LOOKS:
            _reserves.pop(device, None)
        else:
            each.fill()


def forget_refusals() -> None:
    _refusals.clear()


def _is_large(size: float, device: torch.device) -> bool:
    return size > _LARGE * chunk_bytes(device)


def release() -> None:
    _reserves.clear()
    _limit_on.cache_clear()


def chunk_bytes(device: torch.device) -> int:
    return max(device_memory.MIB, min(_MOST_FOR_A_CHUNK, int(_SHARE_FOR_A_CHUNK * _limit_on(device))))


def has_room(size: int, device: torch.device, on_host: int) -> bool:
    """By torch's figures, of which so many bytes are in host memory. It asks the allocator for nothing."""
    return device_memory.stats_of(device).allocated - on_host + size + chunk_bytes(device) < _limit_on(device)


@cache
def _limit_on(device: torch.device) -> int:
    """As of this pass. The driver may take milliseconds to answer."""
    return device_memory.limit_on(device) if device.type == "cuda" else 0


def is_on_host(tensor: Tensor) -> bool:
    return tensors.is_plain(tensor) and fallback.holds(tensor.untyped_storage())


def is_large_on_host(tensor: Tensor) -> bool:
    """Chunks are no help for a small one."""
    return tensor.nbytes > _SMALL and is_on_host(tensor)


def was_refused(size: int, device: torch.device) -> bool:
    """Whether the GPU has had no room for so much, or less, a moment ago."""
    refused, when = _refusals.get(device, (math.inf, 0.0))
    return size >= refused and time.monotonic() < when + (
        _LARGE_REFUSAL_HOLDS if _is_large(refused, device) else _REFUSAL_HOLDS
    )


def on_the_gpu(sizes: list[int], device: torch.device) -> list[Tensor]:
    """Memory of each size; none, unless all of it is on the GPU."""
    return _try(lambda: [torch.empty(size, dtype=torch.uint8, device=device) for size in sizes], sum(sizes), device)


def copy_on_the_gpu(tensor: Tensor) -> Tensor:
    """Or the tensor itself, if there is no room."""
    return tensor if _refusals and was_refused(tensor.nbytes, tensor.device) else _copy(tensor)


def _copy(tensor: Tensor) -> Tensor:
    room = _try(lambda: [torch.empty_like(tensor)], tensor.nbytes, tensor.device)
    with torch_private.unobserved():
        return room[0].copy_(tensor) if room else tensor


def _try(allocate: Callable[[], list[Tensor]], size: int, device: torch.device) -> list[Tensor]:
    with (
        contextlib.suppress(torch.cuda.OutOfMemoryError),
        torch_private.unobserved(),
        fallback.using(fallback.Mode.GPU_ONLY),
    ):
        held: list[object] = []  # blocks in host memory that torch's cache has handed out
        while len(held) < _TRIES:
            if not any(map(is_on_host, found := allocate())):
                return found
            held.append(found)
        if size <= _SMALL:
            return []
    _refusals[device] = size, time.monotonic()
    return []
