"""Copies of many small tensors, at the cost of one."""

from __future__ import annotations

from collections.abc import Iterable

import torch
from torch import Tensor

from cudnn_guard import torch_private


class FlatCopy:
    """The values of several tensors in one buffer. They must agree in device, type and `ndim`."""

    __slots__ = ("_parts", "_shapes", "flat", "tensors")

    def __init__(self, tensors: list[Tensor], fixed_shapes: bool = False) -> None:
        self.tensors = tensors
        self._parts: list[Tensor] = []
        self._shapes = None if fixed_shapes else [tensor.shape for tensor in tensors]
        ndim = tensors[0].dim()
        with torch_private.unobserved():
            flat = tensors if ndim < 2 else [tensor.reshape(-1) for tensor in tensors]
            self.flat = torch.cat(flat) if ndim else torch.stack(flat)

    def restore(self) -> None:
        if not self._parts:
            shapes = self._shapes or [tensor.shape for tensor in self.tensors]
            parts = self.flat.split([shape.numel() for shape in shapes])
            self._parts = [p if len(shape) == 1 else p.view(shape) for shape, p in zip(shapes, parts, strict=True)]
        # Through `.data`, since an earlier graph may have saved a buffer and checks its version.
        pairs = [(t.data, part) for t, part in zip(self.tensors, self._parts, strict=True) if _is_writable(t, part)]
        if pairs:
            with torch.no_grad(), torch_private.unobserved():
                torch_private.copy_all([target for target, _ in pairs], [part for _, part in pairs])


def flat_copies(tensors: Iterable[Tensor]) -> list[FlatCopy]:
    groups: dict[object, list[Tensor]] = {}
    for tensor in tensors:
        groups.setdefault((tensor.device, tensor.dtype, tensor.dim()), []).append(tensor)
    return [FlatCopy(group) for group in groups.values()]


def _is_writable(tensor: Tensor, part: Tensor) -> bool:
    """What cannot be written now, such as an expanded tensor, the forward pass could not write either."""
    if tensor.shape != part.shape:  # quantisation observers resize their buffers
        tensor.data = part.clone()
    return 0 not in tensor.stride() and (not tensor.is_inference() or torch.is_inference_mode_enabled())
