"""Cheap summaries of tensors: whether they are finite, and whether they have changed."""

from __future__ import annotations

import math
from collections.abc import Iterable

import torch
from torch import Tensor

from cudnn_guard import torch_private
from cudnn_guard.state import tensors

_SAMPLE = 2**13  # elements


class Checksum:
    """The norms of many tensors. It sees what version counters miss: fused optimizers, and arithmetic on `.data`."""

    def __init__(self, found: Iterable[Tensor]) -> None:
        self._tensors = list(found)
        self._taken = self._read()

    def is_current(self) -> bool:
        now = self._read()
        return len(now) == len(self._taken) and all(
            tensors.close(*pair, 0.0) for pair in zip(self._taken, now, strict=True)
        )

    def _read(self) -> list[Tensor]:
        return _norms(self._tensors, 1)


class Sample:
    """A little of an output, to tell whether a recomputation gave the same."""

    __slots__ = ("_values",)

    def __init__(self, tensor: Tensor) -> None:
        with torch_private.unobserved():
            self._values = _spread(tensor).clone()

    def matches(self, tensor: Tensor, tolerance: float) -> bool:
        return tensors.close(self._values, _spread(tensor), tolerance)


def are_finite(found: Iterable[Tensor]) -> bool:
    """Whether all values are finite. A sum would not do, since it overflows on logits masked with `finfo.min`."""
    return all(math.isfinite(group.max().item()) for group in _norms(found, math.inf))


def _spread(tensor: Tensor) -> Tensor:
    """Evenly spaced elements of each dimension, in one view."""
    if tensor.numel() <= _SAMPLE:
        return tensor.detach()
    each = int(_SAMPLE ** (1 / max(1, tensor.dim())))
    return tensor.detach()[tuple([slice(None, None, size // each + 1) for size in tensor.shape])]


def _norms(found: Iterable[Tensor], order: float) -> list[Tensor]:
    groups: dict[object, list[Tensor]] = {}
    for tensor in found:
        if tensors.is_plain(tensor) and tensor.is_floating_point() and tensor.itemsize > 1 and tensor.numel():
            groups.setdefault((tensor.device, tensor.dtype), []).append(tensor)
    with torch.no_grad(), torch_private.unobserved():
        return [
            torch.stack(list(torch_private.norms(group, order, torch.promote_types(group[0].dtype, torch.float32))))
            for group in groups.values()
        ]
