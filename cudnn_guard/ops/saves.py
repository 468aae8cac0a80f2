"""Keeps a failed attempt's saved tensors away from activation checkpointing.

Checkpointing matches the tensors of the forward pass to those of the recomputation by their order. An operation saves
its inputs before it runs, so a failed attempt would shift that order, and with it the gradients.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from cudnn_guard.torch_private import Hook


class HeldSaves:
    """Saved-tensor hooks that hold back what an operation saves until it has succeeded."""

    def __init__(self, hooks: tuple[Hook, Hook], written_last: list[Tensor]) -> None:
        """A hook that raises would have ended the operation ahead of its writes to `written_last`."""
        self._before = [(tensor, tensor.detach().clone()) for tensor in written_last]
        self._pack, self._unpack = hooks
        self._boxes: list[list[Any]] = []

    def attempt(self, run: Callable[[], Any]) -> Any:
        unpack = self._unpack
        try:
            with torch.autograd.graph.saved_tensors_hooks(self._box, lambda box: unpack(box[0])):
                return run()
        except BaseException:
            self._empty()
            raise

    def pass_on(self) -> None:
        try:
            with torch.no_grad():  # as when torch calls the hook
                while self._boxes:
                    self._boxes[0][0] = self._pack(self._boxes[0][0])
                    del self._boxes[0]
        except Exception:  # so checkpointing ends a recomputation early
            for tensor, values in self._before:
                tensor.data.copy_(values)
            raise
        finally:
            self._empty()

    def _box(self, tensor: Tensor) -> list[Any]:
        self._boxes.append([tensor])
        return self._boxes[-1]

    def _empty(self) -> None:
        while self._boxes:
            self._boxes.pop().clear()  # an output in its own node's box would never be freed
