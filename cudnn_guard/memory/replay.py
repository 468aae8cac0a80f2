"""Recipes, by which a tensor that has been freed is made again. No module is called for that.

1. A recipe is about storages, so views need no recording. A `Value` is one storage between two writes.
2. Only a repeatable ATen operation gives a recipe. What a recipe reads and cannot make itself, it holds.
3. A write that the dispatcher sees first copies what a recipe holds. One that it does not see is found by
   `verification`.
4. The pass is cut into segments, and no recipe reaches into an earlier one. That bounds the memory of one replay.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, UntypedStorage
from torch.nn import Parameter

from cudnn_guard import torch_private
from cudnn_guard.diagnosis.errors import FaultKind
from cudnn_guard.engine.fault import recognise
from cudnn_guard.memory.planner import Cost
from cudnn_guard.torch_private import AtenOp, interception

SMALLEST = {"cuda": 2**18, "cpu": 2**8}  # bytes; less is not worth a recipe or a copy

Layout = tuple[torch.dtype, int, tuple[int, ...], tuple[int, ...]]

_PLAIN = (Tensor, Parameter)
_REAL = frozenset((torch.float32, torch.float16, torch.bfloat16))


class Value:
    """One storage between two writes: its bytes, or the call that gives them, or both."""

    call: Call | None = None
    index = 0  # among that call's results
    segment = -1
    cost = Cost(0.0, (), 0)  # once it is saved
    readers = 0  # the calls that take it
    saved: Any = None  # the `SavedStorage` that looks after it
    replayed: tuple[Tensor, Layout] | None = None  # the result that has brought its bytes back

    def __init__(self, data: UntypedStorage | None, nbytes: int) -> None:
        self.data, self.nbytes = data, nbytes

    def get(self) -> UntypedStorage:
        if self.saved is not None:
            self.saved.owner.use(self)
        if self.data is None or self.data.nbytes() < self.nbytes:
            raise InputIsGone
        return self.data

    def view(self, layout: Layout) -> Tensor:
        data, replayed = self.get(), self.replayed
        return replayed[0] if replayed is not None and replayed[1] == layout else view_of(data, layout)


class InputIsGone(Exception):
    """Raised in a replay if a storage that the recipe holds has been emptied, as a sharded model's weights are."""


class Input(NamedTuple):
    """A tensor among the arguments of a recorded operation."""

    value: Value
    layout: Layout
    weight: Tensor | None  # using it saves making a view

    def get(self) -> Tensor:
        value, weight = self.value, self.weight
        if weight is not None and weight.untyped_storage() is value.get() and layout_of(weight) == self.layout:
            return weight
        return value.view(self.layout)


class Call:
    """One recorded operation."""

    op: AtenOp
    args: list[Any]
    kwargs: dict[str, Any]
    inputs: list[Value]
    outputs: list[weakref.ref[Value]]
    number: int
    milliseconds: float  # as estimated
    flags: list[Any] | None
    is_in_place: bool
    may_round_otherwise: bool  # cuDNN may choose another engine for it, or for a call before it

    def run(self) -> list[Value]:
        """Returns the values that it has given their data."""
        args = [each.get() if type(each) is Input else _with_tensors(each) for each in self.args]
        if self.is_in_place and (target := self.args[0]).value.readers > 1:
            args[0] = view_of(target.value.get().clone(), target.layout)
        if self.flags is None or self.flags == (flags_now := torch_private.kernel_flags()):
            result = self._call(args)
        else:
            try:
                torch_private.set_kernel_flags(self.flags)
                result = self._call(args)
            finally:
                torch_private.set_kernel_flags(flags_now)
        results = (result,) if type(result) is Tensor else result
        made = [value for ref in self.outputs if (value := ref()) is not None and value.data is None and value.call]
        for value in made:
            tensor = results[value.index]
            value.data, value.call, value.replayed = tensor.untyped_storage(), None, (tensor, layout_of(tensor))
        return made

    def _call(self, args: list[Any]) -> Any:
        try:
            return self.op(*args, **self.kwargs)
        except RuntimeError as error:
            if self.is_in_place or recognise(error) is not FaultKind.CUDNN:
                raise
        with interception.intercepting_ops(True):  # so that it is cured as any other operation is
            return self.op(*args, **self.kwargs)


def replay(value: Value, on_made: Callable[[Value], None]) -> None:
    """Run the calls that lead to a value, in their first order. Each is let go at once, and its inputs with it."""
    calls: dict[int, Call] = {}
    stack = [value]
    while stack:
        if (call := stack.pop().call) is not None and call.number not in calls:
            calls[call.number] = call
            stack += [each for each in call.inputs if each.data is None]
    del call
    with torch.set_grad_enabled(False), torch_private.without_autocast(), interception.intercepting_ops(False):
        for number in sorted(calls):
            for made in calls.pop(number).run():
                on_made(made)


def cost_of(value: Value) -> Cost:
    """Of its recipe, as far back as the tensors that are saved."""
    milliseconds, ops, held, stack = 0.0, {}, {}, [value]
    while stack:
        if (call := (each := stack.pop()).call) is not None and call.number not in ops:
            milliseconds, ops[call.number] = milliseconds + call.milliseconds, (call.op, each.nbytes)
            for given in call.inputs:
                if (saved := given.saved) is None:
                    stack.append(given)
                elif not saved.count:
                    held[id(given)] = given.nbytes
    return Cost(milliseconds, list(ops.values()), sum(held.values()))


def layout_of(tensor: Tensor) -> Layout:
    return tensor.dtype, int(tensor.storage_offset()), tensor.shape, tensor.stride()


def view_of(data: UntypedStorage, layout: Layout) -> Tensor:
    with torch_private.unobserved():
        return torch.empty(0, dtype=layout[0], device=data.device).set_(data, *layout[1:])


def is_bytes_alone(tensor: Tensor) -> bool:
    """Whether a storage and a layout say all about it."""
    is_dense = type(tensor) in _PLAIN and tensor.layout is torch.strided and not (tensor.is_nested or tensor.is_meta)
    return is_dense and (tensor.dtype in _REAL or not (tensor.is_quantized or tensor.is_conj())) and not tensor.is_neg()


def is_weight(tensor: Tensor) -> bool:
    if type(tensor) is Parameter:
        return True
    base = tensor if (base := torch_private.view_base(tensor)) is None else base
    return (base.is_leaf and base.requires_grad) or (type(base) is not Tensor and isinstance(base, Parameter))


def _with_tensors(argument: Any) -> Any:
    if type(argument) is not list or not argument or type(argument[0]) is int:
        return argument
    return [each.get() if type(each) is Input else each for each in argument]
