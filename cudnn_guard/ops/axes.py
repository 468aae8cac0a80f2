"""Running a call in chunks, along a direction in which its work is independent."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from cudnn_guard.ops import layout
from cudnn_guard.ops.call import Call

MAX_GRID = 65_535
Run = Callable[[Call], Any]


class Axis(ABC):
    """One way to cut a call."""

    name: str  # for the report

    @abstractmethod
    def most(self, call: Call, min_batch: int) -> int:
        """Into how many chunks it can be cut; 1 if not at all."""

    def needed(self, call: Call) -> int:
        """More than one where this axis by itself is beyond a known limit."""
        return 1

    @abstractmethod
    def in_chunks(self, call: Call, count: int, run: Run) -> Any:
        """What the whole call would return, from `run` on each chunk."""


@dataclass(frozen=True)
class Dim(Axis):
    """A dimension of some of the arguments, such as the batch, the channels or the heads.

    An argument that lacks it, or is broadcast along it, goes whole into each chunk, and its gradient is a sum.
    """

    name: str
    dims: Mapping[str, int]  # where the arguments and results have it, by name; a list of sizes counts too
    results: tuple[str, ...]  # a gradient has its argument's name; any further results are alike in all chunks
    limit: int = MAX_GRID  # the longest that all kernels take

    def most(self, call: Call, min_batch: int) -> int:
        return max(1, self._length(call) // (min_batch if self.name == "the batch" else 1))

    def needed(self, call: Call) -> int:
        return -(-self._length(call) // self.limit)

    def in_chunks(self, call: Call, count: int, run: Run) -> Any:
        length, sizes = self._length(call), self._sizes(call)
        step = -(-length // count)
        steps = [min(step, length - start) for start in range(0, length, step)]
        # Grouped attention has several heads of the query for each of the key.
        cut = {name: self._split(call, name, [each * size // length for each in steps]) for name, size in sizes.items()}
        dims = [self.dims.get(name) if name in cut or call[name] is None else None for name in self.results]
        results = Results()
        for index, each in enumerate(steps):
            chunk = call.but(**{name: _as_dense_as(call[name], parts[index]) for name, parts in cut.items()})
            for dim, (joined, part) in zip(dims, results.parts(run(chunk)), strict=False):
                if part is not None and dim is not None:
                    joined.append(part, dim, part.shape[dim] * length // each)
                elif part is not None:
                    joined.add(part)
        return results.whole()

    def _sizes(self, call: Call) -> dict[str, int]:
        shapes = {name: getattr(call[name], "shape", call[name]) or () for name in self.dims}
        found = {
            name: shapes[name][dim] for name, dim in self.dims.items() if -len(shapes[name]) <= dim < len(shapes[name])
        }
        return {name: size for name, size in found.items() if size > 1}

    def _length(self, call: Call) -> int:
        return math.gcd(*self._sizes(call).values()) or 1

    def _split(self, call: Call, name: str, sizes: list[int]) -> Sequence[Any]:
        value, dim = call[name], self.dims[name]
        if isinstance(value, Tensor):
            return torch.split(value, sizes, dim)
        return [[*value[:dim], size, *value[dim:][1:]] for size in sizes]


def _as_dense_as(whole: Any, part: Any) -> Any:
    """Kernels assume this of what their forward pass made, and a limit on indices counts the gaps too."""
    return part.clone() if isinstance(part, Tensor) and not layout.is_dense(part) and layout.is_dense(whole) else part


class Joined:
    """One result of a call, as its chunks come in. It gets the order in memory that the first chunk has."""

    def __init__(self, first: Any) -> None:
        self._value, self._started, self._end = first, False, 0
        self._dtype = getattr(first, "dtype", None)
        self._parts: list[Tensor] = []

    def append(self, part: Tensor, dim: int, total: int) -> None:
        self._dim = dim % part.dim()
        if part.requires_grad:  # copies into one tensor would each cost its whole size in backward
            self._parts.append(part)
        else:
            self._allocate(part, dim, total).narrow(dim, self._end, part.shape[dim]).copy_(part)
            self._end += part.shape[dim]

    def add_at(self, part: Tensor, dim: int, start: int, total: int) -> None:
        """For chunks that overlap."""
        whole = self._allocate(part, dim, total, zeros=True)
        whole.narrow(dim, start, part.shape[dim]).add_(part)

    def add(self, part: Tensor) -> None:
        wide = torch.promote_types(part.dtype, torch.float32)
        self._value = self._value.add_(part) if self._started else part.to(wide, copy=True)
        self._started = True

    def whole(self) -> Any:
        if not self._parts:
            return self._value.to(self._dtype) if self._started else self._value
        order = layout.order(self._parts[0])
        joined = torch.cat([part.permute(order) for part in self._parts], order.index(self._dim)).contiguous()
        return joined if order == sorted(order) else joined.permute([order.index(dim) for dim in sorted(order)])

    def _allocate(self, part: Tensor, dim: int, total: int, zeros: bool = False) -> Tensor:
        if not self._started:
            shape = list(part.shape)
            shape[dim] = total
            self._value = torch.empty_permuted(shape, layout.order(part), dtype=part.dtype, device=part.device)
            self._started = True
            if zeros:
                self._value.zero_()
        value: Tensor = self._value
        return value


class Results:
    """All the results of a call, as its chunks come in."""

    def __init__(self) -> None:
        self._joined: list[Joined] = []

    def parts(self, result: Any) -> list[tuple[Joined, Any]]:
        self._single = isinstance(result, Tensor)
        values = [result] if self._single else result
        self._joined = self._joined or [Joined(value) for value in values]
        return list(zip(self._joined, values, strict=True))

    def whole(self) -> Any:
        values = tuple(joined.whole() for joined in self._joined)
        return values[0] if self._single else values
