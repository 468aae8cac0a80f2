"""Convolutions and matrix products where memory is short.

If cuDNN's workspace does not fit, torch raises nothing: it takes a slower engine that rounds differently, for good. And
both kinds read their inputs many times, which takes hundreds of times as long in host memory. Chunks avoid either.
"""

from __future__ import annotations

import contextlib
import math
from functools import partial
from typing import Any

import torch
from torch import Tensor

from cudnn_guard import torch_private
from cudnn_guard.allocator import fallback
from cudnn_guard.ops import registry
from cudnn_guard.ops.call import Call
from cudnn_guard.state import device_memory, tensors
from cudnn_guard.torch_private import AtenOp

_CONVOLUTIONS = {torch_private.aten(name): name for name in ("convolution", "convolution_backward")}
_PRODUCTS = {torch_private.aten("mm"): 0, torch_private.aten("addmm"): 1}  # with the place of the rows
_WHOLE = ("conv1d", "conv2d", "conv3d", "conv_transpose1d", "conv_transpose2d.input", "conv_transpose3d.input")
COMPOSITES = frozenset(map(torch_private.aten, (*_WHOLE, "linear", "matmul")))  # as inference mode hands them over
_GPU_ONLY = fallback.Mode.GPU_ONLY
_PARTS = 8
_LEAST_FOR_CHUNKS = 4 * device_memory.MIB
_SHARE_FOR_A_CHUNK = 0.1  # of the GPU
_MOST_FOR_A_CHUNK = 512 * device_memory.MIB


class Reserve:
    """Room on the GPU for one chunk at a time. It is held in parts, so that a chunk's result can stay among them."""

    def __init__(self, device: torch.device | None = None) -> None:
        self._device, self._size = device, chunk_bytes(device) // _PARTS if device else 0
        self._parts: list[Tensor] = []
        self._most = _PARTS
        self.take()
        self._most = len(self._parts)  # each refusal empties torch's cache

    def take(self) -> None:
        while self._device and len(self._parts) < self._most and (part := on_the_gpu([self._size], self._device)):
            self._parts += part

    def run(self, op: AtenOp, *args: Any, **kwargs: Any) -> Any:
        """With copies on the GPU of those arguments that are in host memory, as far as there is room."""
        room = self._size * len(self._parts)
        self._parts.clear()
        try:
            fits = (isinstance(a, Tensor) and a.nbytes < room and is_on_host(a) for a in args)
            return op(*(_fetched(a) if is_small else a for a, is_small in zip(args, fits, strict=True)), **kwargs)
        finally:
            self.take()


class Convolution:
    """One call beneath autograd, with a guess at what it allocates."""

    def __init__(self, op: AtenOp, args: tuple[Any, ...], reserve: Reserve) -> None:
        self._kind, self.device = registry.OPS[_CONVOLUTIONS[op]], args[0].device
        self._call = call = Call(partial(reserve.run, op), args, {}, torch_private.argument_names(op))
        given, weight = call["input"], call["weight"]
        self.key = (op, given.shape, weight.shape, given.dtype)
        if call["grad_output"] is None:
            channels = weight.shape[1] * call["groups"] if call["transposed"] else weight.shape[0]
            steps = math.prod(call["stride"]) ** (1 if call["transposed"] else -1)
            self.result, other = int(given.nbytes * steps * channels / max(given.shape[1], 1)), given.nbytes
        else:
            self.result, other = given.nbytes, call["grad_output"].nbytes
        self._both: int = self.result + other
        self.workspace = self._both if given.is_contiguous() else 0  # both tensors with their channels last

    @classmethod
    def of(cls, op: AtenOp, args: tuple[Any, ...], reserve: Reserve) -> Convolution | None:
        uses_cudnn = op in _CONVOLUTIONS and args[0].is_cuda and torch.backends.cudnn.enabled
        return cls(op, args, reserve) if uses_cudnn else None

    def is_large(self) -> bool:
        return self._both > chunk_bytes(self.device)

    def reads_host_memory(self) -> bool:
        return any(map(is_on_host, self._call.tensors()))

    def in_chunks(self) -> Any:
        """Two at least, so that the engine which torch remembers for the whole call stays the fast one."""
        count = math.ceil(2.5 * self._both / chunk_bytes(self.device))  # copies of its tensors, a workspace, and slack
        count = max(count, 2 if self._both > _LEAST_FOR_CHUNKS else 1)
        return self._kind.in_chunks(self._call, count) if count > 1 else self._call()


def multiplies_rows_on_the_host(op: AtenOp, args: tuple[Any, ...]) -> bool:
    if (place := _PRODUCTS.get(op)) is None or not is_on_host(rows := args[place]):
        return False
    return len(rows) > 1 and not is_on_host(args[place + 1]) and not (place and args[0].dim() > 1)


def product_in_chunks(op: AtenOp, args: tuple[Any, ...], kwargs: dict[str, Any], reserve: Reserve) -> Tensor:
    place = _PRODUCTS[op]
    rows, other = args[place:]
    result: Tensor = rows.new_empty(len(rows), other.shape[1])
    count = math.ceil(2 * (rows.nbytes + result.nbytes) / chunk_bytes(rows.device))
    for part, target in zip(rows.chunk(count), result.chunk(count), strict=True):
        target.copy_(reserve.run(op, *args[:place], part, other, **kwargs))
    return result


def chunk_bytes(device: torch.device) -> int:
    return max(device_memory.MIB, min(_MOST_FOR_A_CHUNK, int(_SHARE_FOR_A_CHUNK * device_memory.limit_on(device))))


def is_on_host(tensor: Tensor) -> bool:
    return tensors.is_plain(tensor) and fallback.holds(tensor.untyped_storage())


def on_the_gpu(sizes: list[int], device: torch.device) -> list[Tensor]:
    """Memory of each size; none, unless all of it is on the GPU."""
    with contextlib.suppress(torch.cuda.OutOfMemoryError), torch_private.unobserved(), fallback.using(_GPU_ONLY):
        found = [torch.empty(size, dtype=torch.uint8, device=device) for size in sizes]
        return [] if any(map(is_on_host, found)) else found
    return []


def _fetched(tensor: Tensor) -> Tensor:
    with contextlib.suppress(torch.cuda.OutOfMemoryError), fallback.using(_GPU_ONLY):
        return tensor.clone()
    return tensor
