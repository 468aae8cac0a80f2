"""Convolutions of any kind.

A convolution is linear, so a weighted sum over the channels of its result can be had from the inputs for about the work
of one channel. Every element counts in that sum, so an error shows wherever it is. It takes only products and sums: no
cuBLAS, whose workspace would stay.

The image is the tensor that the kernel's windows move over, and the features have one place for each window. So the
input is the image and the output the features, and a transposed convolution has them the other way round.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from functools import lru_cache, reduce
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from cudnn_guard.checks.references.reference import Outputs, Pair, Reference, Rounding, tiles
from cudnn_guard.ops.call import Call

Sums = Iterator[tuple[Tensor, Tensor]]  # over the channels of a result, and what they should be


class Forward(Reference):
    """The output, summed over its channels."""

    def least_tile(self, outputs: Outputs) -> int:
        return _windows_of_a_channel(self.call, outputs[0])

    def pairs(self, outputs: Outputs, rounded: Rounding) -> Iterator[Pair]:
        call, (output,) = self.call, outputs
        assert output is not None
        if _is_transposed(call):
            sums = _Convolution(self, output, call["input"], rounded).image_sums(call["bias"])
        else:
            sums = _Convolution(self, call["input"], output, rounded).feature_sums(call["bias"])
        return ((0, *each) for each in sums)


class Backward(Reference):
    """The gradients of the input and the weight, each summed over its channels."""

    def least_tile(self, outputs: Outputs) -> int:
        return _windows_of_a_channel(self.call, self.call["grad_output"])

    def outputs(self, call: Call, result: object) -> Outputs:
        return super().outputs(call, result)[:2]  # torch itself sums the bias's gradient

    def pairs(self, outputs: Outputs, rounded: Rounding) -> Iterator[Pair]:
        call, (input_grad, weight_grad) = self.call, outputs
        grad, transposed = call["grad_output"], call["transposed"]
        if input_grad is not None and transposed:
            yield from ((0, *each) for each in _Convolution(self, grad, input_grad, rounded).feature_sums())
        elif input_grad is not None:
            yield from ((0, *each) for each in _Convolution(self, input_grad, grad, rounded).image_sums())
        if weight_grad is not None:
            image, features = (grad, call["input"]) if transposed else (call["input"], grad)
            yield 1, *_Convolution(self, image, features, rounded).weight_sums(weight_grad)


class _Convolution:
    """An image and its features, both viewed by sample, group, channel and place; and the weight between them."""

    def __init__(self, reference: Reference, image: Tensor, features: Tensor, rounded: Rounding) -> None:
        call, self._tile = reference.call, reference.tile
        weight, groups = call["weight"], call["groups"] or 1
        self._rounded, self._kernel, self._dims = rounded, weight.shape[2:], weight.dim() - 2
        batched = (tensor if tensor.dim() == weight.dim() else tensor[None] for tensor in (image, features))
        self._image, self._features = (tensor.unflatten(1, (groups, -1)) for tensor in batched)
        self._weight = weight.unflatten(0, (groups, -1))
        self._places = self._features.shape[3:]
        # One channel of one sample, as windows or as it is.
        self._unit = max(self._places.numel() * self._kernel.numel(), self._image.shape[3:].numel())
        self._strides, self._gaps = (self._each(call[name], 1) for name in ("stride", "dilation"))
        self._spans = [(size - 1) * gap + 1 for size, gap in zip(self._kernel, self._gaps, strict=True)]
        padding = call["padding"]
        same = [(span - 1) // 2 for span in self._spans]
        before = same if padding == "same" else self._each(None if padding == "valid" else padding, 0)
        self._padded = [(n - 1) * s + span for n, s, span in zip(self._places, self._strides, self._spans, strict=True)]
        sizes = zip(before, self._padded, self._image.shape[3:], strict=True)
        # Negative where no window reaches the image's end.
        self._padding = [pad for left, padded, size in reversed(list(sizes)) for pad in (left, padded - left - size)]

    def feature_sums(self, bias: Tensor | None = None) -> Sums:
        weight = self._for_windows(self._channel_sum(self._rounded(self._weight), 1))
        for rows, groups in self._tiles():
            image, over = self._image[rows, groups], (2, *range(-self._dims, 0))
            parts = ((self._windows(image[:, :, c]) * weight[groups, c]).sum(over) for c in self._channels(image))
            yield self._channel_sum(self._features[rows, groups], 2), self._biased(_total(parts), bias, groups)

    def image_sums(self, bias: Tensor | None = None) -> Sums:
        weight = self._for_windows(self._channel_sum(self._rounded(self._weight), 2))
        for rows, groups in self._tiles():
            features = self._features[rows, groups]
            parts = ((self._spread(features[:, :, c]) * weight[groups, c]).sum(2) for c in self._channels(features))
            expected = self._biased(self._folded(_total(parts)), bias, groups)
            yield self._channel_sum(self._image[rows, groups], 2), expected

    def weight_sums(self, gradient: Tensor) -> tuple[Tensor, Tensor]:
        found = self._channel_sum(gradient.unflatten(0, self._weight.shape[:2]), 1)
        expected, over = torch.zeros_like(found), (0, *range(3, 3 + self._dims))
        for rows, groups in self._tiles():
            image = self._image[rows, groups]
            features = self._spread(self._channel_sum(self._features[rows, groups], 2)[:, :, None])
            for channels in self._channels(image):
                expected[groups, channels].add_((self._windows(image[:, :, channels]) * features).sum(over))
        return found, expected

    def _each(self, values: list[int] | None, default: int) -> list[int]:
        return list(values) if values and len(values) > 1 else [values[0] if values else default] * int(self._dims)

    def _tiles(self) -> Iterator[tuple[slice, ...]]:
        """Of samples and groups, with room for a few channels at a time."""
        return tiles(self._image.shape[:2], 4 * self._unit, self._tile)

    def _channels(self, part: Tensor) -> Iterator[slice]:
        return (channels for (channels,) in tiles(part.shape[2:3], self._unit * part.shape[:2].numel(), self._tile))

    def _channel_sum(self, tensor: Tensor, dim: int) -> Tensor:
        count, before = tensor.shape[dim], (slice(None),) * dim
        factors = _factors(count).to(tensor.device, non_blocking=True).view(-1, *(1,) * (tensor.dim() - dim - 1))
        cuts = tiles([count], tensor.numel() // count, self._tile)
        return _total((tensor[(*before, channels)] * factors[channels]).sum(dim) for (channels,) in cuts)

    def _windows(self, image: Tensor) -> Tensor:
        """Its last dimensions are the window's place, and then the place in the window."""
        image = self._rounded(image)
        image = F.pad(image, self._padding) if any(self._padding) else image
        for dim, (span, stride, gap) in enumerate(zip(self._spans, self._strides, self._gaps, strict=True), 3):
            image = image.unfold(dim, span, stride)[..., ::gap]
        return image

    def _folded(self, windows: Tensor) -> Tensor:
        """The reverse for one channel: an image in which each place has the sum of the windows that cover it."""
        for axis in reversed(range(self._dims)):
            dim, stride, before = 2 + axis, self._strides[axis], (slice(None),) * (2 + axis)
            total = windows.new_zeros(*windows.shape[:dim], self._padded[axis], *windows.shape[dim + 1 : -1])
            for offset, values in enumerate(windows.unbind(-1)):
                start = offset * self._gaps[axis]
                total[(*before, slice(start, start + stride * self._places[axis], stride))].add_(values)
            windows = total
        return F.pad(windows, [-pad for pad in self._padding]) if any(self._padding) else windows

    def _for_windows(self, weight: Tensor) -> Tensor:
        return weight[(slice(None), slice(None), *(None,) * self._dims)]

    def _spread(self, features: Tensor) -> Tensor:
        return self._rounded(features)[(..., *(None,) * self._dims)]

    def _biased(self, sums: Tensor, bias: Tensor | None, groups: slice) -> Tensor:
        if bias is None:
            return sums
        by_group = self._channel_sum(self._rounded(bias.unflatten(0, (len(self._weight), -1))), 1)
        return sums + by_group[groups].view(-1, *(1,) * self._dims)


def _total(parts: Iterator[Tensor]) -> Tensor:
    return reduce(Tensor.add_, parts)


@lru_cache(maxsize=256)
def _factors(count: int) -> Tensor:
    """Random, with a norm near 1. None is near 0, nor is their sum, or an equal error in all channels would cancel."""
    generator = torch.Generator().manual_seed(0)
    while True:
        drawn = torch.rand(count, generator=generator, dtype=torch.float32, device="cpu") - 0.5
        factors = (drawn + drawn.sign() * 0.75) / math.sqrt(count)
        if abs(factors.sum()) > 0.5:
            return factors


def _windows_of_a_channel(call: Call, output: Any) -> int:
    features, kernel = call["input"] if _is_transposed(call) else output, call["weight"].shape[2:]
    return int(features.shape[-len(kernel) :].numel() * kernel.numel())


def _is_transposed(call: Call) -> bool:
    return bool(call["transposed"] if "transposed" in call.names else "output_padding" in call.names)
