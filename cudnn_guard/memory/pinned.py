"""Pinned buffers for copies of saved tensors.

torch's own pinned allocator rounds up to powers of two and keeps what it has got, so it could hold to no limit.
"""

from __future__ import annotations

import contextlib
import ctypes
import math
import mmap
import threading
import time
import weakref
from bisect import bisect_left, insort
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor

from cudnn_guard import torch_private
from cudnn_guard.allocator import fallback

_PORTABLE = 1
_GROWTH = 1.25  # where a spare buffer is a little too small, the next tensor may be larger still


@dataclass(eq=False)
class _Buffer:
    """Pinned memory, which a fork does not copy."""

    tensor: Tensor
    unpin: Callable[[], object]
    size: int
    device: torch.device
    borrower: Callable[[], object]  # a weak reference; the buffer is spare once that has ended
    used_at: float = field(default_factory=time.monotonic)


@dataclass
class _Pool:
    """The buffers of the process. Pinning one anew would take longer than the copy."""

    buffers: list[_Buffer] = field(default_factory=list)  # by size
    most_lent: int = 0  # bytes
    used_at: float = 0.0  # when a buffer was last asked for


_SIZE = attrgetter("size")
_lock = threading.RLock()
pool = _Pool()


def take(size: int, device: torch.device, limit: fallback.Limit, borrower: object) -> Tensor | None:
    """So many bytes for copies from that device, for as long as the borrower lives. None beyond the limit."""
    with _lock:
        pool.used_at = time.monotonic()
        if limit is not None and fallback.pinned() > limit:  # an earlier guard has allowed more
            drop_spare()
        for each in pool.buffers[bisect_left(pool.buffers, size, key=_SIZE) :]:
            if each.size <= 2 * size and each.borrower() is None and each.device == device:
                each.borrower, each.used_at = weakref.ref(borrower), pool.used_at
                return each.tensor[:size]
        spare = [each for each in pool.buffers if each.borrower() is None]
        spare_bytes = _bytes_of(spare)
        pool.most_lent = max(pool.most_lent, _bytes_of(pool.buffers) - spare_bytes + size)
        room = fallback.room(limit)
        if room < size or spare_bytes > 2 * pool.most_lent:  # where shapes keep changing, spares pile up
            drop_spare()
            fallback.drop_spare()
            room = fallback.room(limit)
        is_growing = any(size < _GROWTH * each.size < _GROWTH * size for each in spare)
        length = int(_GROWTH * size) if is_growing and room > _GROWTH * size else size
        if room < size or (made := _pin(length, device)) is None:
            return None
        insort(pool.buffers, _Buffer(*made, length, device, weakref.ref(borrower)), key=_SIZE)
        fallback.count_buffers(length)
        return made[0][:size]


def drop_spare(used_before: float = math.inf) -> None:
    with _lock:
        for each in [each for each in pool.buffers if each.used_at < used_before and each.borrower() is None]:
            pool.buffers.remove(each)
            fallback.count_buffers(-each.size)
            if each.device.type == "cuda":
                with contextlib.suppress(RuntimeError):  # the context is dead, or belongs to the parent of a fork
                    torch.cuda.synchronize(each.device)
                    each.unpin()


def _bytes_of(buffers: list[_Buffer]) -> int:
    return sum(each.size for each in buffers)


def _pin(size: int, device: torch.device) -> tuple[Tensor, Callable[[], object]] | None:
    """The memory, and what frees it. The C file is five times as fast at this."""
    library = fallback.library if device.type == "cuda" else None
    if library is not None and (address := library.c.pin_memory(size)):
        return _tensor_on((ctypes.c_char * size).from_address(address)), partial(library.c.unpin_memory, address, size)
    tensor = _tensor_on(mmap.mmap(-1, size))
    runtime: Any = torch.cuda.cudart() if device.type == "cuda" else None
    if runtime and int(runtime.cudaHostRegister(tensor.data_ptr(), size, _PORTABLE)):
        with contextlib.suppress(RuntimeError):  # the next launch would report this error as its own
            torch.zeros(1, device=device)
        return None
    return tensor, lambda: runtime.cudaHostUnregister(tensor.data_ptr())


def _tensor_on(memory: Any) -> Tensor:
    with torch_private.unobserved(), torch_private.without_overrides():
        return torch.frombuffer(memory, dtype=torch.uint8)
