"""Keeping a GPU's memory for what is hot, between passes.

torch caches a host segment like any other and would hand it out for ever, so those are given back. And lasting tensors
make way for as much work as the program has shown to need.
"""

from __future__ import annotations

import contextlib
import threading
import time
from collections import deque
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch.nn import Module

from cudnn_guard.allocator import fallback
from cudnn_guard.engine.scope import open_scopes
from cudnn_guard.environment import health
from cudnn_guard.memory import fragmentation, movable, optimizer_step, pinned, placement, plugs, reserve, saved
from cudnn_guard.memory.movable import Use
from cudnn_guard.state import device_memory

_LONGEST_WAIT = 1024  # looks
_CALM_LOOKS = 8  # with no use of host memory, after which its spare part goes
_RECURRING = 10.0  # seconds; a guard that is entered again so soon finds its spare memory
_SECOND_WAIT = 4  # looks; and so it grows
_BUSY_CALLS = 2
_SMALL = 2 * device_memory.MIB  # a segment for small tensors
_SHARE_FOR_FLUSHING = 0.05  # of the time
_STALE = 60.0  # seconds, for spare host memory
# Shares of a GPU.
_MARGIN = 0.06
_LEAST_WORK = 0.15
_WORK_UNDER_A_REMEDY = 0.25
_AHEAD = 0.3  # what piles up would otherwise overflow again at once
_ROOMY = 0.125


class _Usage(NamedTuple):
    """In bytes."""

    limit: int
    allocated: int  # on the GPU and in host memory
    retries: int  # of the allocator


@dataclass(eq=False)
class _Gpu:
    """What is known of one that has overflowed. Emptying torch's cache is slow, so the waits for that grow."""

    device: torch.device
    work: float = 0.0  # the bytes that the program needs beyond what it holds between passes
    resting: int = 0  # the bytes of tensors that were in host memory after the last flush
    room: float = 0.0  # at the last flush
    arranged: int = 0  # the bytes that were allocated when lasting tensors were last placed
    segments: int = 0  # their bytes in host memory
    outcome: placement.Outcome = field(default_factory=placement.Outcome)
    looks: int = 0  # since the last flush
    wait: int = 1
    roomy_looks: int = 0  # in a row
    patience: int = 4  # roomy looks, before tensors come back
    window: int = 16  # looks without an overflow, which show what the work needs
    is_dirty: bool = False  # whether anything has overflowed since the last flush
    is_unarranged: bool = False  # since lasting tensors were last placed
    has_a_remedy: bool = False  # later calls will need less than the peak shows
    has_let_one_pass: bool = False  # an overflow that a single large input may have caused
    is_outdated: bool = False  # what was known of the models' calls
    collected: float = 0.0  # the work that collected outputs have been asked to make way for
    next_flush: float = 0.0  # the time from which one more is affordable
    retries: int = 0
    retried_looks: int = 0  # in a row
    most_retried_looks: int = 1  # before more state moves; it grows, since other streams' caches cause retries too

    def wait_longer(self) -> None:
        self.wait = min(_SECOND_WAIT * self.wait, _LONGEST_WAIT)


@dataclass
class _State:
    """What is known of all GPUs together."""

    gpus: dict[torch.device, _Gpu] = field(default_factory=dict)
    moves: int = 0
    calm_looks: int = 0
    used_at: float = 0.0  # of the latest overflow
    times: deque[float] = field(default_factory=lambda: deque(maxlen=_CALM_LOOKS))  # of the latest looks
    left_at: float = -_RECURRING  # when the last guard ended with anything to give back
    timer: threading.Timer | None = None


_state = _State()
_lock = threading.Lock()
gpus = _state.gpus


def moves() -> int:
    """Counts up whenever lasting tensors have moved."""
    return _state.moves


def limit_of(device: torch.device) -> int:
    return _usage(device).limit


def room_on(device: torch.device) -> float | None:
    """The bytes that are free on a GPU, be it real or simulated."""
    if device.type != "cuda":
        return min((gpu.room() for gpu in fallback.simulated), default=None)
    usage, gpu = _usage(device), gpus.get(device)
    return usage.limit - usage.allocated + min(gpu.resting if gpu else 0, fallback.on_host(device))


