"""Cutting a decorated function's arguments into micro-batches, and joining what it returns for each."""

from __future__ import annotations

import math
import numbers
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from cudnn_guard.engine.settings import Accumulate, MicroBatch
from cudnn_guard.microbatch import batch_dims, candidates
from cudnn_guard.state import trees
from cudnn_guard.state.errors import NotApplicable
from cudnn_guard.state.trees import Arguments


class Losses(NamedTuple):
    """The micro-batches' losses, and the weights that they have in the whole batch's."""

    values: list[float]
    weights: list[float]

    def are(self, results: Sequence[Any]) -> bool:
        """Whether the results are these losses, times a constant such as a GradScaler's."""
        pairs = zip(map(float, results), self.values, strict=True)
        return all(math.isclose(each * self.values[0], loss * float(results[0]), rel_tol=1e-5) for each, loss in pairs)


def split_rows(arguments: Arguments, count: int, min_batch: int, in_turn: bool = False) -> list[MicroBatch]:
    """Cut the arguments into micro-batches, or deal their rows out `in_turn`.

    Every tensor must have the batch first, or be in a list of samples.
    """
    for batch, guess in candidates.candidates(arguments):
        pairs = zip(trees.tensors(arguments), batch_dims.spans(arguments, guess), strict=True)
        if all(span.row is not None or span.dim == 0 or tensor.numel() == 1 for tensor, span in pairs):
            divide = batch_dims.deal if in_turn else batch_dims.divide
            groups = divide(batch, max(1, min(count, batch // min_batch)))
            parts = ((batch_dims.select(arguments, guess, rows, batch), len(rows)) for rows in groups)
            return [(args, kwargs, size) for (args, kwargs), size in parts]
    raise NotApplicable(
        "not every tensor among its arguments has the batch in dimension 0; `split=` can say how to cut them"
    )


def checked(parts: Iterable[Any]) -> list[MicroBatch]:
    found = list(parts)
    for part in found or [None]:
        fits = isinstance(part, (tuple, list)) and len(part) == 3 and isinstance(part[0], (tuple, list))
        if not fits or not isinstance(part[1], dict) or not isinstance(part[2], numbers.Real) or part[2] < 0:
            raise NotApplicable(
                "`split` must return an (args, kwargs, weight) for each micro-batch, with a plain number as weight"
            )
    return found


def merge_rows(
    results: Sequence[Any], weights: Sequence[float], accumulate: Accumulate | None, losses: Losses | None = None
) -> Any:
    """Join the micro-batches' results: numbers as the loss combines, and tensors along their rows.

    With `losses`, the loss is no mean over the rows. Another number may be, so only the loss itself is combined.
    """
    first = results[0]
    if isinstance(first, Tensor) and first.dim():
        if all(len(result) == weight for result, weight in zip(results, weights, strict=True)):
            return torch.cat(list(results))
    elif isinstance(first, (str, bool, type(None))):
        if all(result == first for result in results):
            return first
    elif isinstance(first, (Tensor, numbers.Real)) or getattr(first, "ndim", None) == 0:
        whole = isinstance(first, numbers.Integral) or (isinstance(first, Tensor) and not first.is_floating_point())
        if accumulate == "sum":
            return sum(results)
        if accumulate == "mean" and not whole and (losses is None or losses.are(results)):  # a count has no mean
            shares = weights if losses is None else losses.weights
            return sum(result * (share / sum(shares)) for result, share in zip(results, shares, strict=True))
    elif type(first) is list and [len(result) for result in results] == list(weights):
        return [item for result in results for item in result]
    elif (children := trees.branches(first)) is not None:
        every = [trees.branches(result) or {} for result in results]
        if all(list(each) == list(children) for each in every):
            return trees.rebuild(
                first, {k: merge_rows([e[k] for e in every], weights, accumulate, losses) for k in children}
            )
    raise NotApplicable(f"its results hold a {type(first).__name__} that cannot be joined; `merge=` can say how")
