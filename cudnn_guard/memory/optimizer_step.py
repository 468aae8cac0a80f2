"""torch's optimizers on a GPU that is short of memory: a few tensors at a time, with copies of what is on the host.

A `foreach` step needs a temporary as large as the weights, and would read its state in host memory up to five times.
Here the state crosses the bus once each way, beside the kernels. Each tensor gets the same kernels as ever.
"""

from __future__ import annotations

import contextlib
import sys
import threading
from collections.abc import Callable, Generator, Iterator
from typing import Any

import torch
from torch import Tensor

from cudnn_guard.allocator import fallback
from cudnn_guard.environment import health
from cudnn_guard.memory import reserve, saved
from cudnn_guard.state import tensors
from cudnn_guard.torch_private import patches

Group = tuple[list[list[Any]], list[int]]  # weights, gradients and each kind of state; and where they came from

_GRADS = 1  # which are read in place, since some steps change them
_CHUNKS_AT_ONCE = 3


class _Chunking:
    """The process's switch for this."""

    has_overflowed = False  # whether a step has needed host memory for its temporaries

    def __init__(self) -> None:
        self._lock, self._patch, self._is_on = threading.Lock(), contextlib.ExitStack(), False

    def begin(self) -> None:
        """From now on, until `end`."""
        with self._lock:
            if not self._is_on:
                self._is_on = True
                self._patch.enter_context(patches.regrouping_optimizer_tensors(_regroup))

    def end(self) -> None:
        with self._lock:
            self._is_on = False
            self._patch.close()


chunking = _Chunking()


def _regroup(groups: dict[Any, Group]) -> Any:
    is_short = chunking.has_overflowed or fallback.on_host()
    return _Chunks(groups) if is_short and not health.is_capturing() else groups


class _Chunks(dict[Any, Group]):
    """The groups by device and type. A loop over them gets each in parts, and must finish one before the next."""

    def items(self) -> Iterator[tuple[Any, Group]]:  # type: ignore[override]
        for key, group in super().items():
            with contextlib.closing(_in_chunks(group, key[0])) as chunks:
                yield from ((key, chunk) for chunk in chunks)

    def values(self) -> Iterator[Group]:  # type: ignore[override]
        with contextlib.closing(self.items()) as items:  # type: ignore[type-var]
            yield from (chunk for _, chunk in items)


class _Chunk:
    """Some tensors of a group, with copies on the GPU in the place of those in host memory."""

    def __init__(self, group: Group, part: slice) -> None:
        self.group = [each[part] for each in group[0]], group[1][part]
        self.originals: list[Tensor] = []
        self.copies: list[Tensor] = []
        with contextlib.suppress(torch.cuda.OutOfMemoryError), fallback.using(fallback.Mode.GPU_ONLY):
            for within in (each for index, each in enumerate(self.group[0]) if index != _GRADS):
                for place, tensor in enumerate(within):
                    if tensor is not None and reserve.is_on_host(tensor):
                        copy = torch.empty_like(tensor)
                        if copy.stride() == tensor.stride() and not reserve.is_on_host(copy):
                            self.originals.append(tensor)
                            self.copies.append(copy)
                            within[place] = copy


def _in_chunks(group: Group, device: torch.device) -> Generator[Group, None, None]:
    weights = group[0][0]
    addresses = [each.data_ptr() for each in weights if tensors.is_plain(each)]
    if (device.type != "cuda" and not fallback.simulated) or len(set(addresses)) < len(addresses):
        yield group  # a weight that is listed twice is updated twice
        return
    inwards, outwards = saved.side_streams(device) if device.type == "cuda" else (None, None)
    parts = _parts(weights, reserve.chunk_bytes(device) / _CHUNKS_AT_ONCE / 2)
    waits: list[Callable[[], None]] = []

    def fetch(part: slice) -> tuple[_Chunk, Callable[[], None]]:
        chunk = _Chunk(group, part)
        waits.append(arrived := _copy(chunk.copies, chunk.originals, inwards))
        return chunk, arrived

    try:
        coming = fetch(parts[0])
        for index in range(len(parts)):
            (chunk, arrived), earlier = coming, waits[:-1]
            del waits[:-1]
            coming = fetch(parts[index + 1]) if index + 1 < len(parts) else coming
            arrived()
            try:
                yield chunk.group
            finally:
                waits.insert(0, _copy(chunk.originals, chunk.copies, outwards))
                for wait in earlier:
                    wait()
    finally:
        for wait in waits:
            wait()


def _parts(weights: list[Tensor], most: float) -> list[slice]:
    starts, size = [0], 0
    for index, weight in enumerate(weights):
        if size and size + weight.nbytes > most:
            starts.append(index)
            size = 0
        size += weight.nbytes
    return list(map(slice, starts, [*starts[1:], sys.maxsize]))


def _copy(targets: list[Tensor], sources: list[Tensor], side: torch.cuda.Stream | None) -> Callable[[], None]:
    """Start it. The result holds the tensors, and has the current stream wait for the copy."""
    if side is None or not targets:
        list(map(Tensor.copy_, targets, sources))
        return lambda: None
    stream = torch.cuda.current_stream(side.device)
    side.wait_stream(stream)
    with torch.cuda.stream(side):
        list(map(Tensor.copy_, targets, sources))
    done = side.record_event()

    def wait(held: object = (targets, sources)) -> None:
        stream.wait_event(done)

    return wait
