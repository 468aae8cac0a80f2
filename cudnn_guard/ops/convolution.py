"""Convolutions."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from cudnn_guard import torch_private
from cudnn_guard.ops import im2col, layout, precision
from cudnn_guard.ops.axes import Axis, Dim, Results, Run
from cudnn_guard.ops.call import Call
from cudnn_guard.ops.operation import Op
from cudnn_guard.torch_private import AtenOp

_FORWARD, _BACKWARD = torch.ops.aten.convolution.default, torch.ops.aten.convolution_backward.default
_SPACE = {-3: "the depth", -2: "the height", -1: "the width"}


class Convolution(Op):
    """A convolution in one to three dimensions, plain or transposed."""

    has_workspace = True

    def heeds_flag(self) -> bool:
        return True

    def axes(self, call: Call) -> Sequence[Axis]:
        rank = call["weight"].dim()  # an input that has one dimension fewer has no batch
        batch = Dim("the batch", {"input": -rank, "grad_output": -rank}, ("input", "weight", "bias"))
        return [batch, *(Space(name, dim) for dim, name in _SPACE.items() if dim >= 2 - rank)]

    def substitute(self, call: Call) -> Any:
        if call["transposed"] is not None:  # dispatched anew, to reach the mode; a traced call also has the flag in it
            op = _BACKWARD if self.phase == "backward" else _FORWARD
            names = torch_private.argument_names(op)
            call = Call(op, tuple(call[name] for name in names), {}, names)
        if not self.replaces_cudnn(call) or not torch_private.CAN_PUSH_MODES:
            return call()
        with FallbackMode().pushed():
            return call()


class FallbackMode(torch_private.DispatchMode):
    """Computes convolutions with cuDNN's strides and precision, and without cuDNN.

    It is beneath autocast and autograd, so it sees the arguments that cuDNN would, and the graph is the usual one.
    """

    def dispatch(self, op: AtenOp, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if op is not _FORWARD and op is not _BACKWARD:
            with self.pushed():  # in inference mode, `conv2d` comes here whole
                result = torch_private.decompose(op, args, kwargs)
            return op(*args, **kwargs) if result is NotImplemented else result
        call = Call(op, args, kwargs, torch_private.argument_names(op))
        given, weight = call["input"], call["weight"]
        if not weight.is_floating_point() or not given.numel():
            return call()
        dtype, memory_format = _working_type(call), _cudnns_format(given, weight)
        names = [name for name in ("input", "weight", "bias", "grad_output") if call[name] is not None]
        result = _compute(call.but(**{name: call[name].to(dtype) for name in names}), memory_format)
        if isinstance(result, Tensor):
            return _laid_out(result.to(weight.dtype), memory_format)
        return tuple(None if part is None else _laid_out(part.to(weight.dtype), memory_format) for part in result)


def _compute(call: Call, memory_format: torch.memory_format) -> Any:
    if im2col.suits(call):
        try:
            return im2col.forward(call, memory_format) if call["grad_output"] is None else im2col.backward(call)
        except torch.cuda.OutOfMemoryError:
            pass  # torch's own kernel needs room for one sample only
    return call()


def _working_type(call: Call) -> torch.dtype:
    given, dtype = call["input"], call["weight"].dtype
    # torch's own kernel rounds the weight's gradient after each sample, but for a depthwise convolution.
    sums_samples = call["grad_output"] is not None and call["output_mask"][1] and len(given) >= im2col.MIN_BATCH
    depthwise = call["groups"] == given.shape[1] > 1 and not call["transposed"]
    if dtype in precision.HALVES and sums_samples and not depthwise and not im2col.suits(call):
        return torch.float32
    return precision.working_type(dtype, "conv")


def _cudnns_format(given: Tensor, weight: Tensor) -> torch.memory_format:
    if weight.dtype == torch.float64:
        return torch.contiguous_format
    return layout.suggested_format(*((weight.unsqueeze(2),) if weight.dim() == 3 else (given, weight)))


def _laid_out(result: Tensor, memory_format: torch.memory_format) -> Tensor:
    if result.dim() == 3 and memory_format == torch.channels_last:  # cuDNN treats it as an image of one row
        channels, length = result.shape[1:]
        return result.new_empty_strided(result.shape, (channels * length, 1, channels)).copy_(result)
    return layout.in_format(result, memory_format) if result.dim() > 1 else result


@dataclass(frozen=True)
class Space(Axis):
    """The depth, height or width of a convolution. A chunk takes all of the input that its part of the output sees.

    Each chunk is padded as the whole is. What that spoils at its inner borders is dropped.
    """

    name: str
    dim: int  # from the end

    def most(self, call: Call, min_batch: int) -> int:
        window = _Window(call, self.dim)
        return max(1, window.outputs(window.inputs) // (window.span + 1))

    def in_chunks(self, call: Call, count: int, run: Run) -> Any:
        window, dim, results = _Window(call, self.dim), self.dim, Results()
        total = window.outputs(window.inputs)
        step = -(-total // count)
        for start in range(0, total, step):
            length = min(step, total - start)
            first, size, skipped = window.around(start, start + length)
            chunk = call.but(input=call["input"].narrow(dim, first, size))
            if call["grad_output"] is None:
                ((joined, part),) = results.parts(run(chunk))
                joined.append(part.narrow(dim, skipped, length), dim, total)
                continue
            zeros = (0, 0) * (-dim - 1) + (skipped, window.outputs(size) - skipped - length)
            chunk = chunk.but(grad_output=F.pad(call["grad_output"].narrow(dim, start, length), zeros))
            for index, (joined, part) in enumerate(results.parts(run(chunk))):
                if part is not None and index == 0:
                    joined.add_at(part, dim, first, window.inputs)
                elif part is not None:
                    joined.add(part)
        return results.whole()


class _Window:
    """A convolution's geometry in one dimension."""

    def __init__(self, call: Call, dim: int) -> None:
        def option(name: str, default: int) -> int:
            values = call[name]
            return default if not values or isinstance(values, str) else int(values[max(dim, -len(values))])

        self.inputs: int = call["input"].shape[dim]
        self.span: int = option("dilation", 1) * (call["weight"].shape[dim] - 1) + 1
        self._stride, self._extra = option("stride", 1), option("output_padding", 0)
        self._padding = self.span - 1 if call["padding"] == "same" else 2 * option("padding", 0)  # on both sides
        self._transposed = "output_padding" in call.names if call["transposed"] is None else call["transposed"]

    def outputs(self, inputs: int) -> int:
        if self._transposed:
            return (inputs - 1) * self._stride - self._padding + self.span + self._extra
        return (inputs + self._padding - self.span) // self._stride + 1

    def around(self, start: int, end: int) -> tuple[int, int, int]:
        """For these outputs: the first input, the number of inputs, and how many outputs those give before `start`."""
        stride, before = self._stride, self._padding // 2
        if self._transposed:
            first = max(0, min(start // stride, (start + before - self.span) // stride + 1, self.inputs - 1))
            last, offset = -(-(end + self._padding) // stride) + 1, first * stride
        else:
            offset = max(0, min(start - -(-before // stride), (self.inputs - 1) // stride))
            first, last = offset * stride, (end - 1) * stride - before + self.span
        return first, max(1, min(last, self.inputs) - first), start - offset
