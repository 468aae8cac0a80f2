"""Convolutions, matrix products and attention where memory is short.

If cuDNN's workspace does not fit, torch raises nothing: it takes a slower engine that rounds differently, for good. And
all three read their inputs many times, which takes up to hundreds of times as long in host memory. A copy on the GPU
avoids that, and where there is no room for one, chunks do.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from cudnn_guard import torch_private
from cudnn_guard.memory import reserve
from cudnn_guard.memory.reserve import is_on_host
from cudnn_guard.ops import registry
from cudnn_guard.ops.call import Call
from cudnn_guard.state import device_memory
from cudnn_guard.state.weak import put_bounded
from cudnn_guard.torch_private import AtenOp

Run = Callable[..., Any]  # takes an operation and its arguments

_CONVOLUTIONS = {torch_private.aten(name): name for name in ("convolution", "convolution_backward")}
_PRODUCTS = {  # with the place of the left factor
    torch_private.aten(name + overload): int("add" in name)
    for name in ("mm", "addmm", "bmm", "baddbmm")
    for overload in ("", ".out")
}
_ATTENTIONS = {  # with the place of the query
    op: len(phase) > 0
    for name in (torch_private.CUDNN_ATTENTION, *torch_private.OTHER_ATTENTION)
    for phase in ("", "_backward")
    if (op := torch_private.aten(name + phase))
}
READ_MANY_TIMES = frozenset((*_CONVOLUTIONS, *_PRODUCTS, *_ATTENTIONS))  # their operands
_WHOLE = ("conv1d", "conv2d", "conv3d", "conv_transpose1d", "conv_transpose2d.input", "conv_transpose3d.input")
COMPOSITES = frozenset(map(torch_private.aten, (*_WHOLE, "linear", "matmul")))  # as inference mode hands them over
_LEAST_FOR_CHUNKS = 4 * device_memory.MIB
_ALIGNED = 64  # elements; the fast kernels need rows that are
_LEAST_TILE, _LARGEST_TILE = 16, 256  # rows or columns, for each of which a product reads its other factor once
_QUERIES = 64  # and attention its keys
_SMALLER, _MOST_REFUSALS = 1.25, 3

_refused: dict[object, int] = {}  # how often the chunks of a convolution have met a refusal


class Convolution:
    """One call beneath autograd, with a guess at what it allocates."""

    def __init__(self, op: AtenOp, args: tuple[Any, ...]) -> None:
        self._op, self._kind, self.device = op, registry.OPS[_CONVOLUTIONS[op]], args[0].device
        self._call = call = Call(op, args, {}, torch_private.argument_names(op))
        given, weight = call["input"], call["weight"]
        self.key = (op, given.shape, weight.shape, given.dtype)
        if call["grad_output"] is None:
            channels = weight.shape[1] * call["groups"] if call["transposed"] else weight.shape[0]
            steps = math.prod(call["stride"]) ** (1 if call["transposed"] else -1)
            self.result, other = int(given.nbytes * steps * channels / max(given.shape[1], 1)), given.nbytes
        else:
            self.result, other = given.nbytes, call["grad_output"].nbytes
        self._both, self._weight = self.result + other, weight.nbytes
        self.workspace: int = self._both + self._weight if given.is_contiguous() else 0  # all with their channels last

    @classmethod
    def of(cls, op: AtenOp, args: tuple[Any, ...]) -> Convolution | None:
        uses_cudnn = op in _CONVOLUTIONS and args[0].is_cuda and torch.backends.cudnn.enabled
        return cls(op, args) if uses_cudnn else None

    @classmethod
    def at_most(cls, op: AtenOp, args: tuple[Any, ...]) -> Convolution | None:
        """One that needs no less than a call of `conv2d` or the like, which the dispatcher has yet to take apart."""
        if op in _CONVOLUTIONS or "transpose" in (name := torch_private.op_name(op)) or not name.endswith("d"):
            return cls.of(op, args)
        return cls.of(torch_private.aten("convolution"), (*args[:2], None, [1], [0], [1], False, [0], 1))

    def has_an_operand_on_the_host(self) -> bool:
        return any(map(is_on_host, self._call.tensors()))

    def is_large(self) -> bool:
        return bool(self._both > reserve.chunk_bytes(self.device))

    def reads_host_memory(self) -> bool:
        return any(map(reserve.is_large_on_host, self._call.tensors()))

    def in_chunks(self, run: Run | None = None) -> Any:
        """Two at least, so that the engine which torch remembers for the whole call stays the fast one.

        Chunks that have met a refusal may have got a slow engine too, so the next ones are smaller.
        """
        refused, before = _refused.get(self.key, 0), device_memory.stats_of(self.device).refusals
        need = 2.5 * _SMALLER**refused * self._both  # copies, a workspace, and slack
        least = 2 if self._both + self._weight > _LEAST_FOR_CHUNKS else 1
        count = max(math.ceil(need / reserve.chunk_bytes(self.device)), least)
        call = self._call if run is None else Call(partial(run, self._op), self._call.args, {}, self._call.names)
        result = self._kind.in_chunks(call, count) if count > 1 else call()
        if refused < _MOST_REFUSALS and device_memory.stats_of(self.device).refusals != before:
            put_bounded(_refused, self.key, refused + 1)
        return result


def read_many_times(op: AtenOp, args: tuple[Any, ...], tile: int = _LEAST_TILE) -> list[int]:
    """The places of the arguments that are in host memory, and should not be read there."""
    if op in _CONVOLUTIONS:
        places = [0, 1, 2] if _CONVOLUTIONS[op] == "convolution_backward" else [0, 1]
    elif (left := _PRODUCTS.get(op)) is not None:
        places = [left] * (args[left + 1].shape[-1] > tile) + [left + 1] * (args[left].shape[-2] > tile)
    elif (query := _ATTENTIONS.get(op)) is not None and args[query].shape[-2] > _QUERIES:
        # cuDNN's backward is wrong if a shape comes again in another layout.
        places = [place for place in range(4) if _is_dense(args[place])] if query else [1, 2]
    else:
        return []
    return [place for place in places if args[place].is_cuda and is_on_host(args[place])]


def factor_to_cut(op: AtenOp, args: tuple[Any, ...]) -> int | None:
    """The place of the larger of a product's factors that are in host memory, if it can be read in parts."""
    if (left := _PRODUCTS.get(op)) is None or args[left].dim() != 2 or (left and args[0].dim() > 1):
        return None
    place = max(read_many_times(op, args, _LARGEST_TILE), key=lambda place: args[place].nbytes, default=None)
    can_cut = place is not None and args[place].shape[place - left] > 1 and reserve.is_large_on_host(args[place])
    return place if can_cut else None


def product_in_chunks(op: AtenOp, args: tuple[Any, ...], kwargs: dict[str, Any], place: int, run: Run) -> Tensor:
    """By the rows of the left factor, or by the columns of the right one. No sum is cut."""
    left, options = _PRODUCTS[op], dict(kwargs)
    dim, whole = place - left, torch_private.aten("addmm" if left else "mm")
    result: Tensor | None = options.pop("out", None)
    shape = len(args[left]), args[left + 1].shape[1]
    result = args[left].new_empty(shape) if result is None else result.resize_(shape)
    count = math.ceil(2 * (args[place].nbytes + result.nbytes) / reserve.chunk_bytes(result.device))
    step = -(-shape[dim] // count)
    step -= step % _ALIGNED if step > _ALIGNED else 0
    for start in range(0, shape[dim], step):
        length, parts = min(step, shape[dim] - start), list(args)
        parts[place] = args[place].narrow(dim, start, length)
        if left and dim:
            parts[0] = args[0].expand(shape[1]).narrow(0, start, length)
        result.narrow(dim, start, length).copy_(run(whole, *parts, **options))
    return result


def _is_dense(tensor: Tensor) -> bool:
    return tensor.is_contiguous() or tensor.transpose(1, 2).is_contiguous()
