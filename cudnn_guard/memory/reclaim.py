"""Keeping a GPU's memory for what is hot, between passes.

torch caches a host segment like any other and would hand it out for ever, so those are given back. And lasting tensors
make way for as much work as the program has shown to need.
"""

from __future__ import annotations

import contextlib
import threading
import time
from dataclasses import dataclass, field
from typing import NamedTuple

import torch

from cudnn_guard.allocator import fallback
from cudnn_guard.engine.scope import open_scopes
from cudnn_guard.environment import health
from cudnn_guard.memory import fragmentation, movable, optimizer_step, pinned, placement, reserve, saved
from cudnn_guard.state import device_memory

_LONGEST_WAIT = 1024  # looks
_CALM_LOOKS = 6  # with no use of host memory, after which its spare part goes
_RECURRING = 10.0  # seconds; a guard that is entered again so soon finds its spare memory
_STALE = 120.0  # seconds, for a spare buffer
# Shares of a GPU.
_MARGIN = 0.04
_LEAST_WORK = 0.15
_WORK_UNDER_A_REMEDY = 0.25
_IDLE_AHEAD = 0.3  # what piles up would otherwise overflow again at once
_ROOMY = 0.125


class _Usage(NamedTuple):
    """In bytes."""

    limit: int
    allocated: int  # on the GPU and in host memory


@dataclass(eq=False)
class _Gpu:
    """What is known of one that has overflowed. Emptying torch's cache is slow, so the waits for that grow."""

    device: torch.device
    work: float = 0.0  # the bytes that the program needs beyond what it holds between passes
    resting: int = 0  # the bytes that were in host memory after the last flush
    room: float = 0.0  # at the last flush
    outcome: placement.Outcome = field(default_factory=placement.Outcome)
    looks: int = 0  # since the last flush
    wait: int = 1
    roomy_looks: int = 0  # in a row
    patience: int = 4  # roomy looks, before tensors come back
    window: int = 16  # looks without an overflow, which show what the work needs
    is_dirty: bool = True  # whether anything has overflowed since the last flush
    is_unarranged: bool = True  # since lasting tensors were last placed
    has_a_remedy: bool = False  # later calls will need less than the peak shows
    wants_state_out: bool = False


@dataclass
class _State:
    gpus: dict[torch.device, _Gpu] = field(default_factory=dict)
    moves: int = 0
    calm_looks: int = 0
    plugs: list[int] = field(default_factory=list)
    left_at: float = -_RECURRING  # when the last guard ended with anything to give back
    timer: threading.Timer | None = None


_state = _State()
_lock = threading.Lock()
gpus = _state.gpus


def moves() -> int:
    """Counts up whenever lasting tensors have moved."""
    return _state.moves


def room_on(device: torch.device) -> float | None:
    """The bytes that are free on a GPU, be it real or simulated."""
    if device.type != "cuda":
        return min((gpu.room() for gpu in fallback.simulated), default=None)
    usage, gpu = _usage(device), gpus.get(device)
    return usage.limit - usage.allocated + min(gpu.resting if gpu else 0, fallback.on_host(device))


def note_use() -> None:
    _state.calm_looks = 0
    optimizer_step.begin()
    for device in fallback.overflowed_devices():
        gpu = gpus.get(device) or gpus.setdefault(device, _Gpu(device))
        gpu.is_dirty = gpu.is_unarranged = True


def note_remedy(needs_less: bool) -> None:
    """Later calls will run otherwise, so the next look flushes."""
    for gpu in list(gpus.values()):
        gpu.wait, gpu.has_a_remedy = 1, gpu.has_a_remedy or needs_less
    reserve.release()


def want_state_out(device: torch.device, work: float) -> None:
    """For so much work, the optimizer's state is cheaper to give up than saved tensors."""
    gpu = gpus.get(device) or gpus.setdefault(device, _Gpu(device, is_dirty=False, is_unarranged=False))
    gpu.work, gpu.wants_state_out = max(gpu.work, work), True
    optimizer_step.begin()


def look(may_move: bool = False) -> None:
    """Between two passes, when most of their tensors are free. With `may_move`, no graph waits for backward."""
    if health.is_capturing() or not _lock.acquire(blocking=False):
        return
    try:
        saved.end_abandoned_copies()
        _state.calm_looks = 0 if pinned.was_used() else _state.calm_looks + 1
        for gpu in list(gpus.values()):
            _look_at(gpu, may_move)
        reserve.release_unused()
        pinned.drop_spare(unused_for=_STALE)
        if _state.calm_looks >= _CALM_LOOKS:
            _drop_spare()
            if not fallback.on_host():
                gpus.clear()
                fragmentation.allow_if_unneeded()
                if not fragmentation.holders:
                    fallback.end_the_reserve()
    finally:
        _lock.release()


def after_ended_plans() -> None:
    fragmentation.allow_if_unneeded()
    if not (fragmentation.holders or fallback.pinned()):
        fallback.end_the_reserve()


def flush() -> None:
    """At once, for a pass that is to learn what fits."""
    with _lock:
        if any(fallback.on_host(gpu.device) > gpu.resting for gpu in list(gpus.values())):
            _flush()


def after_the_last_guard() -> None:
    """No code outside a guard gets a cached host segment. What is spare goes at once, or soon if this recurs."""
    state, now = _state, time.monotonic()
    reserve.release()
    saved.end_abandoned_copies()
    optimizer_step.end()
    if not health.is_capturing() and (state.plugs or any(gpu.is_dirty for gpu in list(gpus.values()))):
        with _lock:
            _flush(plugs=False)
    if now > state.left_at + _RECURRING:
        _let_go()
    elif state.timer is None or not state.timer.is_alive():
        _let_go_later()
    state.left_at = now


