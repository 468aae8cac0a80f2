"""Guesses at where the batch lies in a module's arguments, the likeliest first. The probe tests them."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import combinations, islice, product
from typing import Any

import torch
from torch import Tensor

from cudnn_guard.microbatch.batch_dims import SAMPLES, BatchDims, spans
from cudnn_guard.state import trees
from cudnn_guard.state.trees import Arguments

Path = tuple[Any, ...]

_PER_LENGTH = 16
_MAX_COMPARED_ROWS = 4096
_MAX_LENGTHS = 4


def candidates(arguments: Arguments) -> Iterator[tuple[int, BatchDims]]:
    """Pairs of a batch size and the dims that go with it."""
    found = list(_entries(arguments, (), None))
    tensors = [(path, value) for path, value in found if isinstance(value, Tensor)]
    by_dim = [(tensor.shape[dim], False) for _, tensor in tensors[:3] for dim in (0, 1) if tensor.dim() > dim]
    by_list = [(len(value), True) for _, value in found if not isinstance(value, Tensor)][:2]
    samples_first = bool(found) and isinstance(found[0][1], list)
    guesses = dict.fromkeys([*by_list[:1], *by_dim, *by_list] if samples_first else [*by_dim, *by_list])
    for batch, as_samples in islice((guess for guess in guesses if guess[0] > 1), _MAX_LENGTHS):
        choices = {
            path: options
            for path, value in _entries(arguments, (), batch if as_samples else None)
            if (options := _options(value, batch, as_samples))
        }
        for choice in islice(_by_likelihood(list(choices.values())), _PER_LENGTH):
            if dims := _nest({path: dim for path, dim in zip(choices, choice, strict=True) if dim is not None}):
                yield batch, dims


def probe_rows(arguments: Arguments, dims: BatchDims, batch: int) -> list[int]:
    """Three rows, or two: the largest and the smallest, since padding and tests on the whole batch show there."""
    pairs = list(zip(trees.tensors(arguments), spans(arguments, dims), strict=True))
    batch = min(batch, _MAX_COMPARED_ROWS)
    sizes = [0.0] * batch
    for tensor, span in pairs:
        if span.row is not None and span.row < batch:
            sizes[span.row] += tensor.numel()
    # Lengths and masks say the most, and are the smallest.
    by_row = [t.detach().movedim(span.dim, 0)[:batch] for t, span in pairs if span.dim is not None and t.numel()]
    for tensor in sorted(by_row, key=Tensor.numel):
        if min(sizes) == max(sizes) and not tensor.is_complex():
            amounts = tensor if tensor.is_floating_point() or tensor.dim() == 1 else tensor != 0  # 0 is padding
            sizes = amounts[..., None].sum(list(range(1, tensor.dim() + 1)), dtype=torch.float32).tolist()
    order = sorted(range(batch), key=sizes.__getitem__)
    return list(dict.fromkeys([order[-1], order[0], order[batch // 2], *range(min(batch, 3))]))[:3]


def cropped(arguments: Arguments, dims: BatchDims) -> Arguments:
    """The arguments with a quarter of each sequence, or half the sides of each image or volume."""
    found = spans(arguments, dims)

    def crop(tensor: Tensor) -> Tensor:
        if next(found).dim != 0 or tensor.dim() < 2:
            return tensor
        if tensor.dim() > 3:
            return tensor[(slice(None), slice(None), *(slice(-(-size // 2)) for size in tensor.shape[2:]))]
        longest = max(range(1, tensor.dim()), key=tensor.size)
        return tensor.narrow(longest, 0, -(-tensor.size(longest) // 4))

    result: Arguments = trees.map_tensors(crop, arguments)
    return result


def _entries(value: Any, path: Path, samples: int | None) -> Iterator[tuple[Path, Any]]:
    """Tensors and sequences, in order. A sequence with the given number of samples is not entered."""
    if isinstance(value, Tensor):
        if value.dim() and value.layout == torch.strided and not value.is_nested:
            yield path, value
        return
    if len(path) > 1 and type(value) in (list, tuple):
        yield path, value
        if len(value) == samples:
            return
    if len(path) < trees.MAX_DEPTH // 2 + 1:
        for key, child in (trees.branches(value) or {}).items():
            yield from _entries(child, (*path, key), samples)


def _options(value: Any, batch: int, as_samples: bool) -> list[int | None]:
    if isinstance(value, Tensor):
        fitting: list[int | None] = [dim for dim, size in enumerate(value.shape[:3]) if size == batch]
        return [*fitting, None] if fitting else []
    return [SAMPLES, None] if len(value) == batch and (as_samples or not trees.tensors(value)) else []


def _by_likelihood(choices: list[list[int | None]]) -> Iterator[tuple[int | None, ...]]:
    """Everything cut on its first fitting dimension, then on its last, then with one exception, with two, ..."""
    usual = tuple(options[0] for options in choices)
    latest = tuple(options[-2] for options in choices)
    yield from dict.fromkeys((usual, latest))
    for count in range(1, len(choices) + 1):
        for places in combinations(reversed(range(len(choices))), count):
            others = product(*(options[1:] if i in places else options[:1] for i, options in enumerate(choices)))
            yield from (choice for choice in others if choice != latest)


def _nest(by_path: dict[Path, int]) -> dict[Any, BatchDims]:
    dims: dict[Any, Any] = {}
    for path, dim in by_path.items():
        level = dims
        for key in path[:-1]:
            level = level.setdefault(key, {})
        level[path[-1]] = dim
    return dims
