"""Grid sampling, on torch's own kernel. cuDNN serves only bilinear sampling with zero padding and aligned corners."""

from __future__ import annotations

from collections.abc import Iterator

import torch
from torch import Tensor

from cudnn_guard.checks.references.reference import Outputs, Pair, Reference, Rounding, tiles
from cudnn_guard.ops.call import Call

_OPTIONS = (0, 0, True)


class Forward(Reference):
    """The output, a few samples at a time."""

    @staticmethod
    def may_use_cudnn(call: Call) -> bool:
        options = (call["interpolation_mode"], call["padding_mode"], call["align_corners"])
        return call["grid"].dim() == 4 and ("align_corners" not in call.names or options == _OPTIONS)

    def least_tile(self, outputs: Outputs) -> int:
        return self.op.size(self.call) // len(self.call["grid"])

    def pairs(self, outputs: Outputs, rounded: Rounding) -> Iterator[Pair]:
        assert outputs[0] is not None
        for rows, image, grid in self._parts(rounded):
            yield 0, outputs[0][rows], torch.grid_sampler_2d(image, grid, *_OPTIONS)

    def _parts(self, rounded: Rounding) -> Iterator[tuple[slice, Tensor, Tensor]]:
        images, grid = self.call[self.op.input], self.call["grid"]
        for (rows,) in tiles([len(grid)], self.least_tile(()), self.tile):
            part = grid[rows].float()
            yield rows, rounded(images[rows].float()), rounded(part) if grid.itemsize < 4 else part


class Backward(Forward):
    """The gradients of the image and the grid."""

    def can_compare(self) -> bool:
        return not torch.are_deterministic_algorithms_enabled()  # which torch's kernel is not

    def pairs(self, outputs: Outputs, rounded: Rounding) -> Iterator[Pair]:
        image_grad, grid_grad = outputs
        for rows, image, grid in self._parts(rounded):
            grad = rounded(self.call["grad_output"][rows].float())
            for_image, for_grid = torch.ops.aten.grid_sampler_2d_backward(grad, image, grid, *_OPTIONS, [True, True])
            if image_grad is not None:
                yield 0, image_grad[rows], for_image
            if grid_grad is not None:
                smooth = self._is_between_pixels(rows)
                yield 1, grid_grad[rows] * smooth, for_grid * smooth

    def _is_between_pixels(self, rows: slice) -> Tensor:
        """The gradient jumps at each pixel's centre, and rounding decides on which side of it a point falls."""
        grid, (height, width) = self.call["grid"][rows], self.call[self.op.input].shape[2:]
        places = (grid.float() + 1) * grid.new_tensor([width - 1, height - 1], dtype=torch.float32) / 2
        margin = max(1e-3, 2 * torch.finfo(grid.dtype).eps * max(height, width))
        between: Tensor = ((places - places.round()).abs() > margin).all(-1, keepdim=True)
        return between
