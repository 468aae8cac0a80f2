"""RNNs, on torch's own kernels. Of a large batch, only the first and the last rows."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from cudnn_guard.checks.references.reference import TILE, Outputs, Pair, Reference, Rounding
from cudnn_guard.engine import scope
from cudnn_guard.ops.call import Call

_MAX_CELLS = 4096  # time steps in all layers and directions; torch launches several kernels for each
_SEQUENCES = ("input", "grad_output")
_STATES = ("hx", "cx", "grad_hy", "grad_cy")


class Forward(Reference):
    """The output and the final states."""

    def least_tile(self, outputs: Outputs) -> int:
        return sum(map(Tensor.numel, self.call["weight"])) + (min(self._size(), 4 * TILE) if self._is_packed() else 0)

    def pairs(self, outputs: Outputs, rounded: Rounding) -> Iterator[Pair]:
        call, batch_dim = self.call, 0 if self.call["batch_first"] else 1
        rows = self._rows(batch_dim)

        def cut(value: Any, dim: int | None) -> Any:
            if isinstance(value, (list, tuple)):
                return [cut(each, dim) for each in value]
            return rounded((value if rows is None or dim is None else value.index_select(dim, rows)).float())

        dims = {**dict.fromkeys(_SEQUENCES, batch_dim), **dict.fromkeys(_STATES, 1), "weight": None}
        part = self.twin().but(**{name: cut(call[name], dim) for name, dim in dims.items() if call[name] is not None})
        expected = self.outputs(part, self.op.without_cudnn(part))
        for number, (output, wanted) in enumerate(zip(outputs, expected, strict=False)):
            if output is not None and wanted is not None and rows is None:
                yield number, output, wanted
            elif output is not None and wanted is not None and rows is not None and number < 3:  # the rest are sums
                yield number, output.index_select(1 if number else batch_dim, rows), wanted

    def can_compare(self) -> bool:
        call, thread = self.call, threading.get_ident()
        if self.op.caveats(call) or (call["train"] and call["dropout"] and call["num_layers"] > 1):
            return False
        # Only the process's flag keeps an RNN off cuDNN, and another thread's calls would change with it.
        threads = {other.thread for other in scope.open_scopes} | ({thread} if self.op.phase == "forward" else set())
        fits = not self._is_packed() or self._size() <= 4 * TILE
        return len(threads) <= 1 and fits and self.op.size(call) * len(self._state()) <= _MAX_CELLS

    def _rows(self, batch_dim: int) -> Tensor | None:
        """None for all."""
        if self._is_packed():
            return None
        batch = self.call["input"].shape[batch_dim]
        half = max(1, batch * TILE // self._size() // 2)
        if 2 * half >= batch:
            return None
        return torch.tensor([*range(half), *range(batch - half, batch)], device=self.call["input"].device)

    def _is_packed(self) -> bool:
        return bool(self.call["input"].dim() == 2)

    def _state(self) -> Tensor:
        state: Tensor = self.call["hx"] if isinstance(self.call["hx"], Tensor) else self.call["hx"][-1]
        return state

    def _size(self) -> int:
        """About what the gates of all steps hold."""
        return int(4 * self.call["input"].shape[:-1].numel() * len(self._state()) * self._state().shape[-1])


class Backward(Forward):
    """The gradients of the input, the states and the weights."""

    can_run_twice = False  # cuDNN overwrites what the forward pass has saved

    @staticmethod
    def may_use_cudnn(call: Call) -> bool:
        return "reserve" in call.names

    def least_scale(self) -> float:
        """A gate's derivative comes from its rounded value, so near saturation it has few right digits."""
        incoming = (self.call[name] for name in ("grad_output", "grad_hy", "grad_cy"))
        return 3 * max((float(g.abs().max()) for g in incoming if g is not None and g.itemsize < 4), default=0.0)

    def outputs(self, call: Call, result: Any) -> Outputs:
        *data, weights = result
        wanted = call["output_mask"]
        found = [grad if asked else None for grad, asked in zip(data, wanted, strict=False)]
        return [*found, *(weights if wanted[3] else ())]
