"""Taking back what an operation has done before it failed for lack of memory, so that it can be tried again."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch

from cudnn_guard import torch_private
from cudnn_guard.state.flat_copy import FlatCopy, flat_copies
from cudnn_guard.state.rng import RandomState
from cudnn_guard.torch_private import AtenOp

Undo = Callable[[], object]


class _Effects(NamedTuple):
    """What an operation's schema and name say."""

    op: AtenOp  # so that its id stays its own
    may_allocate: bool
    writes: bool
    draws: bool
    is_batch_norm: bool  # its schema hides that it writes


_effects: dict[int, _Effects] = {}  # by the id of the operation, whose hash is slow


def prepare(op: AtenOp, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Undo | None:
    """None if nothing can take it back, or need to. One that writes to a single tensor allocates first."""
    _, may_allocate, writes, draws, is_batch_norm = _effects.get(id(op)) or _effects_of(op)
    if not may_allocate or (writes and len(torch_private.written_tensors(op, args, kwargs)) > 1):
        return None
    if draws and (generator := kwargs.get("generator")):
        return partial(generator.set_state, generator.get_state())
    if draws:
        return RandomState.capture(python=False).restore
    if is_batch_norm:
        named = torch_private.by_name(op, args, kwargs)
        copies = flat_copies(each for key in ("running_mean", "running_var") if (each := named.get(key)) is not None)
        return lambda: list(map(FlatCopy.restore, copies))
    return tuple


def _effects_of(op: AtenOp) -> _Effects:
    name, tags = torch_private.op_name(op), getattr(op, "tags", None)
    may_allocate = tags is not None and not getattr(op, "is_view", False)
    draws = torch.Tag.nondeterministic_seeded in (tags or ())
    writes, is_batch_norm = bool(torch_private.written_arguments(op)), "batch_norm" in name and "backward" not in name
    return _effects.setdefault(id(op), _Effects(op, may_allocate, writes, draws, is_batch_norm))