def _look_at(gpu: _Gpu, may_move: bool) -> None:
    limit, allocated = _usage(gpu.device)
    gpu.looks += 1
    if gpu.has_a_remedy:
        _flush()
        fallback.set_peak(gpu.device, min(fallback.peak(gpu.device), allocated + _WORK_UNDER_A_REMEDY * limit))
        gpu.has_a_remedy = False
    room, peak = limit - allocated + gpu.resting, fallback.peak(gpu.device)
    work = peak - allocated + _MARGIN * limit
    may_gain = (
        may_move and gpu.is_unarranged and not gpu.outcome.is_exhausted and (gpu.outcome.moved_out or gpu.wait < 5)
    )
    if may_gain or (gpu.is_dirty and (gpu.looks >= gpu.wait or room > gpu.room + _ROOMY * limit)):
        _flush()
        gpu.wait = min(4 * gpu.wait, _LONGEST_WAIT)
        if may_move and gpu.is_unarranged:
            gpu.work = max(gpu.work, work, _LEAST_WORK * limit)
            gpu.patience *= 4 if gpu.outcome.moved_back > gpu.outcome.moved_out else 1  # they came back too soon
            _arrange(gpu, _LEAST_WORK, may_take_weights=True)
    elif may_move and gpu.wants_state_out:
        _flush()
        _arrange(gpu, 0.0, may_take_weights=False)
    elif may_move and gpu.resting and not gpu.is_dirty:
        if gpu.looks >= gpu.window:
            _flush()
            fallback.set_peak(gpu.device, 0)
            gpu.work, gpu.window, gpu.wait = min(gpu.work, work), min(2 * gpu.window, _LONGEST_WAIT), 1
        is_roomy = room - gpu.work > min(gpu.resting, _ROOMY * limit if gpu.outcome.busy_on_host else gpu.resting)
        gpu.roomy_looks = gpu.roomy_looks + 1 if is_roomy else 0
        if gpu.roomy_looks >= gpu.patience:
            _flush()
            _arrange(gpu, 0.0, may_take_weights=False)
            gpu.patience *= 1 if gpu.outcome.moved_back else 4


def _arrange(gpu: _Gpu, least_work: float, may_take_weights: bool) -> None:
    limit, allocated = _usage(gpu.device)
    wanted = allocated + gpu.work - limit
    idle = wanted + _IDLE_AHEAD * limit if may_take_weights and wanted > 0 else 0.0
    target = placement.Target(allocated + least_work * limit - limit, wanted, idle, may_take_weights)
    gpu.outcome = placement.Outcome()
    if max(wanted, gpu.resting) >= device_memory.MIB:
        gpu.outcome = placement.arrange(gpu.device, target, _flush)
    if gpu.outcome.moved_out or gpu.outcome.moved_back:
        _state.moves += 1
        fragmentation.avoid(gpu, gpu.device)
        _flush()
        gpu.wait = 1
    gpu.work = min(gpu.work, gpu.room)  # or the next round would ask for what this one has declined, and more
    gpu.is_unarranged, gpu.wants_state_out, gpu.roomy_looks = False, False, 0
    fallback.set_peak(gpu.device, 0)


def _usage(device: torch.device) -> _Usage:
    if device.type != "cuda":
        return _Usage(*next((gpu.usage() for gpu in fallback.simulated), (0, 0)))
    allocated = torch.cuda.memory_stats_as_nested_dict(device)["allocated_bytes"]["all"]["current"]
    return _Usage(device_memory.limit_on(device), allocated)


def _let_go_later() -> None:
    def if_still_unused() -> None:
        if open_scopes or time.monotonic() < _state.left_at + _RECURRING:
            _let_go_later()
        else:
            with contextlib.suppress(RuntimeError):
                _let_go()

    _state.timer = threading.Timer(_RECURRING, if_still_unused)
    _state.timer.name, _state.timer.daemon = "cudnn_guard", True
    _state.timer.start()


def _let_go() -> None:
    _drop_spare()
    fragmentation.allow()
    fallback.end_the_reserve()
    if not fallback.on_host():
        gpus.clear()
        movable.calls.entries.clear()
        optimizer_step.has_overflowed = False


def _drop_spare() -> None:
    fallback.drop_spare()
    pinned.drop_spare()


def _flush(plugs: bool = True) -> None:
    saved.end_abandoned_copies()
    while _state.plugs:
        torch.cuda.caching_allocator_delete(_state.plugs.pop())
    torch.cuda.empty_cache()
    if plugs:
        _plug_holes()
    for gpu in list(gpus.values()):
        gpu.looks, gpu.is_dirty, gpu.resting = 0, False, fallback.on_host(gpu.device)
        gpu.room = room_on(gpu.device) or 0.0


def _plug_holes() -> None:
    """Take the free parts of the host segments that a lasting tensor holds on to, so that no busy tensor gets them."""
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
    with fallback.using(fallback.Mode.GPU_ONLY), contextlib.suppress(torch.cuda.OutOfMemoryError):
        for hole in sorted(holes):
            for _ in range(8):  # a hole on the GPU may be of the same size
                address = torch.cuda.caching_allocator_alloc(*hole)
                (_state.plugs if (is_plug := bytes_on_host(address, hole[0])) else wrong).append(address)
                if is_plug:
                    break
    for address in wrong:
        torch.cuda.caching_allocator_delete(address)
