"""What a comparison needs to know of one call."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import product
from typing import Any

from torch import Tensor

from cudnn_guard.ops.call import Call
from cudnn_guard.ops.operation import Op

TILE = 2**23  # elements in one temporary tensor, unless the call's own are larger and there is room

Outputs = Sequence[Tensor | None]
Pair = tuple[int, Tensor, Tensor]  # an output's number, a part or a summary of that output, and what it should be
Rounding = Callable[[Tensor], Tensor]  # stands where a sound kernel may round


class Reference:
    """The expected outputs of one call. It is made before the call, since that may change its arguments."""

    can_run_twice = True
    outvotes_both = True  # whether it is right where the results with and without cuDNN both differ from it

    def __init__(self, op: Op, call: Call) -> None:
        self.op, self.tile = op, TILE
        self.call = replace(call, args=_detached(call.args), kwargs={k: _detached(v) for k, v in call.kwargs.items()})

    @staticmethod
    def may_use_cudnn(call: Call) -> bool:
        return True

    def outputs(self, call: Call, result: Any) -> Outputs:
        """Those that the call has computed, each always in the same place."""
        found = [result] if isinstance(result, Tensor) else result
        wanted = call["output_mask"] or [True] * len(found)
        return [output if asked else None for output, asked in zip(found, wanted, strict=False)]

    def pairs(self, outputs: Outputs, rounded: Rounding) -> Iterator[Pair]:
        """Raises `NotApplicable` for a call that only a run without cuDNN can be compared with."""
        raise NotImplementedError

    def can_compare(self) -> bool:
        """False for a call whose result no reference can know, such as one with dropout."""
        return True

    def least_tile(self, outputs: Outputs) -> int:
        """The elements of a temporary tensor that cannot be cut further."""
        return 0

    def least_scale(self) -> float:
        """The magnitude that a kernel rounds at, where its outputs may be far smaller."""
        return 0.0

    def twin(self) -> Call:
        """The same call, such that making it leaves no trace."""
        return self.call.but(**{name: 0.0 for name in ("dropout", "dropout_p") if self.call[name]})

    def undo(self, call: Call) -> None:
        """Take back what the call has done to its arguments."""


def tiles(sizes: Sequence[int], unit: int, tile: int) -> Iterator[tuple[slice, ...]]:
    """Cut a grid whose cells have `unit` elements each into blocks of about `tile`, the first dimension first."""
    steps: list[int] = []
    for size in reversed(sizes):
        steps.insert(0, max(1, min(size, tile // max(1, unit))))
        unit *= size
    cuts = ([slice(at, at + step) for at in range(0, size, step)] for size, step in zip(sizes, steps, strict=True))
    return product(*cuts)


def _detached(value: Any) -> Any:
    if isinstance(value, (list, tuple)):
        return type(value)(map(_detached, value))
    return value.detach() if isinstance(value, Tensor) else value
