"""Cheap summaries of many tensors: whether they are finite, and whether they have changed."""

from __future__ import annotations

import math
from collections.abc import Iterable

import torch
from torch import Tensor

from cudnn_guard import torch_private
from cudnn_guard.recovery import trees

MESSAGE = "cuDNN produced non-finite values"


class Fingerprint:
    """Sees the changes that version counters miss: fused optimizers, and arithmetic on `.data`."""

    def __init__(self, tensors: Iterable[Tensor]) -> None:
        self._tensors = list(tensors)
        self._taken = _magnitudes(self._tensors)

    def is_current(self) -> bool:
        pairs = zip(self._taken, _magnitudes(self._tensors), strict=True)
        return all(trees.close(then, now, 0.0) for then, now in pairs)


def all_finite(value: object) -> bool:
    return are_finite(trees.tensors(value))


def are_finite(tensors: Iterable[Tensor]) -> bool:
    return all(math.isfinite(group.sum().item()) for group in _magnitudes(tensors))


def _magnitudes(tensors: Iterable[Tensor]) -> list[Tensor]:
    groups: dict[object, list[Tensor]] = {}
    for tensor in tensors:
        plain = type(tensor) in (Tensor, torch.nn.Parameter) and tensor.layout == torch.strided and not tensor.is_nested
        if plain and tensor.is_floating_point() and tensor.itemsize > 1 and tensor.numel() and not tensor.is_meta:
            groups.setdefault((tensor.device, tensor.dtype), []).append(tensor)
    with torch.no_grad(), torch_private.unobserved():
        return [
            torch.stack(list(torch_private.norms(group, 1, torch.promote_types(group[0].dtype, torch.float32))))
            for group in groups.values()
        ]
