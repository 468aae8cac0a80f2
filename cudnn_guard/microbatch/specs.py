"""The probe's results. Each holds for the plain arguments, settings and hooks that it was reached with."""

from __future__ import annotations

import enum
import math
from dataclasses import replace
from typing import Any

from torch import Tensor
from torch.nn import Module

from cudnn_guard import torch_private
from cudnn_guard.engine.best_effort import is_from_a_handler
from cudnn_guard.engine.fault import recognise
from cudnn_guard.engine.scope import Scope
from cudnn_guard.microbatch import candidates
from cudnn_guard.microbatch.probe import SplitSpec, other_paths, probe
from cudnn_guard.state import sizes, tensors, threads, trees
from cudnn_guard.state.model_call import Signature, current_modes, signature
from cudnn_guard.state.module_index import own_attributes
from cudnn_guard.state.trees import Arguments
from cudnn_guard.state.weak import WeakIdDict, put_bounded

ONE_ROW = "its batch is a single row"

_MAX_KINDS = 64
_MAX_ITEMS = 64  # a longer list is data, and no setting

_Known = dict[Signature, SplitSpec | str]  # for one kind of call

_specs: WeakIdDict[dict[object, _Known]] = WeakIdDict()
_counters: WeakIdDict[set[str]] = WeakIdDict()  # a module's attributes that each call changes, which are no settings


def of(module: Module, arguments: Arguments, scope: Scope, count: int = 2, anew: bool = False) -> SplitSpec | str:
    """For so many micro-batches. With `anew`, the module is probed again, since its code has taken another path."""
    try:
        if is_one_row(arguments):
            return ONE_ROW
        known, shapes = _look_up(module, arguments)
        before = known.get(shapes) or _borrow(known, shapes, module, arguments, scope)
        if before and not anew and (isinstance(before, str) or _still_holds(before, count)):
            return put_bounded(known, shapes, before)
        if isinstance(spec := probe(module, arguments, scope), SplitSpec):
            _counters.setdefault(module, set).update(spec.counters)
            spec.path = before.path if isinstance(before, SplitSpec) and before == spec else spec.path
        return put_bounded(*_look_up(module, arguments), spec)
    except Exception as error:  # the probe's own, which must not reach the user
        if recognise(error) or is_from_a_handler(error):
            raise
        return f"it cannot be probed ({type(error).__name__})"


def is_one_row(arguments: Arguments) -> bool:
    """By the first and the largest of the tensors that have rows, or by a list of images."""
    first = next((value for value in (*arguments[0], *arguments[1].values()) if trees.tensors(value)), None)
    if isinstance(first, list) and (len(first) > 1 or trees.tensors(first)[0].dim() == 3):
        return len(trees.tensors(first)) == 1
    shapes = [shape for shape in map(tensors.shape, trees.tensors(arguments)) if len(shape) > 1]
    return bool(shapes) and shapes[0][0] == max(shapes, key=math.prod)[0] == 1


def revoke(module: Module, arguments: Arguments, reason: str) -> str:
    """The real batch has shown what the probe's rows did not."""
    put_bounded(*_look_up(module, arguments), reason)
    return reason


def forget(model: Module) -> None:
    for module in model.modules():
        if known := _specs.get(module):
            known.clear()


def _still_holds(spec: SplitSpec, count: int) -> bool:
    rows = max(spec.batch // count, spec.smallest)
    return rows >= spec.borrowed_for and not (spec.settings and spec.settings.have_changed())


def _borrow(
    known: _Known, shapes: Signature, module: Module, arguments: Arguments, scope: Scope
) -> SplitSpec | str | None:
    """The spec of another size. A refusal holds for all larger ones.

    Code may branch on an amount of work, which can grow with the square of a row. So a spec is lent only where the
    whole batch and a micro-batch lie between the amounts that the probe has seen to run alike.
    """
    found = list(known.items())
    if reason := next((each for old, each in found if isinstance(each, str) and sizes.is_within(old, shapes)), None):
        return reason
    for old, lender in reversed(found):
        if isinstance(lender, str) or lender.borrowed_for or not lender.calls:
            continue
        batch = next((batch for batch, dims in candidates.candidates(arguments) if dims == lender.inputs), 0)
        growth = sizes.growth(old, shapes)
        row = growth * lender.batch / batch if batch else 0.0
        if not row or growth * max(1.0, row) > lender.reach:
            continue
        rows = math.ceil(lender.smallest / min(1.0, row) ** 2)
        spec = replace(lender, batch=batch, borrowed_for=rows, is_untried=True)
        if batch not in (lender.batch, *lender.batches) and any(other_paths(module, arguments, spec, scope)):
            return None
        lender.batches.add(batch)
        known[old] = known.pop(old, lender)  # the oldest make room
        return spec
    return None


def _look_up(module: Module, arguments: Arguments) -> tuple[_Known, Signature]:
    inputs, seen = trees.tensors(arguments), set[int]()
    lengths = {size for tensor in inputs for size in tensor.shape[:2] if size > 1 and not tensor.is_nested}
    plain = [_plain(value, 4, lengths, seen) for value in (*arguments[0], *arguments[1].items())]
    layers = list(module.modules())
    counters = _counters.get(module) or ()
    for layer in layers:
        names = (name for name in own_attributes(layer) if name not in counters)
        plain += [layer.training, *(_plain(vars(layer)[name], 2, set(), seen) for name in names)]
    has_company = threads.are_others_running()  # which decides what can be restored
    hooks = [getattr(hook, "__code__", type(hook)) for layer in (None, *layers) for hook in torch_private.hooks(layer)]
    shapes, kinds = signature(inputs, current_modes(module.training)), _specs.setdefault(module, dict)
    kind = sizes.kind(shapes), tuple(plain), tuple(hooks), has_company
    return kinds.get(kind) or put_bounded(kinds, kind, {}, _MAX_KINDS), shapes


def _plain(value: Any, depth: int, lengths: set[int], seen: set[int]) -> object:
    """The plain values in it. A list as long as a batch may be is data, which is checked at each call."""
    if isinstance(value, (*trees.SCALARS, enum.Enum)):
        return value if value == value else "nan"
    if isinstance(value, Tensor) and value.numel() == 1 and not value.requires_grad and value.device.type == "cpu":
        return value.item()
    if not depth or id(value) in seen or (isinstance(value, list) and len(value) in lengths):
        return type(value)
    seen.update([] if isinstance(value, tuple) else [id(value)])
    children = trees.branches(value)
    if children is None or (len(children) > _MAX_ITEMS and isinstance(value, (list, tuple, dict))):
        return getattr(value, "__code__", type(value))
    return tuple(_plain(child, depth - 1, lengths, seen) for child in children.values())
