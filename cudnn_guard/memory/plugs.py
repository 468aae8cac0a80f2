"""Taking the free parts of the host segments that a lasting tensor holds on to, so that no busy tensor gets them."""

from __future__ import annotations

import contextlib

import torch

from cudnn_guard.allocator import fallback
from cudnn_guard.state import device_memory

held: list[tuple[int, int, int]] = []  # address, size and device


def bytes_on(device: torch.device) -> int:
    """torch counts them as allocated."""
    return sum(size for _, size, index in held if index == device.index)


def remove() -> None:
    while held:
        torch.cuda.caching_allocator_delete(held.pop()[0])


def insert() -> None:
    """The cache must be empty."""
    if fallback.library is None or not fallback.on_host():
        return
    bytes_on_host, wrong = fallback.library.c.bytes_on_host, list[int]()
    holes = [
        (block["size"], segment["device"], segment["stream"])
        for segment in torch.cuda.memory_snapshot()
        if segment["stream"] != fallback.STREAM_OF_MOVED and bytes_on_host(segment["address"], segment["total_size"])
        for block in segment["blocks"]
        if block["state"] == "inactive" and (block["size"] > device_memory.MIB) == (segment["segment_type"] == "large")
        if 4 * bytes_on_host(block["address"], block["size"]) > block["size"]
    ]
    for hole in sorted(holes, reverse=True):  # or a small plug that misses its hole would spoil a large one
        with fallback.using(fallback.Mode.GPU_ONLY), contextlib.suppress(torch.cuda.OutOfMemoryError):
            for _ in range(8):  # a hole on the GPU may be of the same size
                address = torch.cuda.caching_allocator_alloc(*hole)
                if bytes_on_host(address, hole[0]):
                    held.append((address, *hole[:2]))
                    break
                wrong.append(address)
    for address in wrong:
        torch.cuda.caching_allocator_delete(address)