def held_in_a_call(device: torch.device, on_host: int) -> int:
    """As `held_on`, but quickly, and for a call that knows how many of its own bytes are in host memory."""
    if device.type != "cuda":
        return int(held_on(device))
    on_host += gpu.outcome.bytes_of() if (gpu := gpus.get(device)) else 0
    return device_memory.stats_of(device).allocated - plugs.bytes_on(device) - min(on_host, fallback.on_host(device))


def may_hold_operands() -> bool:
    """Whether a product or a convolution may find one of its own in host memory."""
    weights = (Use.IDLE, Use.FROZEN, Use.TRAINED)
    return has_strays() or (
        fallback.on_host() > 0 and any(each.outcome.bytes_of(*weights) for each in list(gpus.values()))
    )


def has_strays() -> bool:
    """Whether host memory holds more than was put there on purpose."""
    return fallback.on_host() > 0 and (not gpus or any(map(_has_strays, list(gpus.values()))))


def is_overfull(device: torch.device) -> bool:
    """Whether the program holds more than fits, beside the lasting tensors that have made way."""
    (limit, allocated, _), gpu = _usage(device), gpus.get(device)
    return allocated - (gpu.outcome.bytes_of() if gpu else 0) > limit


def is_dirty() -> bool:
    """Whether torch's cache may hold host memory that it would hand out."""
    return any(each.is_dirty for each in list(gpus.values()))


def has_overflowed_lately() -> bool:
    return bool(gpus) and _state.calm_looks < _CALM_LOOKS


def held_on(device: torch.device) -> float:
    """The bytes of the tensors on a GPU itself."""
    return limit_of(device) - (room_on(device) or 0)


def note_use(has_overflowed: bool = True) -> None:
    """Of host memory. What has gone there on purpose is in no cache from which a busy tensor could get it."""
    _state.calm_looks, _state.used_at = 0, time.monotonic()
    optimizer_step.chunking.begin()
    for device in fallback.overflowed_devices():
        gpu = gpus.get(device) or gpus.setdefault(device, _Gpu(device))
        gpu.is_dirty, gpu.is_unarranged = gpu.is_dirty or has_overflowed, gpu.is_unarranged or has_overflowed


def note_remedy(needs_less: bool) -> None:
    """Later calls will run otherwise, so the next look flushes."""
    for gpu in list(gpus.values()):
        gpu.wait, gpu.has_a_remedy = 1, gpu.has_a_remedy or needs_less
    reserve.release()


def want_room(device: torch.device, work: float, for_collected: float) -> None:
    """The optimizer's state and collected outputs are cheaper to give up than saved tensors, for so much work."""
    gpu = gpus.get(device) or gpus.setdefault(device, _Gpu(device))
    gpu.work, gpu.collected = max(gpu.work, work), for_collected
    optimizer_step.chunking.begin()


def note_call(model: Module, has_shrunk: bool) -> None:
    """A model that seemed idle when tensors were last placed may turn out to be the busiest.

    Where its input has shrunk to a fraction, the first overflow may be the only one. Moving would slow all later steps.
    """
    for gpu in list(gpus.values()) if has_shrunk else ():
        if gpu.is_unarranged and not gpu.has_let_one_pass:
            gpu.is_unarranged, gpu.has_let_one_pass = False, True
    if movable.note_call(model) == _BUSY_CALLS and len(movable.calls.entries) > 1:
        for gpu in list(gpus.values()):
            gpu.is_outdated |= gpu.outcome.bytes_of(Use.IDLE, Use.FROZEN) > 0


def look(may_move: bool = False) -> None:
    """Between two passes, when most of their tensors are free. With `may_move`, no graph waits for backward."""
    if health.is_capturing() or not _lock.acquire(blocking=False):
        return
    try:
        saved.end_abandoned_copies()
        _state.calm_looks += 1
        _state.times.append(time.monotonic())
        for gpu in list(gpus.values()):
            _look_at(gpu, may_move)
        reserve.look()
        if _state.calm_looks < _CALM_LOOKS:
            return
        if fallback.on_host() or pinned.pool.used_at > _state.times[0]:  # unpinning is slow, and so is pinning again
            pinned.drop_spare(used_before=min(_state.times[0], time.monotonic() - _STALE))
            if time.monotonic() > _state.used_at + _STALE:
                fallback.drop_spare()
        else:
            _drop_spare()
            gpus.clear()
            after_ended_plans()
    finally:
        _lock.release()


