"""The running statistics of norm layers advance once a step, however many slices it has."""

from __future__ import annotations

from collections.abc import Iterable

from cudnn_guard import torch_private
from cudnn_guard.recovery.copies import Copies, copies_of
from cudnn_guard.recovery.inventory import Inventory, alive


class Statistics:
    """Each slice starts from the same statistics, and the results are averaged."""

    def __init__(self, inventories: Iterable[Inventory]) -> None:
        norms = {id(norm): norm for inventory in inventories for norm in alive(inventory.norms) if norm.training}
        self.buffers = [b for norm in norms.values() for b in torch_private.own_buffers(norm).values() if b is not None]
        self._floats = [buffer for buffer in self.buffers if buffer.is_floating_point()]
        self._means: list[Copies] = []
        self._rows = 0.0

    def add(self, rows: float) -> None:
        """After a slice."""
        latest = copies_of(self._floats)
        self._rows += rows
        for mean, new in zip(self._means, latest, strict=False):
            mean.flat.lerp_(new.flat, rows / self._rows)
        self._means = self._means or latest

    def write(self) -> None:
        for mean in self._means:
            mean.restore()
