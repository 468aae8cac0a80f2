"""Whether the last micro-batch may keep its graph until backward, which then need not compute that micro-batch again.

The loss runs in between, and a block cannot recover from lack of memory there. So the graph is kept only where several
times all that earlier steps have allocated in between would still fit.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import Tensor

from cudnn_guard.state.device_memory import limit_on

_MARGIN = 4
_LEAST_SHARE = 0.125  # of the memory in use, for what a step does only now and then


@dataclass(frozen=True)
class AllocatorStats:
    """A reading of the allocator, in bytes."""

    device: torch.device
    turnover: int  # all that was ever allocated; its growth bounds a peak, whose own counter is the user's to reset
    in_use: int
    room: int  # without the gaps between live tensors


class Headroom:
    """The room that the loss needs, for one model and shape of input."""

    def __init__(self) -> None:
        self._most: int | None = None  # that a step has allocated between forward and backward

    def allows(self, now: AllocatorStats) -> bool:
        return self._most is not None and now.room >= max(_MARGIN * self._most, _LEAST_SHARE * now.in_use)

    def learn(self, after_forward: AllocatorStats) -> None:
        """Note what the loss has allocated, at the start of backward."""
        now = read(after_forward.device)
        if now is not None and now.turnover >= after_forward.turnover:  # or the user has reset the statistics
            self._most = max(self._most or 0, now.turnover - after_forward.turnover)


def read_for(tensors: Iterable[Tensor]) -> AllocatorStats | None:
    devices = {tensor.device for tensor in tensors}
    return read(devices.pop()) if len(devices) == 1 else None


def read(device: torch.device) -> AllocatorStats | None:
    """The allocator's counters. Only torch's own CUDA allocator has them."""
    if device.type != "cuda" or torch.cuda.get_allocator_backend() != "native":
        return None
    counts = torch.cuda.memory_stats(device)
    in_use = counts["allocated_bytes.all.current"]
    room = limit_on(device) - in_use - counts["inactive_split_bytes.all.current"]
    return AllocatorStats(device, counts["allocated_bytes.all.allocated"], in_use, room)