def after_ended_plans() -> None:
    fragmentation.allow_if_unneeded()
    if not (fragmentation.holders or fallback.pinned()):
        fallback.end_the_reserve()


def flush() -> None:
    """At once, for a pass that is to learn what fits."""
    with _lock:
        if has_strays():
            _flush()


def flush_if_affordable() -> None:
    """What has overflowed since the last flush."""
    is_due = any(gpu.is_dirty and time.monotonic() > gpu.next_flush for gpu in list(gpus.values()))
    if is_due and not health.is_capturing():
        flush()


def after_the_last_guard() -> None:
    """No code outside a guard gets a cached host segment. What is spare goes at once, or soon if this recurs."""
    state, now = _state, time.monotonic()
    reserve.release()
    saved.end_abandoned_copies()
    optimizer_step.chunking.end()
    if not health.is_capturing() and (plugs.held or is_dirty()):
        with _lock:
            _flush(plugs_holes=False)
    if now > state.left_at + _RECURRING:
        _let_go()
    elif state.timer is None or not state.timer.is_alive():
        _let_go_later()
    state.left_at = now


def _has_strays(gpu: _Gpu) -> bool:
    """It may be free in torch's cache by now."""
    return fallback.on_host(gpu.device) > gpu.segments or gpu.resting > (1 + _MARGIN) * gpu.outcome.bytes_of() + _SMALL


def _look_at(gpu: _Gpu, may_move: bool) -> None:
    limit, allocated, retries = _usage(gpu.device)
    gpu.looks += 1
    if gpu.has_a_remedy:
        _flush()
        fallback.set_peak(gpu.device, min(fallback.peak(gpu.device), allocated + _WORK_UNDER_A_REMEDY * limit))
        gpu.has_a_remedy = False
    room, work = limit - allocated + gpu.resting, fallback.peak(gpu.device) - allocated + _MARGIN * limit
    # A step that fits only after the allocator has flushed its cache is slow too.
    gpu.retried_looks, gpu.retries = gpu.retried_looks + 1 if retries != gpu.retries else 0, retries
    is_due = gpu.looks >= gpu.wait
    may_gain = not gpu.outcome.is_exhausted and (gpu.outcome.moved_out > 0 or gpu.wait <= _SECOND_WAIT)
    has_more_room = (gpu.is_dirty or gpu.resting) and room > gpu.room + _ROOMY * limit
    if may_move and gpu.is_unarranged and (may_gain or is_due):
        _make_way(gpu, work)
    elif may_move and (gpu.collected or gpu.is_outdated):
        _arrange(gpu, has_overflowed=gpu.is_outdated)
    elif may_move and gpu.retried_looks > gpu.most_retried_looks and gpu.outcome.has_spare_state and not gpu.is_dirty:
        gpu.work, gpu.most_retried_looks = max(gpu.work, room) + _ROOMY * limit, 16 * gpu.most_retried_looks
        _arrange(gpu, has_overflowed=False)
    elif is_due and (gpu.is_dirty or _has_strays(gpu)):
        _flush()
        gpu.wait_longer()
    elif has_more_room or (gpu.is_dirty and time.monotonic() > gpu.next_flush):
        looks = gpu.looks
        _flush()
        gpu.looks = looks
    elif may_move and gpu.resting and not gpu.is_dirty:
        _bring_back_if_roomy(gpu, room, work, limit)


