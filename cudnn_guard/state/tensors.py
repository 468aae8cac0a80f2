"""Small questions about tensors, which every kind of tensor must be able to answer."""

from __future__ import annotations

import weakref
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter

from cudnn_guard import torch_private

NEGLIGIBLE_BYTES = 2**20  # the guard holds no larger tensor that the program has dropped


class WeakTensor(weakref.ref[Tensor]):
    """A weak reference of the guard's, which stands in a tensor's place."""


def version(tensor: Tensor) -> int:
    return -1 if tensor.is_inference() else torch_private.version(tensor)


def shape(tensor: Tensor) -> tuple[int, ...]:
    return () if tensor.is_nested else tuple(tensor.shape)


def layout(tensor: Tensor) -> tuple[Any, ...]:
    """Its shape, type, device and strides."""
    if tensor.is_nested or tensor.layout is not torch.strided:
        return shape(tensor), tensor.dtype, tensor.device, None
    return tensor.shape, tensor.dtype, tensor.device, tensor.stride()


def size_in_bytes(tensor: Tensor) -> int:
    with torch_private.without_overrides():
        return tensor.numel() * tensor.itemsize


def is_plain(tensor: Tensor) -> bool:
    """Whether it is dense, has data, and is no subclass."""
    dense = type(tensor) in (Tensor, Parameter) and tensor.layout == torch.strided
    return dense and not tensor.is_nested and not tensor.is_meta


def storages(found: Iterable[Tensor]) -> set[int]:
    return {torch_private.storage_id(tensor) for tensor in found if is_plain(tensor)}


def fresh_copy(tensor: Tensor) -> Tensor:
    return tensor.detach().clone().requires_grad_(tensor.requires_grad)


def rounding(found: list[Tensor]) -> float:
    """The tolerance for results of other kernels, such as those for another batch size."""
    halves = any(tensor.is_floating_point() and tensor.itemsize < 4 for tensor in found)
    if halves or torch.is_autocast_enabled("cuda") or torch.is_autocast_enabled("cpu"):
        return 0.1
    return 0.02 if any(tensor.is_cuda for tensor in found) else 0.001  # TF32


def close(first: Tensor, second: Tensor, tolerance: float) -> bool:
    """Whether they are equal within a share of the largest magnitude. Integers must be equal."""
    if first.shape != second.shape or first.dtype != second.dtype:
        return False
    if not first.numel() or not (first.is_floating_point() or first.is_complex()):
        return torch.equal(first, second)
    first, second = first.detach(), second.detach()
    sizes = first.abs()
    scale = float(sizes.where(sizes < torch.finfo(sizes.dtype).max / 2, 0.0).max())  # a mask's value is no magnitude
    return bool(torch.isclose(first, second, rtol=0.0, atol=tolerance * scale, equal_nan=True).all())


class Versions:
    """The version counters of some tensors, to tell later whether they were replaced or changed in place."""

    __slots__ = ("_versions",)

    def __init__(self, found: list[Tensor]) -> None:
        self._versions = []
        for tensor in found:
            self._versions.append((weakref.ref(tensor), -1 if tensor.is_inference() else torch_private.version(tensor)))

    def are_among(self, found: list[Tensor]) -> bool:
        present = {id(tensor) for tensor in found}
        return all((t := ref()) is not None and id(t) in present and version(t) == at for ref, at in self._versions)

    def changed(self) -> list[Tensor]:
        return [tensor for ref, at in self._versions if (tensor := ref()) is not None and version(tensor) != at]
