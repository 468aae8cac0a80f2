"""The dispatch mode that finds the effects of tensor operations, before each runs."""

from __future__ import annotations

import sys
from functools import partial
from types import FrameType
from typing import Any, Protocol

import torch
from torch import Tensor

from cudnn_guard import torch_private
from cudnn_guard.state import tensors, trees
from cudnn_guard.state.effects.calls import Effect
from cudnn_guard.state.effects.tracer import untraced
from cudnn_guard.torch_private import AtenOp

DROPOUT, NOISE = "draws dropout's masks", "draws random numbers"
RATES = ("dropout", "dropout_p", "p")
_PLUMBING = ("cudnn_guard", *torch_private.DISPATCH_MODULES)


class Judge(Protocol):
    """What decides on the effects."""

    is_active: bool

    def see_effect(self, effect: Effect, frame: FrameType, origin: set[str]) -> None: ...
    def see_write(self, tensor: Tensor, zeroes: bool, frame: FrameType) -> None: ...


class TensorEffects(torch_private.DispatchMode):
    """A dispatch mode that tells a judge of each write to an older storage, and of each random draw."""

    def __init__(self, judge: Judge) -> None:
        super().__init__()
        self._judge, self._new = judge, set[int]()

    def dispatch(self, op: AtenOp, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if not self._judge.is_active:
            return op(*args, **kwargs)
        return untraced(partial(self._judged, op, args, kwargs))

    def _judged(self, op: AtenOp, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        name = torch_private.op_name(op)
        for tensor in _written(op, name, args, kwargs):
            if not self._is_new(tensor) and (frame := _issuer()) is not None:
                self._judge.see_write(tensor, name.endswith("zero_"), frame)
        if draws(op, args, kwargs) and (frame := _issuer()) is not None:
            own = torch_private.by_name(op, args, kwargs).get("generator")
            what = DROPOUT if _is_dropout(op, frame) else NOISE
            effect = Effect("draws from a generator of its own") if own else Effect(what, torch.default_generator)
            self._judge.see_effect(effect, frame, set())
        result = op(*args, **kwargs)
        given = () if "lift" in name else trees.tensors((*args, *kwargs.values()))
        self._new |= set(map(_memory, trees.tensors(result))) - set(map(_memory, given))
        return result

    def _is_new(self, tensor: Tensor) -> bool:
        return tensor.is_meta or _memory(tensor) in self._new


def draws(op: AtenOp, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Whether the call draws random numbers. Attention and RNNs are marked as random, whatever their dropout is."""
    if torch.Tag.nondeterministic_seeded not in getattr(op, "tags", ()):
        return False
    named = torch_private.by_name(op, args, kwargs)
    if any(tensor.is_meta for tensor in trees.tensors(args)) or str(named.get("device")) == "meta":
        return False
    rates = [rate for rate in RATES if rate in torch_private.argument_names(op)]
    if "bernoulli" in torch_private.op_name(op) or not rates:
        return named.get("training") is not False
    return named.get("train") is not False and any(named.get(rate) for rate in rates)


def _is_dropout(op: AtenOp, frame: FrameType) -> bool:
    """Whether a draw is for dropout, or for stochastic depth, which is written with `rand`."""
    named = f"{type(frame.f_locals.get('self')).__name__} {frame.f_code.co_name} {torch_private.op_name(op)}".lower()
    has_rate = not {"dropout", "dropout_p"}.isdisjoint(torch_private.argument_names(op))
    return has_rate or any(word in named for word in ("drop", "stochastic_depth"))


def _written(op: AtenOp, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Tensor]:
    """The tensors whose values a call changes. Batch norm's schema leaves out its statistics."""
    if name.endswith("batch_norm") and (named := torch_private.by_name(op, args, kwargs)).get("training"):
        return trees.tensors([named.get("running_mean"), named.get("running_var")])
    if name in ("aten::detach_", "aten::record_stream"):
        return []
    return torch_private.written_tensors(op, args, kwargs)


def _memory(tensor: Tensor) -> int:
    seen = torch_private.as_kernels_see(tensor)
    return torch_private.storage_id(seen) if tensors.is_plain(seen) else id(tensor)


def _issuer() -> FrameType | None:
    """The frame that has called the operation. None for the guard, autograd's engine, DDP and `zero_grad`."""
    frame: FrameType | None = sys._getframe(1)
    passed_on = True
    while frame is not None and str(frame.f_globals.get("__name__")).startswith(_PLUMBING):
        if frame.f_globals["__name__"].startswith("cudnn_guard"):
            passed_on = frame.f_code.co_name in ("__torch_dispatch__", "__torch_function__", "route")
        frame = frame.f_back
    if frame is None or not passed_on or frame.f_code.co_name in (torch_private.RUN_BACKWARD, "zero_grad"):
        return None
    reduces = torch_private.in_backward() and str(frame.f_globals.get("__name__")).startswith(
        torch_private.HOMES_OF_REDUCERS
    )
    return None if reduces else frame
