"""Cutting a decorated function's arguments into pieces, and joining what it returns for each."""

from __future__ import annotations

import numbers
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Literal

import torch
from torch import Tensor

from cudnn_guard.recovery import trees
from cudnn_guard.recovery.fault import Refusal
from cudnn_guard.recovery.model_call import Arguments
from cudnn_guard.slicing import candidates, cuts

Accumulate = Literal["mean", "sum"]
Piece = tuple[tuple[Any, ...], dict[str, Any], float]
Split = Callable[[tuple[Any, ...], dict[str, Any], int], Iterable[Piece]]
Merge = Callable[[list[Any], list[float]], Any]


def split_rows(arguments: Arguments, count: int, min_batch: int) -> list[Piece]:
    """Only where there can be no doubt: every tensor has the batch in dimension 0, or is in a list of samples."""
    for batch, guess in candidates.candidates(arguments):
        pairs = zip(trees.tensors(arguments), cuts.spans(arguments, guess), strict=True)
        if all(span.row is not None or span.dim == 0 or tensor.numel() == 1 for tensor, span in pairs):
            slices = cuts.divide(batch, max(1, min(count, batch // min_batch)))
            parts = ((cuts.select(arguments, guess, rows, batch), len(rows)) for rows in slices)
            return [(args, kwargs, size) for (args, kwargs), size in parts]
    raise Refusal("not every tensor among its arguments has the batch in dimension 0; `split=` can say how to cut them")


def checked(pieces: Iterable[Any]) -> list[Piece]:
    found = list(pieces)
    for piece in found or [None]:
        fits = isinstance(piece, (tuple, list)) and len(piece) == 3 and isinstance(piece[0], (tuple, list))
        if not fits or not isinstance(piece[1], dict) or not isinstance(piece[2], numbers.Real) or piece[2] < 0:
            raise Refusal("`split` must return an (args, kwargs, weight) for each piece, with a plain number as weight")
    return found


def merge_rows(results: Sequence[Any], weights: Sequence[float], accumulate: Accumulate | None) -> Any:
    """Numbers combine as the loss does; tensors with a row for each row of the piece are joined."""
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
        if accumulate == "mean" and not whole:  # a count has no mean that anyone wants
            return sum(result * (weight / sum(weights)) for result, weight in zip(results, weights, strict=True))
    elif type(first) is list and [len(result) for result in results] == list(weights):
        return [item for result in results for item in result]
    elif (children := trees.branches(first)) is not None:
        every = [trees.branches(result) or {} for result in results]
        if all(list(each) == list(children) for each in every):
            return trees.rebuild(first, {k: merge_rows([e[k] for e in every], weights, accumulate) for k in children})
    raise Refusal(f"its results hold a {type(first).__name__} that cannot be joined; `merge=` can say how")
