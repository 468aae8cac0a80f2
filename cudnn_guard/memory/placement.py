"""Moving cold tensors to host memory where a GPU has no room left to work in, and back when it has.

Their storages stay the objects that they are, so views and tied weights follow. No other thread may be running.
"""

from __future__ import annotations

import sys
import sysconfig
import threading
import time
import traceback
from collections import Counter
from collections.abc import Callable, Mapping
from types import FrameType, MappingProxyType
from typing import NamedTuple

import torch
from torch import UntypedStorage

from cudnn_guard import torch_private
from cudnn_guard.allocator import fallback
from cudnn_guard.environment import health
from cudnn_guard.memory import movable, saved
from cudnn_guard.memory.movable import Use
from cudnn_guard.state import device_memory

_WAITING = (
    "threading",
    "queue",
    "selectors",
    "multiprocessing.",
    "concurrent.",
    "cudnn_guard.memory.overflow",
    "cudnn_guard.rescue.shutdown",
    torch_private.COMPILE_WORKERS,
)
_LIBRARIES = tuple(map(sysconfig.get_path, ("stdlib", "purelib", "platlib")))
_ROUNDS = 6
_WORTH_MOVING = device_memory.MIB
_BATCH = 512 * device_memory.MIB  # so that the host holds little twice

_next_search: dict[bool, float] = {}  # one that has found too little is not soon repeated


class Target(NamedTuple):
    """How many bytes of lasting tensors should be in host memory."""

    least: float  # whatever they are
    wanted: float
    collected: float  # as far as collected outputs can give them
    may_take_weights: bool  # for what is wanted
    negligible: float  # an optimizer's state of less is not worth the slower step


class Outcome(NamedTuple):
    """In bytes."""

    moved_out: int = 0
    moved_back: int = 0
    on_host: Mapping[Use, int] = MappingProxyType({})
    has_spare_state: bool = False  # whether an optimizer's is in both places
    is_exhausted: bool = False  # whether nothing is left that may go

    def bytes_of(self, *uses: Use) -> int:
        return sum(self.on_host.get(use, 0) for use in uses or Use)


def arrange(device: torch.device, target: Target, flush: Callable[[], None]) -> Outcome:
    """Leave the coldest lasting tensors in host memory, and the others on the GPU. The cache must be empty."""
    if not _others_wait():
        return Outcome()
    found = movable.find(device, saved=False, lasting=True)
    if found and fallback.on_host(device):  # so there is no CUDA graph, which would hold their addresses
        torch_private.free_blas_workspaces()
    found = [each for each in found if all(gpu.has_made(each.storage) for gpu in fallback.simulated)]
    large = [each for each in found if each.storage.nbytes() >= _WORTH_MOVING]
    state = [each.storage for each in large if each.use is Use.STATE]
    spare_state = sum(each.nbytes() for each in state if not fallback.holds(each))
    would_fit = target.wanted <= sum(each.storage.nbytes() for each in found)
    takes_weights = target.may_take_weights and spare_state < target.negligible  # they are dear, so they wait a round
    wanted = {
        Use.COLLECTED: max(target.wanted, target.collected),
        Use.IDLE: target.wanted,
        Use.STATE: target.wanted if spare_state >= target.negligible else 0.0,
        Use.FROZEN: target.wanted if takes_weights else 0.0,
        Use.TRAINED: target.wanted if takes_weights and would_fit else 0.0,
    }
    out: list[UntypedStorage] = []
    back: list[UntypedStorage] = []
    gone, is_exhausted = 0, True
    for storage, use in found:
        is_there, is_large = fallback.holds(storage), storage.nbytes() >= _WORTH_MOVING
        stays = is_there and (target.wanted > 0 if use is Use.COLLECTED else is_large and gone < target.wanted)
        goes = stays or (is_large and gone < max(wanted[use], target.least))
        if goes != is_there:
            (out if goes else back).append(storage)
        gone += storage.nbytes() * goes
        is_exhausted &= goes or not is_large or (use is Use.TRAINED and not would_fit)
    back.reverse()  # the hottest first
    moved_out = moved_back = 0
    while (out or back) and _others_wait():
        moved_out += _move(_take(out, _BATCH), to_gpu=False)
        flush()
        moved_back += _move(_take(back, _BATCH if out else sys.maxsize), to_gpu=True)
    on_host = Counter[Use]()
    for storage, use in found:
        on_host[use] += storage.nbytes() * fallback.holds(storage)
    has_spare_state = 0 < on_host[Use.STATE] < sum(map(UntypedStorage.nbytes, state))
    return Outcome(moved_out, moved_back, on_host, has_spare_state, is_exhausted)


