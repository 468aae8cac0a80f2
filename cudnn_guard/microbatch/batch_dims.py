"""Where the batch lies in a tree of inputs or outputs, and taking rows out of it or putting them in."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import torch
from torch import Tensor

from cudnn_guard.state import tensors, trees

SAMPLES = -1  # a list with one item for each row

# A tensor's dimension, SAMPLES, or a container's dims by key. What is not named is the same for every row.
BatchDims: TypeAlias = "int | dict[Any, BatchDims]"

SAME = 1e-5  # the tolerance between two runs that did the same arithmetic


class Unsplittable(Exception):
    """Raised where a module cannot run in micro-batches. It runs whole, and its children get their turn."""


@dataclass(frozen=True)
class Span:
    """How one tensor of a tree relates to the rows."""

    dim: int | None = None
    row: int | None = None  # if it belongs to one sample

    def is_in(self, rows: range) -> bool:
        return self.row is None or self.row in rows

    def of(self, tensor: Tensor, rows: range, batch: int) -> Tensor:
        return tensor if self.dim is None else _narrow(tensor, self.dim, rows, batch)


def divide(batch: int, count: int) -> list[range]:
    """Micro-batches that differ by one row at most, the larger first."""
    size, extra = divmod(batch, count)
    starts = [index * size + min(index, extra) for index in range(count + 1)]
    return [range(starts[index], starts[index + 1]) for index in range(count)]


def deal(batch: int, count: int) -> list[list[int]]:
    """As many micro-batches, with the rows dealt out in turn, so that each row has other neighbours."""
    return [list(range(first, batch, count)) for first in range(count)]


def select(value: Any, dims: BatchDims, rows: Sequence[int], batch: int) -> Any:
    if isinstance(dims, dict):
        children = trees.branches(value) or {}
        return trees.rebuild(
            value, {k: select(v, dims[k], rows, batch) if k in dims else v for k, v in children.items()}
        )
    if dims == SAMPLES:
        return type(value)([value[row] for row in rows])
    if value.is_meta and not isinstance(rows, range):  # the rows are all alike
        return _allocate(value, dims, value.shape[dims] // batch * len(rows))
    if not isinstance(rows, range):
        return torch.cat([_narrow(value, dims, range(row, row + 1), batch) for row in rows], dims)
    part = _narrow(value, dims, rows, batch)
    return part.contiguous() if value.is_contiguous() else part  # the model may call `view`


def spans(value: Any, dims: BatchDims | None) -> Iterator[Span]:
    """One for each of `trees.tensors(value)`."""
    if isinstance(dims, dict):
        for key, child in (trees.branches(value) or {}).items():
            yield from spans(child, dims.get(key))
    elif dims == SAMPLES:
        yield from (Span(row=row) for row, sample in enumerate(value) for _ in trees.tensors(sample))
    else:
        yield from (Span(dim=dims) for _ in trees.tensors(value))


def insert(whole: Any, part: Any, dims: BatchDims | None, rows: range, batch: int) -> Any:
    """Add the output of the next rows. The whole is allocated once, where joining would need room for it twice."""
    first = not rows.start
    if isinstance(dims, dict):
        children, known = trees.branches(part) or {}, {} if first else trees.branches(whole) or {}
        if not first and list(children) != list(known):
            raise Unsplittable("the structure of its output differs from micro-batch to micro-batch")
        return trees.rebuild(part, {k: insert(known.get(k), v, dims.get(k), rows, batch) for k, v in children.items()})
    if dims is None:
        if not first and not agree(whole, part, SAME):
            raise Unsplittable("an output with no batch dimension differs from micro-batch to micro-batch")
        return part if first else whole
    if dims == SAMPLES:
        if len(part) != len(rows):
            raise Unsplittable("a list in its output does not have an item for each row")
        return part if first else type(part)([*whole, *part])
    if first:
        whole = _allocate(part, dims, part.shape[dims] // len(rows) * batch)
    target = _narrow(whole, dims, rows, batch)
    if target.shape != part.shape:
        raise Unsplittable("the shape of its output depends on the rows in a micro-batch")
    target.copy_(part)
    return whole


def agree(first: Any, second: Any, tolerance: float) -> bool:
    ones, others = trees.leaves(first), trees.leaves(second)
    return len(ones) == len(others) and all(_leaves_agree(a, b, tolerance) for a, b in zip(ones, others, strict=True))


def _leaves_agree(first: Any, second: Any, tolerance: float) -> bool:
    if isinstance(first, Tensor) and isinstance(second, Tensor):
        return tensors.close(first, second, tolerance)
    return first is second or (trees.is_constant(first) and type(first) is type(second) and first == second)


def _narrow(tensor: Tensor, dim: int, rows: range, batch: int) -> Tensor:
    each = tensor.shape[dim] // batch  # more than one where the batch is flattened with what follows it
    return tensor.narrow(dim, rows.start * each, len(rows) * each)


def _allocate(like: Tensor, dim: int, length: int) -> Tensor:
    shape = [length if index == dim else size for index, size in enumerate(like.shape)]
    order = range(like.dim()) if like.is_contiguous() else sorted(range(like.dim()), key=lambda d: -like.stride()[d])
    return torch.empty_permuted(shape, list(order), dtype=like.dtype, device=like.device)
