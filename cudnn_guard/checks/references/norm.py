"""Batch and instance norm, on torch's own kernels and a few channels at a time."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from cudnn_guard.checks.references.reference import Outputs, Pair, Reference, Rounding, tiles
from cudnn_guard.ops.call import Call
from cudnn_guard.ops.operation import Op

_STATISTICS = ("running_mean", "running_var")


class Forward(Reference):
    """The running statistics count as outputs."""

    def __init__(self, op: Op, call: Call) -> None:
        super().__init__(op, call)
        self._updated = _STATISTICS if call["training"] or call["use_input_stats"] else ()
        self.call = self.twin()

    @staticmethod
    def may_use_cudnn(call: Call) -> bool:
        given, affine = call["input"], call["weight"] is not None and call["bias"] is not None
        return not given.is_cuda or (affine and given.dtype != torch.bfloat16)

    def outputs(self, call: Call, result: Any) -> Outputs:
        return [result, *(call[name] for name in self._updated)]

    def pairs(self, outputs: Outputs, rounded: Rounding) -> Iterator[Pair]:
        call = self.twin()
        for channels in _channels(call["input"], self.tile):
            given = rounded(call["input"][:, channels].float())
            weight, bias, mean, variance = _cut(call, channels, "weight", "bias", *_STATISTICS)
            options = (bool(self._updated), call["momentum"], call["eps"])
            if self.op.kind == "batch_norm":
                expected = torch.native_batch_norm(given, weight, bias, mean, variance, *options)[0]
            else:  # which keeps off cuDNN only if it has no weight
                expected = torch.instance_norm(given, None, None, mean, variance, *options, False).movedim(1, -1)
                expected = (expected * (1 if weight is None else weight) + (0 if bias is None else bias)).movedim(-1, 1)
            yield from _pairs(outputs, (expected, mean, variance), channels)

    def twin(self) -> Call:
        return self.call.but(**{name: self.call[name].clone() for name in self._updated if self.call[name] is not None})

    def undo(self, call: Call) -> None:
        for name in self._updated:
            if call[name] is not None:
                call[name].data.copy_(self.call[name])  # an earlier call of the layer has saved it, with its version


class Backward(Reference):
    """Batch norm's gradients, from the statistics that its forward has saved."""

    @staticmethod
    def may_use_cudnn(call: Call) -> bool:
        return not call["input"].is_cuda or "reserveSpace" in call.names

    def pairs(self, outputs: Outputs, rounded: Rounding) -> Iterator[Pair]:
        call, is_cudnns = self.call, "reserveSpace" in self.call.names
        names = ("weight", *_STATISTICS, "save_mean", "save_var" if is_cudnns else "save_invstd")
        options = (True, call["epsilon"]) if is_cudnns else (call["train"], call["eps"])
        wanted = [output is not None for output in outputs]
        for channels in _channels(call["input"], self.tile):
            grad, given = (call[name][:, channels].float() for name in (self.op.gradient or "", "input"))
            saved = _cut(call, channels, *names)
            expected = torch.ops.aten.native_batch_norm_backward(
                rounded(grad), rounded(given), *saved, *options, wanted
            )
            yield from _pairs(outputs, expected, channels)


def _channels(given: Tensor, tile: int) -> Iterator[slice]:
    return (channels for (channels,) in tiles(given.shape[1:2], given.numel() // given.shape[1], tile))


def _cut(call: Call, channels: slice, *names: str) -> list[Any]:
    return [None if call[name] is None else call[name][channels].float() for name in names]


def _pairs(outputs: Outputs, expected: Outputs, channels: slice) -> Iterator[Pair]:
    for number, (output, wanted) in enumerate(zip(outputs, expected, strict=False)):
        if output is not None and wanted is not None:
            yield number, output[channels] if number else output[:, channels], wanted
