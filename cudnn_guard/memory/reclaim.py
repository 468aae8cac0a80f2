"""Giving host memory back. torch caches a host segment like any other, and would hand it out for ever."""

from __future__ import annotations

import contextlib
import threading
import time
from dataclasses import dataclass, field

import torch

from cudnn_guard.allocator import fallback
from cudnn_guard.engine.scope import open_scopes
from cudnn_guard.environment import health
from cudnn_guard.memory import fragmentation, pinned, placement, reserve, saved
from cudnn_guard.state import device_memory

_LONGEST_WAIT = 256  # looks
_CALM_LOOKS = 6  # with no use of host memory, after which its spare part goes
_MORE_ROOM = 1.2
_RECURRING = 10.0  # seconds; a guard that is entered again so soon finds its spare memory


@dataclass
class _State:
    """Emptying torch's cache is slow, and so is filling it again. So the looks between two flushes grow."""

    wait: int = 1
    looks: int = 0  # since the last flush
    calm_looks: int = 0
    is_dirty: bool = False  # whether anything has overflowed since the last flush
    room: dict[torch.device, int] = field(default_factory=dict)  # at the last flush
    wanted: dict[torch.device, int] = field(default_factory=dict)  # the room that calls need beside lasting tensors
    plugs: list[int] = field(default_factory=list)
    left_at: float = -_RECURRING  # when the last guard ended with anything to give back
    timer: threading.Timer | None = None


_state = _State()
_lock = threading.Lock()


def note_use() -> None:
    _state.is_dirty, _state.calm_looks = True, 0


def hurry() -> None:
    """Later calls will need less, so the next look flushes."""
    _state.wait = 1
    reserve.release()


def want_room(device: torch.device | None, missing: int) -> None:
    """A call has overflowed by so many bytes, on a GPU that lasting tensors had filled."""
    if device is not None and missing:
        wanted, most = _room_wanted(device), device_memory.limit_on(device) // 2
        _state.wanted[device] = min(wanted + missing, most)
        _state.wait = 1 if wanted < most else _state.wait


def look(may_move: bool = False) -> None:
    """Between two passes, when most of their tensors are free. With `may_move`, no graph waits for backward."""
    if health.is_capturing() or not _lock.acquire(blocking=False):
        return
    try:
        state, devices = _state, _overflowed_devices()
        saved.end_abandoned_copies()
        state.looks += 1
        state.calm_looks = 0 if pinned.was_used() else state.calm_looks + 1
        rooms = {device: device_memory.room_on(device) or 0 for device in devices}
        if any(room > _MORE_ROOM * state.room.get(each, room) + fallback.RESERVE for each, room in rooms.items()):
            state.wait = 1
        if devices and state.looks >= state.wait:
            _empty_cache()
            for device in devices if may_move else ():
                # What came last is the hottest, so the coldest of the lasting tensors make way for it.
                if fallback.on_host(device) > (device_memory.room_on(device) or 0):
                    placement.make_room(device, _room_wanted(device), lasting=True)
            _plug_holes()
            rooms = {device: device_memory.room_on(device) or 0 for device in devices}
            state.room, state.wait = rooms, min(4 * state.wait, _LONGEST_WAIT)
        reserve.release_unused()
        if state.calm_looks >= _CALM_LOOKS:
            _drop_spare()
            if not (devices or fragmentation.holders):
                fallback.end_the_reserve()
            state.wait, state.wanted = (state.wait, state.wanted) if devices else (1, {})
    finally:
        _lock.release()


def after_ended_plans() -> None:
    fragmentation.allow_if_unneeded()
    if not (fragmentation.holders or fallback.pinned()):
        fallback.end_the_reserve()


def flush() -> None:
    """At once, for a pass that is to learn what fits."""
    with _lock:
        _empty_cache()
        _plug_holes()


def after_the_last_guard() -> None:
    """No code outside a guard gets a cached host segment. What is spare goes at once, or soon if this recurs."""
    state, now = _state, time.monotonic()
    reserve.release()
    saved.end_abandoned_copies()
    if not health.is_capturing() and (state.is_dirty or state.plugs):
        with _lock:
            _empty_cache()
    if now > state.left_at + _RECURRING:
        _let_go()
    elif state.timer is None or not state.timer.is_alive():
        _let_go_later()
    state.left_at = now


def _room_wanted(device: torch.device) -> int:
    return _state.wanted.get(device, 2 * reserve.chunk_bytes(device))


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


def _drop_spare() -> None:
    fallback.drop_spare()
    pinned.drop_spare()


def _overflowed_devices() -> list[torch.device]:
    if fallback.library is None:
        return []
    counts = fallback.library.state.on_host[:]
    return [torch.device("cuda", index) for index, count in enumerate(counts) if count]


def _empty_cache() -> None:
    saved.end_abandoned_copies()
    while _state.plugs:
        torch.cuda.caching_allocator_delete(_state.plugs.pop())
    torch.cuda.empty_cache()
    _state.looks, _state.is_dirty = 0, False


def _plug_holes() -> None:
    """Take the free parts of the host segments that a lasting tensor holds on to, so that no busy tensor gets them."""
    if fallback.library is None or not fallback.on_host():
        return
    is_on_host, wrong = fallback.library.c.bytes_on_host, list[int]()
    segments = (each for each in torch.cuda.memory_snapshot() if not each.get("is_expandable"))
    holes = [
        (block["size"], segment["device"], segment["stream"])
        for segment in segments
        if is_on_host(segment["address"], 1)
        for block in segment["blocks"]
        if block["state"] == "inactive" and (block["size"] > device_memory.MIB) == (segment["segment_type"] == "large")
    ]
    with fallback.using(fallback.Mode.GPU_ONLY), contextlib.suppress(torch.cuda.OutOfMemoryError):
        for hole in sorted(holes):
            for _ in range(8):  # a hole on the GPU may be of the same size
                address = torch.cuda.caching_allocator_alloc(*hole)
                (_state.plugs if (is_plug := is_on_host(address, 1)) else wrong).append(address)
                if is_plug:
                    break
    for address in wrong:
        torch.cuda.caching_allocator_delete(address)
