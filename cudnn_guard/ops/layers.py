"""Norms, grid sampling, and the layout of an RNN's weights."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from cudnn_guard.diagnosis.facts import Operation
from cudnn_guard.ops import layout
from cudnn_guard.ops.axes import Axis, Dim
from cudnn_guard.ops.call import Call
from cudnn_guard.ops.operation import Op

_STATISTICS = ("running_mean", "running_var")
_PER_CHANNEL = ("weight", "bias", *_STATISTICS, "save_mean", "save_invstd")
_CHANNELS = Dim(
    "the channels", {"input": 1, "grad_out": 1, **dict.fromkeys(_PER_CHANNEL, 0)}, ("input", "weight", "bias")
)


class Norm(Op):
    """Batch norm or instance norm."""

    def heeds_flag(self) -> bool:
        return self.phase == "forward"

    def axes(self, call: Call) -> Sequence[Axis]:
        across_rows = self.phase == "backward" or _updates(call) or call["training"]
        return Dim("the batch", {} if across_rows else {"input": 0}, ("input",)), _CHANNELS

    def written_last(self, call: Call) -> list[torch.Tensor]:
        return [call[name] for name in _STATISTICS] if self.kind == "instance_norm" and _updates(call) else []

    def in_chunks(self, call: Call, count: int, min_batch: int = 1) -> Any:
        """The statistics advance only once every chunk has passed."""
        copies = {name: call[name].clone() for name in _STATISTICS} if _updates(call) else {}
        result = super().in_chunks(call.but(**copies), count, min_batch)
        for name, copy in copies.items():
            call[name].data.copy_(copy)  # as with the kernel's own write, an earlier graph may have saved it
        first, *others = result if self.phase == "backward" else [result]
        first = first.contiguous(memory_format=self._format(call))  # a chunk of one channel does not show it
        return (first, *others) if others else first

    def substitute(self, call: Call) -> Any:
        if self.phase == "backward":
            return call()
        given = call["input"]
        call = call.but(cudnn_enabled=False)  # torch.nn.functional has read the flag already, and passes it on
        if not self.replaces_cudnn(call):
            return call()
        memory_format = self._format(call)
        given = given.contiguous(memory_format=memory_format)
        if call["training"] or call["use_input_stats"]:  # otherwise backward is torch's own in any case
            given = layout.with_gradient_in(given, memory_format)
        return layout.in_format(call.but(input=given)(), memory_format)

    def replaces_cudnn(self, call: Call) -> bool:
        given, affine = call["input"], call["weight"] is not None and call["bias"] is not None
        return super().replaces_cudnn(call) and affine and given.dim() > 2 and given.dtype != torch.bfloat16

    def _format(self, call: Call) -> torch.memory_format:
        return layout.suggested_format(call["input"]) if self.kind == "batch_norm" else torch.contiguous_format


def _updates(call: Call) -> bool:
    return bool(call["training"] or call["use_input_stats"]) and call["running_mean"] is not None


class CudnnNormBackward(Op):
    """cuDNN's own kernel for batch norm's gradients."""

    def substitute(self, call: Call) -> Any:
        saved = (call[name] for name in ("weight", "running_mean", "running_var", "save_mean", "save_var"))
        backward = torch.ops.aten.native_batch_norm_backward  # `save_var` is the inverse deviation, as it expects
        grad, *others = backward(call["grad_output"], call["input"], *saved, True, call["epsilon"], [True] * 3)
        return layout.in_format(grad, layout.suggested_format(call["input"])), *others


class GridSample(Op):
    """`grid_sample`, whose output may be far larger than its input."""

    def axes(self, call: Call) -> Sequence[Axis]:
        results, images = (self.input, "grid"), (self.input, "grad_output")
        batch = Dim("the batch", dict.fromkeys((*images, "grid"), 0), results)
        return batch, Dim("the channels", dict.fromkeys(images, 1), results)

    def size(self, call: Call) -> int:
        return max(super().size(call), int(call["grid"].numel()), self._output_elements(call))

    def describe(self, call: Call, operation: Operation) -> Operation:
        return replace(operation, output_elements=self._output_elements(call))

    def _output_elements(self, call: Call) -> int:
        return int(math.prod((*call[self.input].shape[:2], *call["grid"].shape[1:-1])))


class CudnnGridSample(GridSample):
    """cuDNN's own kernels, which serve only bilinear sampling with zero padding and aligned corners."""

    def substitute(self, call: Call) -> Any:
        arguments = (call["self"], call["grid"], 0, 0, True)
        if self.phase == "forward":
            return torch.grid_sampler_2d(*arguments)
        return torch.ops.aten.grid_sampler_2d_backward(call["grad_output"], *arguments, [True, True])


class FlattenWeights(Op):
    """Lays an RNN's weights out for cuDNN when the module is moved. The module works without it."""

    def weight(self, call: Call) -> Any:
        return call["weight_arr"][0]

    def size(self, call: Call) -> int:
        return 0

    def substitute(self, call: Call) -> Any:
        return self.weight(call).new_empty(0)
