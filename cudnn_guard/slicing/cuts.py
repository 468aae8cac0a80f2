"""Where the batch lies in a tree of inputs or outputs, and taking rows out of it or putting them in."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import torch
from torch import Tensor

from cudnn_guard.recovery import trees
from cudnn_guard.recovery.fault import Refusal

SAMPLES = -1  # a list with one item for each row

# A tensor's dimension, SAMPLES, or a container's cuts by key. What is not named is the same for every row.
Cuts: TypeAlias = "int | dict[Any, Cuts]"

SAME = 1e-5  # the tolerance between two runs that did the same arithmetic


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
    """Slices that differ by one row at most, the larger first."""
    size, extra = divmod(batch, count)
    starts = [index * size + min(index, extra) for index in range(count + 1)]
    return [range(starts[index], starts[index + 1]) for index in range(count)]


def select(value: Any, cuts: Cuts, rows: Sequence[int], batch: int) -> Any:
    if isinstance(cuts, dict):
        children = trees.branches(value) or {}
        return trees.rebuild(
            value, {k: select(v, cuts[k], rows, batch) if k in cuts else v for k, v in children.items()}
        )
    if cuts == SAMPLES:
        return type(value)([value[row] for row in rows])
    if not isinstance(rows, range):
        return torch.cat([_narrow(value, cuts, range(row, row + 1), batch) for row in rows], cuts)
    part = _narrow(value, cuts, rows, batch)
    return part.contiguous() if value.is_contiguous() else part  # the model may call `view`


def spans(value: Any, cuts: Cuts | None) -> Iterator[Span]:
    """One for each of `trees.tensors(value)`."""
    if isinstance(cuts, dict):
        for key, child in (trees.branches(value) or {}).items():
            yield from spans(child, cuts.get(key))
    elif cuts == SAMPLES:
        yield from (Span(row=row) for row, sample in enumerate(value) for _ in trees.tensors(sample))
    else:
        yield from (Span(dim=cuts) for _ in trees.tensors(value))


def insert(whole: Any, part: Any, cuts: Cuts | None, rows: range, batch: int) -> Any:
    """Add the output of the next rows. The whole is allocated once, where joining would need room for it twice."""
    first = not rows.start
    if isinstance(cuts, dict):
        children, known = trees.branches(part) or {}, {} if first else trees.branches(whole) or {}
        if not first and list(children) != list(known):
            raise Refusal("the structure of the model's output differs from slice to slice")
        return trees.rebuild(part, {k: insert(known.get(k), v, cuts.get(k), rows, batch) for k, v in children.items()})
    if cuts is None:
        if not first and not agree(whole, part, SAME):
            raise Refusal("an output with no batch dimension differs from slice to slice")
        return part if first else whole
    if cuts == SAMPLES:
        if len(part) != len(rows):
            raise Refusal("a list in the model's output does not have an item for each row")
        return part if first else type(part)([*whole, *part])
    if first:
        whole = _allocate(part, cuts, part.shape[cuts] // len(rows) * batch)
    target = _narrow(whole, cuts, rows, batch)
    if target.shape != part.shape:
        raise Refusal("the shape of the model's output depends on the rows in a slice")
    target.copy_(part)
    return whole


def agree(first: Any, second: Any, tolerance: float) -> bool:
    ones, others = trees.leaves(first), trees.leaves(second)
    return len(ones) == len(others) and all(_leaves_agree(a, b, tolerance) for a, b in zip(ones, others, strict=True))


def _leaves_agree(first: Any, second: Any, tolerance: float) -> bool:
    if isinstance(first, Tensor) and isinstance(second, Tensor):
        return trees.close(first, second, tolerance)
    return first is second or (isinstance(first, trees.SCALARS) and type(first) is type(second) and first == second)


def _narrow(tensor: Tensor, dim: int, rows: range, batch: int) -> Tensor:
    each = tensor.shape[dim] // batch  # more than one where the batch is flattened with what follows it
    return tensor.narrow(dim, rows.start * each, len(rows) * each)


def _allocate(like: Tensor, dim: int, length: int) -> Tensor:
    shape = [length if index == dim else size for index, size in enumerate(like.shape)]
    order = range(like.dim()) if like.is_contiguous() else sorted(range(like.dim()), key=lambda d: -like.stride()[d])
    return torch.empty_permuted(shape, list(order), dtype=like.dtype, device=like.device)
