"""The process's fallback: who may use it, and what it holds. A simulated GPU obeys the same limits as a real one."""

from __future__ import annotations

import contextlib
import enum
import os
import threading
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import product
from typing import Protocol

import torch
from torch import UntypedStorage

from cudnn_guard import torch_private
from cudnn_guard.allocator.cap import Caps
from cudnn_guard.allocator.native import AUTOGRAD_THREADS, DEVICES, HALF_OF_FREE, NO_OWN_LIMIT, Library, Unavailable
from cudnn_guard.environment import host_memory

Limit = int | None  # bytes of host memory, as in `host_memory=`
RESERVE = 384 * 2**20  # of a GPU, for kernels and library handles
STREAM_OF_MOVED = 2  # CUDA's per-thread stream; torch's pool of streams would need room on the GPU
_CPU = torch.device("cpu")
_PAGES = {"small": 2 * 2**20, "large": 20 * 2**20}  # of expandable segments


class Mode(enum.IntEnum):
    """Where one thread's allocations may go for a moment."""

    USUAL = 0
    GPU_ONLY = 1
    WORKSPACES_TOO = 2  # as usual, but cuDNN's workspaces may go to the host too
    HOST_ONLY = 3


class SimulatedGpu(Protocol):
    """What `testing.inject` puts in the place of a GPU."""

    peak: float

    def on_host(self) -> int: ...
    def has_made(self, storage: UntypedStorage) -> bool: ...
    def usage(self) -> tuple[int, int]: ...
    def move(self, storage: UntypedStorage, to_gpu: bool) -> None: ...
    def room(self) -> int: ...
    def holds(self, storage: UntypedStorage) -> bool: ...


class Listener(Protocol):
    """What hears of overflows."""

    def notice(self) -> None:
        """Called soon after one, on the main thread. What it raises reaches the program."""

    def notice_elsewhere(self) -> None:
        """Called on a thread of its own, after an overflow in another than the main thread."""


class _ThreadState(threading.local):
    """One thread's mode, as the C file has it too."""

    mode = Mode.USUAL


@dataclass
class _Limits:
    """How much host memory may be used, as the C file is to hear it."""

    of_process: Limit = 0
    by_thread: dict[int, Limit] = field(default_factory=dict)
    buffers: int = 0  # the bytes that Python has pinned under them
    were_ever_on: bool = False


simulated: list[SimulatedGpu] = []
listener: Listener | None = None
library: Library | None = None
_caps: Caps | None = None
_why_missing: str | None = None
_limits = _Limits()
_lock = threading.RLock()
_thread = _ThreadState()
_device_count = DEVICES
_simulated_overflows: list[tuple[int, int]] = []


def set_limits(limit: Limit, by_thread: dict[int, Limit]) -> None:
    """The limit of the process, and those of the threads that differ. With no limit but 0, torch behaves as ever."""
    with _lock:
        before, _limits.of_process, _limits.by_thread = _limits.by_thread, limit, by_thread
        if library is not None:
            _publish(library, before)
        must_attach = not _limits.were_ever_on and _is_on()
        _limits.were_ever_on |= must_attach
    if must_attach:  # not under our lock, since torch holds its own while it starts CUDA
        torch_private.when_cuda_starts(_attach)


def why_missing() -> str | None:
    """Why a real GPU has no fallback in this process, as far as is known."""
    if library is not None and library.state.pages_missed and torch_private.uses_expandable_segments():
        return "torch's calls for expandable segments are not as expected"
    return _why_missing


def why_pointless(device: torch.device | None) -> str | None:
    shared = device is not None and device.type == "cuda" and torch.cuda.get_device_properties(device).is_integrated
    return "this GPU shares the host's memory" if shared else None


class using:
    """A context manager that sets this thread's mode."""

    def __init__(self, mode: Mode) -> None:
        self._mode, self._before = mode, _thread.mode

    def __enter__(self) -> None:
        _set_mode(self._mode)

    def __exit__(self, *_: object) -> None:
        _set_mode(self._before)


def on_host(device: torch.device | None = None) -> int:
    """The bytes of host memory that torch counts as a GPU's, or as any GPU's. Some may be free in its cache."""
    found = sum(gpu.on_host() for gpu in simulated) if simulated else 0
    if library is not None and library.state.pinned:
        counts = library.state.on_host
        found += (
            sum(counts[:_device_count]) if device is None else counts[device.index] if device.index < DEVICES else 0
        )
    return found


def pinned() -> int:
    """All the host memory that the guard holds, in use or spare."""
    found = _limits.buffers if library is None else _limits.buffers + library.state.pinned
    return found + sum(gpu.on_host() for gpu in simulated) if simulated else found


def holds(storage: UntypedStorage) -> bool:
    """Whether it is in host memory. In an expandable segment only a part may be, and a small one does not count."""
    if simulated and any(gpu.holds(storage) for gpu in simulated):
        return True
    if library is None or not library.state.pinned or not (size := storage.nbytes()):
        return False
    return bool(8 * library.c.bytes_on_host(storage.data_ptr(), size) > size)


