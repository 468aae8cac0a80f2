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
from itertools import islice
from operator import attrgetter
from typing import Any

import torch
from torch import UntypedStorage

from cudnn_guard import torch_private
from cudnn_guard.allocator import fallback

_PORTABLE = 1
_ALIGNMENT = 256  # bytes
_GROWTH = 1.25  # where a spare block is a little too small, the next tensor may be larger still
_LARGEST_FOR_MANY = 2**28  # bytes of a block that is pinned for more than the tensor that asks


@dataclass(eq=False)
class _Block:
    """Pinned memory, which a fork does not copy. It is lent from its start, and comes back from its end."""

    storage: UntypedStorage
    unpin: Callable[[], object]
    size: int
    device: torch.device
    loans: list[tuple[Callable[[], object], int]] = field(default_factory=list)  # the borrower, weakly, and the end
    used_at: float = 0.0

    def used(self) -> int:
        loans = self.loans
        while loans and loans[-1][0]() is None:
            loans.pop()
        return loans[-1][1] if loans else 0


@dataclass
class _Pool:
    """The blocks of the process. Pinning takes six times as long as a copy, so tensors of any size share them."""

    blocks: list[_Block] = field(default_factory=list)  # by size
    most_lent: int = 0  # bytes
    used_at: float = 0.0  # when a buffer was last asked for


_SIZE = attrgetter("size")
_lock = threading.RLock()
pool = _Pool()


def take(size: int, device: torch.device, limit: fallback.Limit, borrower: object) -> UntypedStorage | None:
    """So many bytes for copies from that device, for as long as the borrower lives. None beyond the limit."""
    with _lock:
        pool.used_at = time.monotonic()
        if limit is not None and fallback.pinned() > limit:  # an earlier guard has allowed more
            drop_spare()
        large = islice(pool.blocks, bisect_left(pool.blocks, size, key=_SIZE), None)
        found = (each for each in large if each.used() + size <= each.size and each.device == device)
        if (block := next(found, None) or _add_block(size, device, limit)) is None:
            return None
        start, block.used_at = block.used(), pool.used_at
        block.loans.append((weakref.ref(borrower), start + size + -size % _ALIGNMENT))
        return block.storage[start : start + size]  # type: ignore[no-any-return]


def drop_spare(used_before: float = math.inf) -> None:
    with _lock:
        for each in [each for each in pool.blocks if each.used_at < used_before and not each.used()]:
            pool.blocks.remove(each)
            fallback.count_buffers(-each.size)
            if each.device.type == "cuda":
                with contextlib.suppress(RuntimeError):  # the context is dead, or belongs to the parent of a fork
                    torch.cuda.synchronize(each.device)
                    each.unpin()


def _add_block(size: int, device: torch.device, limit: fallback.Limit) -> _Block | None:
    block = _from_the_allocator(size, device, limit) or _pin_within(size, device, limit)
    if block is not None:
        insort(pool.blocks, block, key=_SIZE)
        fallback.count_buffers(block.size)
    return block


def _from_the_allocator(size: int, device: torch.device, limit: fallback.Limit) -> _Block | None:
    """What has overflowed in one call is spare in the next, which copies its tensors out instead."""
    library, length = fallback.library, ctypes.c_int64(size)
    if library is None or device.type != "cuda" or (limit is not None and fallback.pinned() > limit):
        return None
    return _block_at(address, length.value, device) if (address := library.c.give_spare_away(length)) else None


def _pin_within(size: int, device: torch.device, limit: fallback.Limit) -> _Block | None:
    spare, lent = [each.size for each in pool.blocks if not each.used()], sum(map(_Block.used, pool.blocks))
    pool.most_lent, room = max(pool.most_lent, lent + size), fallback.room(limit)
    if room < size or sum(spare) > 2 * pool.most_lent:  # where shapes keep growing, small blocks pile up
        drop_spare()
        fallback.drop_spare()
        room = fallback.room(limit)
    is_growing = any(size < _GROWTH * each.size < _GROWTH * size for each in pool.blocks)
    ample = max(int(_GROWTH * size) if is_growing else size, min(lent // 2, _LARGEST_FOR_MANY) // size * size)
    return _pin(ample if room > 2 * ample else size, device) if room >= size else None


def _pin(size: int, device: torch.device) -> _Block | None:
    """The C file is five times as fast at this."""
    library = fallback.library if device.type == "cuda" else None
    if library is not None and (address := library.c.pin_memory(size)):
        return _block_at(address, size, device)
    storage = _storage_on(mmap.mmap(-1, size))
    runtime: Any = torch.cuda.cudart() if device.type == "cuda" else None
    if runtime and int(runtime.cudaHostRegister(storage.data_ptr(), size, _PORTABLE)):
        with contextlib.suppress(RuntimeError):  # the next launch would report this error as its own
            torch.zeros(1, device=device)
        return None
    return _Block(storage, lambda: runtime.cudaHostUnregister(storage.data_ptr()), size, device)


def _block_at(address: int, size: int, device: torch.device) -> _Block:
    assert fallback.library is not None
    storage = _storage_on((ctypes.c_char * size).from_address(address))
    return _Block(storage, partial(fallback.library.c.unpin_memory, address, size), size, device)


def _storage_on(memory: Any) -> UntypedStorage:
    with torch_private.unobserved(), torch_private.without_overrides():
        return torch.frombuffer(memory, dtype=torch.uint8).untyped_storage()