def _make_way(gpu: _Gpu, work: float) -> None:
    """After an overflow. Where all that may go has gone, and little has been added, a search would find nothing."""
    limit, allocated, _ = _usage(gpu.device)
    was_too_little = gpu.outcome.has_spare_state and gpu.outcome.moved_out > 0  # and each search takes a second
    gpu.work = max(gpu.work, work, _LEAST_WORK * limit) + _MARGIN * limit * was_too_little
    gpu.patience *= 4 if gpu.outcome.moved_back > gpu.outcome.moved_out else 1  # they came back too soon
    gpu.wait_longer()
    if gpu.outcome.is_exhausted and allocated < gpu.arranged + _ROOMY * limit and gpu.wait < _LONGEST_WAIT:
        _flush()
        gpu.is_unarranged = False
    else:
        _arrange(gpu, has_overflowed=True)


def _bring_back_if_roomy(gpu: _Gpu, room: float, work: float, limit: int) -> None:
    """`work` is what the calls since the last flush have needed."""
    if gpu.looks >= gpu.window:
        _flush()
        fallback.set_peak(gpu.device, 0)
        gpu.work, gpu.window, gpu.wait = min(gpu.work, work), min(2 * gpu.window, _LONGEST_WAIT), 1
    is_busy = gpu.resting - gpu.outcome.bytes_of(Use.COLLECTED) > _MARGIN * gpu.resting
    is_roomy = room - gpu.work > min(gpu.resting, _ROOMY * limit if is_busy else gpu.resting)
    gpu.roomy_looks = gpu.roomy_looks + 1 if is_roomy else 0
    if gpu.roomy_looks >= gpu.patience:
        _arrange(gpu, has_overflowed=False)
        gpu.patience *= 1 if gpu.outcome.moved_back else 4


def _arrange(gpu: _Gpu, has_overflowed: bool) -> None:
    reserve.release()
    _flush()
    limit, allocated, _ = _usage(gpu.device)
    beyond = allocated - limit  # with no work at all
    wanted = beyond + gpu.work
    collected = max(beyond + gpu.collected, wanted if has_overflowed else 0.0)
    collected += _AHEAD * limit * (collected > 0)
    target = placement.Target(
        beyond + _LEAST_WORK * limit * has_overflowed, wanted, collected, has_overflowed, _MARGIN * limit / 2
    )
    gpu.outcome = placement.Outcome()
    if max(wanted, collected, gpu.resting) >= device_memory.MIB:
        gpu.outcome = placement.arrange(gpu.device, target, _flush)
        _flush()
    if gpu.outcome.moved_out or gpu.outcome.moved_back:
        _state.moves += 1
        fragmentation.avoid(gpu, gpu.device)
        gpu.wait = 1
        reserve.forget_refusals()
    gpu.work = min(gpu.work, gpu.room)  # or the next round would ask for what this one has declined, and more
    gpu.is_unarranged = gpu.is_outdated = False
    gpu.collected = gpu.roomy_looks = gpu.retried_looks = 0
    _, gpu.arranged, gpu.retries = _usage(gpu.device)
    fallback.set_peak(gpu.device, 0)


def _usage(device: torch.device) -> _Usage:
    if device.type != "cuda":
        return _Usage(*next((gpu.usage() for gpu in fallback.simulated), (0, 0)), 0)
    stats = device_memory.stats_of(device)
    return _Usage(device_memory.limit_on(device, stats), stats.allocated - plugs.bytes_on(device), stats.retries)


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
    if has_strays() and not health.is_capturing():
        torch.cuda.empty_cache()
    _drop_spare()
    fragmentation.allow()
    fallback.end_the_reserve()
    if not fallback.on_host():
        gpus.clear()
        movable.calls.entries.clear()
        optimizer_step.chunking.has_overflowed = False


def _drop_spare() -> None:
    fallback.drop_spare()
    pinned.drop_spare()


def _flush(plugs_holes: bool = True) -> None:
    start = time.monotonic()
    saved.end_abandoned_copies()
    plugs.remove()
    torch.cuda.empty_cache()
    if plugs_holes:
        plugs.insert()
    for gpu in list(gpus.values()):
        limit, allocated, _ = _usage(gpu.device)
        gpu.segments = fallback.on_host(gpu.device)
        gpu.resting = gpu.segments - plugs.bytes_on(gpu.device)
        gpu.looks, gpu.is_dirty, gpu.room = 0, False, limit - allocated + gpu.resting
        gpu.next_flush = start + (time.monotonic() - start) / _SHARE_FOR_FLUSHING