def make_room_for_kernels(device: torch.device) -> bool:
    """They and the libraries' handles need it outside torch's allocator. Returns whether anything has moved."""
    return _move_out(device, lambda: fallback.RESERVE - torch.cuda.mem_get_info(device)[0], lasting=True)


def make_room(device: torch.device, size: int) -> bool:
    """For so many bytes of tensors, at the cost of saved ones. Returns whether any has moved."""

    def missing() -> int:
        stats = device_memory.stats_of(device)
        return size + stats.reserved - fallback.on_host(device) - device_memory.limit_on(device, stats)

    return _move_out(device, missing, lasting=False)


def move_out_now(storages: list[UntypedStorage]) -> bool:
    """In the middle of a call. Returns whether any has moved."""
    return not health.is_capturing() and _others_wait() and _move(storages, to_gpu=False) > 0


def _move_out(device: torch.device, missing: Callable[[], int], lasting: bool) -> bool:
    """A segment is freed only when all its tensors have left, so this may take a few rounds."""
    if health.is_capturing() or time.monotonic() < _next_search.get(lasting, 0.0) or not _others_wait():
        return False
    torch.cuda.empty_cache()
    if (need := missing()) <= 0:
        return False
    start, moved = time.monotonic(), 0
    found = (each.storage for each in movable.find(device, saved=True, lasting=lasting))
    cold = [each for each in found if each.nbytes() >= _WORTH_MOVING and not fallback.holds(each)]
    cold.sort(key=lambda storage: storage.nbytes() > 2 * max(need, fallback.RESERVE))
    if not lasting and sum(map(UntypedStorage.nbytes, cold)) < need / 2:
        cold = []
    for _ in range(_ROUNDS):
        if not (batch := _take(cold, need)) or not _others_wait():
            break
        moved += _move(batch, to_gpu=False)
        torch.cuda.empty_cache()
        need = missing()
    if missing() > 0:
        _next_search[lasting] = time.monotonic() + (10 if moved or lasting else 100) * (time.monotonic() - start)
    return moved > 0


def _take(storages: list[UntypedStorage], size: float) -> list[UntypedStorage]:
    batch = []
    while storages and size > 0:
        batch.append(storages.pop(0))
        size -= batch[-1].nbytes()
    return batch


def _move(batch: list[UntypedStorage], to_gpu: bool) -> int:
    """Returns the bytes that have arrived."""
    if batch:
        device = batch[0].device
        fallback.move(batch, to_gpu, saved.side_streams(device)[1] if to_gpu and device.type == "cuda" else None)
    return sum(each.nbytes() for each in batch if fallback.holds(each) != to_gpu)


def _others_wait() -> bool:
    frames = sys._current_frames()
    del frames[threading.get_ident()]
    names = [str(frame.f_globals.get("__name__")) for frame in frames.values() if _may_use_tensors(frame)]
    frames.clear()
    # On autograd's thread, the one that has called backward waits too.
    return sum(not name.startswith(_WAITING) for name in names) <= (
        torch_private.in_backward() and "torch.autograd.graph" in names
    )


def _may_use_tensors(top: FrameType) -> bool:
    """Not a thread that is wholly in libraries that know nothing of torch, such as a notebook's or a logger's."""
    frames = [frame for frame, _ in traceback.walk_stack(top)]
    is_a_librarys = all(frame.f_code.co_filename.startswith(_LIBRARIES) for frame in frames)
    names = (str(frame.f_globals.get("__name__")) for frame in frames)
    return (
        not is_a_librarys
        or any("torch" in frame.f_globals for frame in frames)
        or any("torch" in each for each in names)
    )