def room(limit: Limit) -> int:
    """The bytes of host memory that may still be taken, by the same rule as in the C file."""
    held = pinned()
    share = ((host_memory.available() or 0) + held) // host_memory.local_ranks()
    return (share // 2 if limit is None else min(limit, share // 8 * 7)) - held


def count_buffers(size: int) -> None:
    """Pinned buffers count against the same limit."""
    with _lock:
        _limits.buffers += size
        if library is not None:
            library.state.buffers = _limits.buffers


def drop_spare() -> None:
    if library is not None and library.state.pinned:
        library.c.drop_spare()


def end_the_reserve() -> None:
    """The whole GPU is torch's again."""
    if library is not None:
        library.state.short_gpus = 0


def overflows() -> Iterator[tuple[int, int]]:
    """The thread and the bytes of each overflow since the last call."""
    with contextlib.suppress(IndexError):
        while True:
            yield _simulated_overflows.pop(0)
    if library is not None:
        yield from library.overflows()


def cramped() -> list[torch.device]:
    """The GPUs that have overflowed since the last call, and then had no room left for kernels."""
    if library is None or not (bits := library.state.cramped):
        return []
    library.state.cramped = 0
    return [torch.device("cuda", index) for index in range(DEVICES) if bits >> index & 1]


def overflowed_devices() -> list[torch.device]:
    bits = 0 if library is None else library.state.short_gpus
    return [*(torch.device("cuda", index) for index in range(DEVICES) if bits >> index & 1), *[_CPU] * bool(simulated)]


def peak(device: torch.device) -> float:
    """The most that torch has held for a GPU, there and in host memory together."""
    if device.type != "cuda":
        return max((gpu.peak for gpu in simulated), default=0)
    return 0 if library is None else int(library.state.peak[device.index])


def set_peak(device: torch.device, size: float) -> None:
    for gpu in simulated:
        gpu.peak = size
    if library is not None and device.type == "cuda":
        library.state.peak[device.index] = int(size)


def move(storages: Sequence[UntypedStorage], to_gpu: bool, stream: torch.cuda.Stream | None) -> None:
    """Give storages of one device new memory, as far as there is any. No other thread may use them meanwhile.

    On a stream of its own, no block from torch's cache is handed out, and none of these to a busy tensor later.
    """
    if (device := storages[0].device).type != "cuda":
        for gpu, storage in product(simulated, storages):
            gpu.move(storage, to_gpu)
        return
    users, stream = torch.cuda.current_stream(device), stream or torch.cuda.ExternalStream(STREAM_OF_MOVED, device)
    torch.cuda.synchronize(device)
    with (
        torch.cuda.stream(stream),
        using(Mode.GPU_ONLY if to_gpu else Mode.HOST_ONLY),
        torch_private.unobserved(),
        contextlib.suppress(torch.cuda.OutOfMemoryError),
    ):
        for storage in storages:
            storage.resize_(storage.nbytes())
            # The old memory is free now. If the next request empties the cache, an expandable segment is unmapped
            # without waiting for this stream, and the copy would kill the context.
            torch.cuda.synchronize(device)
            torch.empty(0, dtype=torch.uint8, device=device).set_(storage).record_stream(users)


def may_serve(size: int) -> bool:
    """Whether a simulated GPU gets so much host memory for this thread."""
    is_autograds = torch_private.in_backward() and AUTOGRAD_THREADS in _limits.by_thread
    limit = _limits.by_thread.get(AUTOGRAD_THREADS if is_autograds else threading.get_ident(), _limits.of_process)
    return _thread.mode is not Mode.GPU_ONLY and limit != 0 and size <= room(limit)


def note_simulated_overflow(size: int) -> None:
    _simulated_overflows.append((threading.get_ident(), size))
    if listener is not None:
        listener.notice()


def _is_on() -> bool:
    return _limits.of_process != 0 or any(limit != 0 for limit in _limits.by_thread.values())


def _set_mode(mode: Mode) -> None:
    _thread.mode = mode
    if library is not None:
        library.c.set_mode(mode)


def _for_c(limit: Limit) -> int:
    return HALF_OF_FREE if limit is None else min(limit, 2**62)


def _publish(to: Library, before: dict[int, Limit]) -> None:
    is_broken = to.state.pages_missed and why_missing()
    if before or _limits.by_thread:
        for thread in before.keys() - _limits.by_thread.keys():
            to.c.set_thread_limit(thread, NO_OWN_LIMIT)
        for thread, limit in _limits.by_thread.items():
            to.c.set_thread_limit(thread, _for_c(limit))
    to.state.limit = _for_c(_limits.of_process)
    if _caps is not None:
        _caps.take_over(_is_on() and not is_broken)


def _attach() -> None:
    """It runs inside torch's start of CUDA, which an error would spoil."""
    global library, _caps, _why_missing, _device_count
    try:
        if torch.version.hip or torch.cuda.get_allocator_backend() != "native":
            raise Unavailable("it needs CUDA and torch's native allocator")
        attached, _device_count = Library(), torch.cuda.device_count()
        attached.state.reserve = RESERVE
        for segment in torch.cuda.memory_snapshot():
            _note_segment(attached, segment)
        if listener is not None:
            attached.listen(listener.notice, listener.notice_elsewhere)
        with _lock:
            attached.state.buffers, library, _caps = _limits.buffers, attached, Caps(attached.state)
            _publish(attached, {})
    except Exception as problem:
        _why_missing = str(problem) if isinstance(problem, Unavailable) else f"it failed to start ({problem!r})"


def _note_segment(to: Library, segment: dict[str, int]) -> None:
    start, size = segment["address"], segment["total_size"]
    step = _PAGES[str(segment["segment_type"])] if segment.get("is_expandable") else size
    for offset in range(0, size if segment["device"] < DEVICES else 0, step):
        to.c.note_segment(start + offset, min(step, size - offset), segment["device"])


if hasattr(os, "register_at_fork"):  # the child must not inherit the lock from a thread that it does not have
    os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)
