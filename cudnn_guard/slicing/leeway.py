"""Whether the last slice may keep its graph until backward, which then need not compute that slice again.

The loss runs in between, and a block cannot recover from lack of memory there. So the graph is kept only where several
times all that earlier steps have allocated in between would still fit.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import Tensor

_MARGIN = 4
_LEAST_SHARE = 0.125  # of the memory in use, for what a step does only now and then


@dataclass(frozen=True)
class Reading:
    """Of the allocator, in bytes."""

    device: torch.device
    turnover: int  # all that was ever allocated; its growth bounds a peak, whose own counter is the user's to reset
    in_use: int
    room: int  # without the gaps between live tensors


class Leeway:
    """For one model and shape of input."""

    def __init__(self) -> None:
        self._most: int | None = None  # that a step has allocated between forward and backward

    def allows(self, now: Reading) -> bool:
        return self._most is not None and now.room >= max(_MARGIN * self._most, _LEAST_SHARE * now.in_use)

    def learn(self, after_forward: Reading) -> None:
        """At the start of backward."""
        now = read(after_forward.device)
        if now is not None and now.turnover >= after_forward.turnover:  # or the user has reset the statistics
            self._most = max(self._most or 0, now.turnover - after_forward.turnover)


def read_for(tensors: Iterable[Tensor]) -> Reading | None:
    devices = {tensor.device for tensor in tensors}
    return read(devices.pop()) if len(devices) == 1 else None


def read(device: torch.device) -> Reading | None:
    """Only torch's own CUDA allocator counts what is needed."""
    if device.type != "cuda" or torch.cuda.get_allocator_backend() != "native":
        return None
    counts = torch.cuda.memory_stats(device)
    in_use = counts["allocated_bytes.all.current"]
    room = limit_on(device, counts["reserved_bytes.all.current"]) - in_use - counts["inactive_split_bytes.all.current"]
    return Reading(device, counts["allocated_bytes.all.allocated"], in_use, room)


def limit_on(device: torch.device, reserved: int) -> int:
    """The most that this process could hold."""
    free, total = torch.cuda.mem_get_info(device)
    fraction = getattr(torch.cuda, "get_per_process_memory_fraction", lambda _: 1.0)(device)
    return int(min(free + reserved, total * fraction))
