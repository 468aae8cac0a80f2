"""The probe's verdicts. One holds only for the shapes, plain arguments, settings and hooks that it was reached with."""

from __future__ import annotations

import enum
from typing import Any

from torch import Tensor
from torch.nn import Module

from cudnn_guard import torch_private
from cudnn_guard.engine.best_effort import is_from_a_handler
from cudnn_guard.engine.fault import recognise
from cudnn_guard.engine.scope import Scope
from cudnn_guard.microbatch.probe import Verdict, probe
from cudnn_guard.state import threads, trees
from cudnn_guard.state.model_call import current_modes, signature
from cudnn_guard.state.module_index import own_attributes
from cudnn_guard.state.trees import Arguments
from cudnn_guard.state.weak import WeakIdDict, put_bounded

_MAX_KEPT = 64
_MAX_ITEMS = 64  # a longer list is data, and no setting

_verdicts: WeakIdDict[dict[object, Verdict | str]] = WeakIdDict()
_counters: WeakIdDict[set[str]] = (
    WeakIdDict()
)  # a module's attributes that are no settings, since each call changes them


def of(module: Module, arguments: Arguments, scope: Scope, anew: bool = False) -> Verdict | str:
    """With `anew`, the module is probed again, since its code has taken another path."""
    try:
        known = _verdicts.setdefault(module, dict)
        before = known.get(_key(module, arguments))
        if before and not anew and (isinstance(before, str) or not before.path.globals_have_changed()):
            return before
        if isinstance(verdict := probe(module, arguments, scope), Verdict):
            _counters.setdefault(module, set).update(verdict.counters)
            verdict.path = before.path if isinstance(before, Verdict) and before == verdict else verdict.path
        return put_bounded(known, _key(module, arguments), verdict, _MAX_KEPT)
    except Exception as error:  # the probe's own, which must not reach the user
        if recognise(error) or is_from_a_handler(error):
            raise
        return f"it cannot be probed ({type(error).__name__})"


def revoke(module: Module, arguments: Arguments, reason: str) -> str:
    """The real batch has shown what the probe's rows did not."""
    put_bounded(_verdicts.setdefault(module, dict), _key(module, arguments), reason, _MAX_KEPT)
    return reason


def forget(model: Module) -> None:
    for module in model.modules():
        if known := _verdicts.get(module):
            known.clear()


def _key(module: Module, arguments: Arguments) -> object:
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
    return signature(inputs, current_modes(module.training)), tuple(plain), tuple(hooks), has_company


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
