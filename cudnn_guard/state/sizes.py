"""Comparing the signatures of two calls, so that what was learnt at one size serves another."""

from __future__ import annotations

import math
from typing import Any


def kind(signature: Any) -> object:
    """All of a call's signature but its sizes. A dimension of 0 or 1 is no size: code treats it in its own way."""
    modes, *inputs = signature
    return modes, *[(dtype, *[min(size, 2) for size in shape]) for shape, dtype in inputs]


def growth(old: Any, new: Any) -> float:
    """How many times the elements of the old call's inputs the new one's have; 0 if it is of another kind."""
    before, after = (sum(math.prod(shape) for shape, _ in each[1:]) for each in (old, new))
    return after / before if before and kind(old) == kind(new) else 0.0


def is_within(small: Any, large: Any) -> bool:
    """Whether no dimension is longer in the first of two calls of one kind."""
    pairs = zip(small[1:], large[1:], strict=True)
    return all(a <= b for (shape, _), (other, _) in pairs for a, b in zip(shape, other, strict=True))
