"""How much room a GPU has, and making more."""

from __future__ import annotations

import contextlib
import gc
import time
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from cudnn_guard.allocator import fallback
from cudnn_guard.state.weak import WeakIdDict

MIB = 2**20
_SHARE_FOR_COLLECTING = 0.2  # of the time, at most, where faults come thick and fast
_next_collection = 0.0

dispensable: WeakIdDict[Any] = WeakIdDict()  # held only to save time, and so released first


def release(collect: bool) -> None:
    """Empty torch's cache. `collect` also frees the tensors in cycles, which is too slow for every attempt."""
    global _next_collection
    dispensable.entries.clear()
    if collect and (start := time.monotonic()) >= _next_collection:
        gc.collect()
        _next_collection = start + (time.monotonic() - start) / _SHARE_FOR_COLLECTING
    with contextlib.suppress(RuntimeError):
        torch.cuda.empty_cache()


def gpu_for(tensors: Iterable[Tensor]) -> torch.device | None:
    """The GPU whose room matters. A batch may still be on the host."""
    current = torch.device("cuda", torch.cuda.current_device()) if torch.cuda.is_initialized() else None
    return next((tensor.device for tensor in tensors if tensor.is_cuda), current)


class Stats(NamedTuple):
    """Of torch's allocator, which counts host memory as the GPU's."""

    allocated: int  # bytes
    reserved: int
    retries: int  # after emptying the cache
    refusals: int  # also those that cuDNN has answered with a leaner engine


def stats_of(device: torch.device) -> Stats:
    """`memory_allocated` and its like each flatten and sort all statistics."""
    if not (found := torch.cuda.memory_stats_as_nested_dict(device) if device.type == "cuda" else None):
        return Stats(0, 0, 0, 0)
    allocated, reserved = (found[name]["all"]["current"] for name in ("allocated_bytes", "reserved_bytes"))
    return Stats(allocated, reserved, found["num_alloc_retries"], found["num_ooms"])


def limit_on(device: torch.device, stats: Stats | None = None) -> int:
    """The most that this process could hold."""
    free, total = torch.cuda.mem_get_info(device)
    fraction = getattr(torch.cuda, "get_per_process_memory_fraction", lambda _: 1.0)(device)
    return int(min(free + (stats or stats_of(device)).reserved - fallback.on_host(device), total * fraction))


def room_on(device: torch.device | None) -> int | None:
    """The bytes that this process could still allocate."""
    if device is None:
        return None
    stats = stats_of(device)
    # torch does not say how much of the host memory is in use, so all of it may be free.
    return limit_on(device, stats) - min(stats.allocated, stats.reserved - fallback.on_host(device))
