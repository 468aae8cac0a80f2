"""Intercepting the calls of modules.

Assigning to `Module.__call__` would rewrite a slot in every subclass and void their attribute caches, twice for
each guarded call, and both Dynamo and fx compare it with the function that they saw at import. A global hook can
neither catch an error nor skip the forward. So the function stays, and its code is exchanged.
"""

from __future__ import annotations

import sys
from collections.abc import Sequence
from contextvars import ContextVar
from functools import partial as partial  # for the exchanged code
from types import CodeType
from typing import Any

import torch
from torch.nn import Module

from cudnn_guard.torch_private import (
    hide_from_dynamo,
    set_eval_frame,
)
from cudnn_guard.torch_private.lookup import LOST

_module_call: Any = Module.__call__
_plain_code: CodeType = _module_call.__code__
_cudnn_guard: Any = None  # the exchanged code finds this name in the globals of torch.nn.modules.module
if _plain_code.co_names != ("_compiled_call_impl", "_call_impl") or _plain_code.co_freevars:
    LOST["watching models, and so slicing them and calling a step again"] = "torch.nn.Module._wrapped_call_impl"
CAN_INTERCEPT_MODULES = "torch.nn.Module._wrapped_call_impl" not in LOST.values()


def _wrapped_call_impl(self: Module, *args: Any, **kwargs: Any) -> Any:
    if _cudnn_guard.is_dynamo_compiling():
        if self._compiled_call_impl is None:
            return self._call_impl(*args, **kwargs)
        return self._compiled_call_impl(*args, **kwargs)
    if not _cudnn_guard.is_nested() and _cudnn_guard.thread_state.on_module:
        dynamo = _cudnn_guard.set_eval_frame(None)
        try:
            call = _cudnn_guard.partial(_cudnn_guard.call_module, self, dynamo)
            return _cudnn_guard.thread_state.on_module(self, call, args, kwargs)
        finally:
            _cudnn_guard.set_eval_frame(dynamo)
    if self._compiled_call_impl is not None:
        return self._compiled_call_impl(*args, **kwargs)
    try:
        return self._call_impl(*args, **kwargs) if kwargs else self._call_impl(*args)
    except RuntimeError as error:
        if (recover := _cudnn_guard.thread_state.on_error(self, error, (args, kwargs))) is None:
            raise
    return recover()


def call_module(module: Module, dynamo: object, /, *args: Any, **kwargs: Any) -> Any:
    """Call a module past our interception, with Dynamo listening if it was when the call was intercepted."""
    before = set_eval_frame(dynamo)
    try:
        return (module._compiled_call_impl or module._call_impl)(*args, **kwargs)
    finally:
        set_eval_frame(before)


MODULE_CALL_CODE = _wrapped_call_impl.__code__
hide_from_dynamo(MODULE_CALL_CODE, callees_too=False)
is_dynamo_compiling = torch.compiler.is_dynamo_compiling
thread_state: object = None
# A short cut for the calls inside a model, since a thread-local is slower. It is a list that is emptied afterwards,
# because a task that starts meanwhile gets a copy of the context.
nested: ContextVar[Sequence[bool]] = ContextVar("cudnn_guard.nested", default=())
is_nested = nested.get


def intercept_module_calls(thread_local: object | None) -> None:
    """Send module calls to `thread_local.on_module(module, call, args, kwargs)` where it is set; None ends that.

    An error in any other call goes to `on_error(module, error, arguments)`, which may give a function to call instead.
    """
    global thread_state
    if not CAN_INTERCEPT_MODULES:
        return
    if thread_local is not None:
        thread_state = thread_local
        _module_call.__globals__["_cudnn_guard"] = sys.modules[__name__]
    _module_call.__code__ = _plain_code if thread_local is None else MODULE_CALL_CODE
