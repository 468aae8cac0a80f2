"""Wrappers around torch's functions while a guard is entered. Plain closures cost the least."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, is_grad_enabled
from torch.compiler import is_dynamo_compiling
from torch.overrides import has_torch_function

from cudnn_guard import torch_private
from cudnn_guard.ops import catalogue, plans, rnn, shields
from cudnn_guard.ops.call import Call
from cudnn_guard.ops.guarded import GuardedCall
from cudnn_guard.ops.operation import Op
from cudnn_guard.recovery import scope
from cudnn_guard.recovery.patches import Patch
from cudnn_guard.recovery.scope import is_quiet, position
from cudnn_guard.torch_private import saved_tensor_hooks


def patches() -> list[Patch]:
    torch_private.introduce_to_dynamo([name for module, name, _, _ in catalogue.FUNCTIONS if module is torch])
    return [
        Patch(module, name, lambda original, patch, op=op, names=names: _wrap(original, patch, op, names))  # type: ignore[misc]
        for module, name, op, names in catalogue.FUNCTIONS
        if hasattr(module, name)
    ]


def _wrap(original: Callable[..., Any], patch: Patch, op: Op, names: tuple[str, ...]) -> Callable[..., Any]:
    always = op is catalogue.RNN  # it may have been told to avoid cuDNN, and one call is a lot of work
    passage, planned = scope.passage.get, plans.plans.entries  # bound once, since every layer pays for a lookup

    def prepare(args: tuple[Any, ...], kwargs: dict[str, Any]) -> GuardedCall | None:
        current = None if position.in_op else scope.current()
        if current is None or torch_private.is_tracing():
            return None
        packed = op is catalogue.RNN and len(args) > 3 and isinstance(args[3], (list, tuple))
        call = Call(visibly if has_torch_function(args) else original, args, kwargs, rnn.PACKED if packed else names)
        if not isinstance(call[names[0]], (Tensor, list)):
            return None
        return GuardedCall(op, call, current, plans.owner_of(op, call, current))

    def visibly(*args: Any, **kwargs: Any) -> Any:
        # A tensor subclass or a mode gets the original, and may compare it with what it finds in torch.
        with patch.lifted():
            return original(*args, **kwargs)

    def carefully(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        guarded = prepare(args, kwargs)
        if guarded is None:
            return (visibly if has_torch_function(args) else original)(*args, **kwargs)
        result = guarded.run()
        if is_grad_enabled() and (not is_quiet() or plans.failed_in_backward(guarded.owner)):
            shields.shield(result, guarded.call, guarded.scope, guarded.owner)
        return result

    def wrapper(*args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling():
            return original(*args, **kwargs)
        here = passage()
        unusual = always or has_torch_function(args) or (here.records and saved_tensor_hooks() and is_grad_enabled())
        if unusual or not here.quiet or (planned and plans.may_concern(args)):
            return carefully(args, kwargs)
        try:
            return original(*args, **kwargs) if kwargs else original(*args)
        except RuntimeError as error:
            if (guarded := prepare(args, kwargs)) is None or (fault := guarded.examine(error)) is None:
                raise
        return guarded.recover(fault)

    torch_private.hide_from_dynamo(wrapper.__code__, callees_too=True)
    wrapper.__name__ = wrapper.__qualname__ = patch.name
    wrapper.__module__, wrapper.__doc__ = patch.module.__name__, original.__doc__
    return wrapper if torch_private.introduce_to_torchscript(wrapper, original, patch.name) else original
