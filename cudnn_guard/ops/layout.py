"""How tensors lie in memory. A later `.view`, and compiled code, rely on the strides that cuDNN would have given."""

from __future__ import annotations

from itertools import accumulate
from operator import mul

import torch
from torch import Tensor

from cudnn_guard import torch_private

_CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}


def suggested_format(*tensors: Tensor) -> torch.memory_format:
    """The format that torch reads from the strides of any of them, which need not be dense."""
    return next((_CHANNELS_LAST[t.dim()] for t in tensors if _has_channels_last(t)), torch.contiguous_format)


def _has_channels_last(tensor: Tensor) -> bool:
    sizes, strides, least = tensor.shape, tensor.stride(), 0
    if len(sizes) not in _CHANNELS_LAST or not strides[1] or not tensor.numel():
        return False
    for dim in (1, *range(len(sizes) - 1, 1, -1), 0):
        if strides[dim] < least or (dim == 0 and least == strides[1]):  # the latter fits either format
            return False
        least = strides[dim] * sizes[dim]
    return True


def order(tensor: Tensor) -> list[int]:
    """Its dimensions, from the outermost in memory to the innermost."""
    return sorted(range(tensor.dim()), key=lambda dim: (-tensor.stride()[dim], tensor.shape[dim] == 1))


def is_dense(tensor: Tensor) -> bool:
    dims = sorted((stride, size) for stride, size in zip(tensor.stride(), tensor.shape, strict=True) if size != 1)
    spans = accumulate((size for _, size in dims), mul, initial=1)
    return not tensor.numel() or all(stride == span for (stride, _), span in zip(dims, spans, strict=False))


def is_misaligned(tensor: Tensor) -> bool:
    return bool(tensor.storage_offset() * tensor.itemsize % 16)


def in_format(tensor: Tensor, memory_format: torch.memory_format) -> Tensor:
    """Unlike `contiguous`, it also sets the strides of dimensions of size one, which later layers read."""
    wanted = torch.empty(tensor.shape, device="meta", memory_format=memory_format).stride()
    return tensor if tensor.stride() == wanted else tensor.clone(memory_format=memory_format)


def with_gradient_in(tensor: Tensor, memory_format: torch.memory_format) -> Tensor:
    """An alias, whose gradient is put into this format."""
    alias = tensor[...]
    if alias.grad_fn is not None:
        torch_private.add_node_prehook(
            alias.grad_fn, lambda grads: None if grads[0] is None else (in_format(grads[0], memory_format),)
        )
    return alias
