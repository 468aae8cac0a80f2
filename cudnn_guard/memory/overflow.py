"""A pool of host memory that torch's allocator turns to when the GPU is full. Kernels use it by its address.

The allocator takes only blocks that the pool already holds, so the pool is filled ahead. Its two callbacks are
functions of the C library: Python ones would wait for the GIL while they hold the allocator's lock.
"""

from __future__ import annotations

import ctypes
import inspect
import mmap
import sys
import time
from functools import cache
from typing import Any

import torch
from torch import Tensor

from cudnn_guard import torch_private
from cudnn_guard.memory import fragmentation, pinned
from cudnn_guard.state import device_memory, tensors
from cudnn_guard.state.device_memory import MIB
from cudnn_guard.state.weak import WeakIdDict

_SMALL = MIB  # requests up to this size have segments of their own, of twice the size
_SMALL_SEGMENTS = 16
_GRAIN = 32 * MIB
_UNTOUCHED = 0x7A5C_3E1F_7FF1_C0DE
_LOOK_EVERY = 1.0  # seconds

pools: dict[torch.device, Pool] = {}  # empty while all is well


def why_impossible(device: torch.device) -> str | None:
    pool_type = getattr(torch.cuda, "MemPool", None)
    if not (pool_type and "use_on_oom" in inspect.signature(pool_type).parameters and torch_private.custom_allocator):
        return f"torch {torch.__version__} cannot overflow into host memory, which needs 2.8"
    if sys.platform != "linux" or torch.version.hip:
        return "only CUDA on Linux can overflow into host memory"
    if torch.cuda.get_allocator_backend() != "native":
        return "only torch's native allocator can overflow into host memory"
    return why_pointless(device)


def why_pointless(device: torch.device) -> str | None:
    shared = device.type == "cuda" and torch.cuda.get_device_properties(device).is_integrated
    return "this GPU shares the host's memory" if shared else None


def pool_on(device: torch.device, holder: object) -> Pool:
    """It lasts for as long as any holder does, or any tensor in it."""
    pool = pools.get(device) or pools.setdefault(device, Pool(device))
    pool.holders.put(holder, True)
    return pool


def let_go(holder: object) -> None:
    for pool in pools.values():
        if pool.holders.entries.pop(id(holder), None):
            pool.next_look = 0.0


def holds(tensor: Tensor) -> bool:
    pool = pools.get(tensor.device)
    return pool is not None and tensors.is_plain(tensor) and pool.holds(tensor)


def could_help(device: torch.device, request: int, limit: int | None) -> bool:
    """Not beyond the limit, and only if it is torch's allocator that has failed since the pool last grew."""
    seen = pools[device].failures if device in pools else 0
    return 0 < request <= pinned.room(limit) + pinned.spare() and _failures(device) != seen


