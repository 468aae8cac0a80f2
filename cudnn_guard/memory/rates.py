"""How fast this machine's GPU, bus and Python are. They are measured once, when a GPU first runs short."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch

from cudnn_guard import torch_private
from cudnn_guard.allocator import fallback
from cudnn_guard.memory import pinned, reserve

_SIDE = 2048  # of the matrices that are multiplied and copied


class Rates(NamedTuple):
    """All for one millisecond."""

    memory: float  # bytes, read or written
    bus: float  # bytes, one way
    single: float  # floating-point operations of a product in float32
    half: float
    calls: float  # of a tiny operation, from Python


_TYPICAL = Rates(memory=1e9, bus=2.5e7, single=2e10, half=1.5e11, calls=200)
_SIMULATED = _TYPICAL._replace(bus=1.0, calls=1e12)  # on the CPU, a copy runs beside nothing
_measured: dict[torch.device, Rates] = {}


def of(device: torch.device, limit: fallback.Limit) -> Rates:
    """Typical ones, until the GPU has room to measure its own."""
    if device.type != "cuda":
        return _SIMULATED
    if device not in _measured and (room := reserve.on_the_gpu([2 * 4 * _SIDE**2], device)):
        _measured[device] = _TYPICAL
        with contextlib.suppress(RuntimeError), torch_private.unobserved(), torch_private.without_autocast():
            _measured[device] = _measure(room[0].zero_(), limit)
    return _measured.get(device, _TYPICAL)


def _measure(room: torch.Tensor, limit: fallback.Limit) -> Rates:
    first, second = room.chunk(2)
    stream, types = torch.cuda.current_stream(room.device), (torch.float32, torch.float16)
    matrices = {dtype: [each.view(dtype)[: _SIDE**2].view(_SIDE, _SIDE) for each in (first, second)] for dtype in types}

    def product(dtype: torch.dtype) -> None:
        torch.mm(matrices[dtype][0], matrices[dtype][0], out=matrices[dtype][1])

    def milliseconds(run: Callable[[], object]) -> float:
        run()
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        product(torch.float32)  # the GPU stays busy while Python queues the rest
        stream.record_event(start)
        for _ in range(4):
            run()
        stream.record_event(end).synchronize()
        return float(start.elapsed_time(end)) / 4

    def products(dtype: torch.dtype) -> float:
        return 2 * _SIDE**3 / milliseconds(partial(product, dtype))

    host = None if limit == 0 else pinned.take(room.nbytes, room.device, limit, first)
    data = room.untyped_storage()
    bus = _TYPICAL.bus if host is None else room.nbytes / milliseconds(lambda: host.copy_(data, non_blocking=True))
    memory = room.nbytes / milliseconds(lambda: second.copy_(first))
    single, half = map(products, types)
    tiny, times = first[:1], [time.perf_counter()]
    for _ in range(21):
        tiny.add(1)
        times.append(time.perf_counter())
    median = sorted(map(float.__sub__, times[1:], times))[10]
    return Rates(memory, bus, single, half, 1e-3 / median)
