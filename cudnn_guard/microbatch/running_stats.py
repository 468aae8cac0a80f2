"""The running statistics of norm layers under micro-batches, which must advance once a step."""

from __future__ import annotations

from collections.abc import Iterable

from cudnn_guard import torch_private
from cudnn_guard.state.flat_copy import FlatCopy, flat_copies
from cudnn_guard.state.module_index import ModuleIndex, alive


class RunningStats:
    """The average of the statistics after each micro-batch, each of which starts from the same."""

    def __init__(self, indexes: Iterable[ModuleIndex]) -> None:
        norms = {id(norm): norm for index in indexes for norm in alive(index.norms) if norm.training}
        self.buffers = [b for norm in norms.values() for b in torch_private.own_buffers(norm).values() if b is not None]
        self._floats = [buffer for buffer in self.buffers if buffer.is_floating_point()]
        self._means: list[FlatCopy] = []
        self._rows = 0.0

    def add(self, rows: float) -> None:
        """Take the statistics after a micro-batch into the average."""
        latest = flat_copies(self._floats)
        self._rows += rows
        with torch_private.unobserved():
            for mean, new in zip(self._means, latest, strict=False):
                mean.flat.lerp_(new.flat, rows / self._rows)
        self._means = self._means or latest

    def write(self) -> None:
        for mean in self._means:
            mean.restore()
