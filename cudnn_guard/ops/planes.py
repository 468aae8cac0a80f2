"""Pads, pools, upsamplings, row norms, softmax and scans. They use no cuDNN, but many index with 32 bits."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from cudnn_guard import torch_private
from cudnn_guard.ops.axes import Axis, Dim
from cudnn_guard.ops.call import Call
from cudnn_guard.ops.operation import MAX_INDEX, Op

_ARGUMENTS = ("self", "grad_output", "indices", "input_size")


@dataclass(frozen=True)
class PerPlane(Op):
    """An operation that treats each channel of each sample by itself."""

    rank: int = 2  # of a plane

    def axes(self, call: Call) -> Sequence[Axis]:
        names = (("the batch", 2), ("the channels", 1))
        return [
            Dim(
                name,
                {**dict.fromkeys(_ARGUMENTS, -self.rank - depth), "random_samples": -1 - depth},
                ("self", "indices"),
            )
            for name, depth in names
        ]

    def size(self, call: Call) -> int:
        sample = call[self.input]
        planes = math.prod(sample.shape[: -self.rank])
        other_side = call["input_size"][2:] if call["input_size"] else call["output_size"] or ()
        return max(int(planes * math.prod(other_side)), *(int(tensor.numel()) for tensor in call.tensors()))


class PerRow(Op):
    """An operation that works along `dim`, or over `normalized_shape`. Autograd follows its chunks in backward."""

    only_when_huge = True

    def axes(self, call: Call) -> Sequence[Axis]:
        ndim, shape = call[self.input].dim(), call["normalized_shape"]
        dims = range(ndim - len(shape)) if shape else (dim for dim in range(ndim) if dim != call["dim"] % ndim)
        return [Dim(f"dimension {dim}", {self.input: dim}, (self.input,) * 3, MAX_INDEX) for dim in dims]


def _ops() -> Iterator[tuple[str, Op]]:
    for name in ("native_layer_norm", "rms_norm"):
        yield name, PerRow("layer_norm", "forward", uses_cudnn=False)
    for name in ("softmax.int", "log_softmax.int"):
        yield name, PerRow("softmax", "forward", "self", uses_cudnn=False)
    for name in ("cumsum", "cumprod", "logcumsumexp", "cummax", "cummin"):
        yield name, PerRow("scan", "forward", "self", uses_cudnn=False)
    for kind, patterns in torch_private.PER_PLANE.items():
        for name, rank in ((pattern.format(rank), rank) for pattern in patterns for rank in (1, 2, 3)):
            if torch_private.aten(f"{name}_backward") is not None:  # the others are made of these
                yield name, PerPlane(kind, "forward", "self", uses_cudnn=False, rank=rank)
                yield f"{name}_backward", PerPlane(kind, "backward", "grad_output", uses_cudnn=False, rank=rank)


OPS = dict(_ops())
