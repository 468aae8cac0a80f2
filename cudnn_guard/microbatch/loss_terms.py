"""What a loss divides by, read from its graph. Ignored labels and class weights make that differ from the rows."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

from torch import Tensor

from cudnn_guard import torch_private
from cudnn_guard.state import graphs, output_grads

_LINEAR = ("Add", "Sub", "Rsub", "Neg", "ToCopy", "Clone", "View", "Squeeze", "Unsqueeze", "Alias", "Stack")
_MEAN, _SUM = 1, 2  # a loss function's `reduction`
_REDUCTIONS = {"Mean": _MEAN, "Sum": _SUM}


class Term(NamedTuple):
    """One summand of a loss: `factor * sum / denominator`. The denominator is None where the graph does not show it."""

    factor: float
    denominator: float | None
    is_mean: bool
    on_batch: bool  # unlike a penalty on the weights


def terms_of(loss: Any, has_models: bool) -> list[Term]:
    """The summands of a loss. Reading a count of labels waits for the GPU."""
    if isinstance(loss, Tensor) and loss.numel() == 1 and loss.grad_fn is not None:
        with contextlib.suppress(RuntimeError, AttributeError), torch_private.unobserved():
            return list(_terms(loss.grad_fn, 1.0, 1.0, not has_models))
    return [Term(1.0, None, False, True)]


def ratio(terms: list[Term], first: list[Term]) -> float | None:
    """How many times the first micro-batch's denominator these terms have. None unless all agree on it."""
    if len(terms) != len(first) or not any(term.on_batch and (term.is_mean or term.denominator != 1) for term in first):
        return None
    pairs = [(term, other) for term, other in zip(terms, first, strict=True) if term.on_batch]
    if not all(term.denominator and other.denominator and term.factor == other.factor for term, other in pairs):
        return None
    ratios = [(term.denominator or 0) / (other.denominator or 1) for term, other in pairs]
    return ratios[0] if all(math.isclose(each, ratios[0], rel_tol=1e-5) for each in ratios) else None


def adds_up(terms: list[Term], first: list[Term]) -> bool:
    """Whether nothing shows that the loss is other than a sum over the batch, times a constant."""
    return terms == first and all(term.on_batch and not term.is_mean for term in terms)


def _terms(node: Any, factor: float, denominator: float, on_batch: bool) -> Iterator[Term]:
    name, on_batch = node.name().partition("Backward")[0], on_batch or output_grads.is_output(node)
    children = [child for child, _ in node.next_functions if child is not None]
    constant = torch_private.constant_of(node) if name in ("Mul", "Div") else None
    if constant is not None and (not isinstance(constant, Tensor) or constant.numel() == 1):
        factor *= float(constant) if name == "Mul" else 1.0
        denominator *= float(constant) if name == "Div" else 1.0
    elif name not in _LINEAR and not (name in _REDUCTIONS and _reduces_losses(node, children[0])):
        reduction = _REDUCTIONS.get(name) or torch_private.reduction_of(node)
        own = _count(node, name) if reduction == _MEAN else 1.0 if reduction == _SUM else None
        total = None if own is None else denominator * own
        yield Term(factor, total, reduction == _MEAN, on_batch or _reaches_a_model(node))
        return
    for child in children:
        yield from _terms(child, factor, denominator, on_batch)


def _reduces_losses(node: Any, child: Any) -> bool:
    """One loss, or a stack of several."""
    shape = torch_private.input_shape(node)
    return shape == () or (shape is not None and len(shape) == 1 and child.name().startswith("StackBackward"))


def _count(node: Any, name: str) -> float | None:
    if name.startswith("NllLoss"):
        return float(torch_private.target_weight(node))
    shape = torch_private.input_shape(node)
    return None if shape is None else math.prod(shape)


def _reaches_a_model(start: Any) -> bool:
    return any(map(output_grads.is_output, graphs.explore([(start, 0)]).nodes))