def grow(device: torch.device, holder: object, limit: int | None, request: int) -> bool:
    """After a failed allocation of so many bytes."""
    if not could_help(device, request, limit):
        return False
    pool = pool_on(device, holder)
    pool.failures = _failures(device)
    return pool.grow(0 if request <= _SMALL else max(request, pool.size // 8, 8 * _GRAIN), limit)


def close_unneeded() -> None:
    for device, pool in list(pools.items()):
        if not pool.holders.entries and time.monotonic() > pool.next_look:
            pool.next_look = time.monotonic() + _LOOK_EVERY
            if not pool.allocated():
                pools.pop(device).close()


class Pool:
    """The host memory behind one GPU."""

    def __init__(self, device: torch.device) -> None:
        self.device, self.size, self.next_look = device, 0, 0.0
        self.holders: WeakIdDict[bool] = WeakIdDict()
        self._segments: dict[int, int] = {}  # the sizes by address
        self.failures = 0  # of the allocator, when it last grew
        self.is_reported = False
        self.told: WeakIdDict[bool] = WeakIdDict()  # the models that know of its use
        self._raised_cap: tuple[float, float] | None = None  # the user's fraction, and ours
        with torch.cuda.device(device), fragmentation.plain_segments():
            self._pool: Any = torch.cuda.MemPool(_allocator(), use_on_oom=True)

    def holds(self, tensor: Tensor) -> bool:
        address = tensor.untyped_storage().data_ptr()
        return any(0 <= address - start < size for start, size in self._segments.items())

    def was_used(self, wait: bool = False) -> bool:
        """The allocator hands a segment out from its start, where a mark lies until a kernel writes there.

        The host may be ahead of that kernel, so a "no" is certain only with `wait`.
        """
        if wait and not self.was_used():
            torch.cuda.current_stream(self.device).synchronize()
        return any(ctypes.c_uint64.from_address(start).value != _UNTOUCHED for start in self._segments)

    def allocated(self) -> int:
        return sum(segment["active_size"] for segment in self._snapshot())

    def grow(self, size: int, limit: int | None) -> bool:
        """By one segment for large tensors, and a few for small ones."""
        small = 2 * _SMALL * _SMALL_SEGMENTS
        if size + small > pinned.room(limit):
            pinned.drop_spare()
        size = min(-(-size // _GRAIN) * _GRAIN, (pinned.room(limit) - small) // _GRAIN * _GRAIN)
        if size < 0:
            return False
        taken = self._fill([size] * bool(size) + [_SMALL] * 2 * _SMALL_SEGMENTS)
        new = {
            each["address"]: each["total_size"] for each in self._snapshot() if each["address"] not in self._segments
        }
        for address, length in new.items():
            _libc().madvise(ctypes.c_void_p(address), ctypes.c_size_t(length), mmap.MADV_HUGEPAGE)
            self._segments[address] = length
            ctypes.c_uint64.from_address(address).value = _UNTOUCHED
        self._set_size(sum(self._segments.values()))
        if not all(pinned.pin(address, length) for address, length in new.items()):
            _unusable.append(taken)  # a kernel that got this memory would kill the context
            return False
        return bool(new)

    def close(self) -> None:
        torch.cuda.synchronize(self.device)
        del self._pool
        torch.cuda.empty_cache()
        kept = {segment["address"] for segment in torch.cuda.memory_snapshot()}
        for address in self._segments.keys() - kept:
            pinned.unpin(address, self.device)
            _libc().free(ctypes.c_void_p(address))
        self._set_size(0)

    def _fill(self, sizes: list[int]) -> list[torch.UntypedStorage]:
        """The blocks that are free already are taken too, or they would serve these requests."""
        stream = torch.cuda.current_stream(self.device).cuda_stream
        blocks = (block for each in self._snapshot() if each["stream"] == stream for block in each["blocks"])
        free = sorted((block["size"] for block in blocks if block["state"] == "inactive"), reverse=True)
        torch.cuda.empty_cache()
        self._set_size(self.size + sum(sizes) + 2 * _GRAIN)
        taken = []
        try:
            with fragmentation.plain_segments(), torch.cuda.use_mem_pool(self._pool, self.device):
                for size in (*(size for size in free if sizes[0] > _SMALL and size >= sizes[0]), *sizes):
                    taken.append(torch.UntypedStorage(size, device=self.device))
        except torch.cuda.OutOfMemoryError:
            self.failures += 1
        return taken

    def _snapshot(self) -> list[dict[str, Any]]:
        segments: list[dict[str, Any]] = self._pool.snapshot()
        return segments

    def _set_size(self, size: int) -> None:
        """The pool counts against `set_per_process_memory_fraction`, so such a cap rises and falls with it."""
        self.size = device_memory.overflow_bytes[self.device] = size
        now = torch.cuda.get_per_process_memory_fraction(self.device)
        users = self._raised_cap[0] if self._raised_cap and self._raised_cap[1] == now else now
        if users < 1:
            total = torch.cuda.mem_get_info(self.device)[1]
            torch.cuda.set_per_process_memory_fraction(min(users + size / total, 0.9999), self.device)
            self._raised_cap = users, torch.cuda.get_per_process_memory_fraction(self.device)


_unusable: list[object] = []


def _failures(device: torch.device) -> int:
    return int(torch.cuda.memory_stats(device)["num_ooms"])


@cache
def _libc() -> ctypes.CDLL:
    return ctypes.CDLL(None)


@cache
def _allocator() -> Any:
    """`valloc` ignores the device and the stream. `labs` frees nothing, since the memory must be unpinned first."""
    allocate, free = (ctypes.cast(function, ctypes.c_void_p).value for function in (_libc().valloc, _libc().labs))
    return torch_private.custom_allocator(allocate, free)
