"""Entering and leaving a guard. The first one in hooks into torch, and the last one out undoes that.

Ctrl-C may strike anywhere in here. So `leave` may be called for a scope that was half entered, and called again.
"""

from __future__ import annotations

import contextlib
import functools
import os
import threading
from collections.abc import Callable
from typing import Any

import torch

from cudnn_guard import torch_private
from cudnn_guard.engine import escalation, progress, scope
from cudnn_guard.engine.scope import Scope, ThreadState, innermost, open_scopes, thread_state
from cudnn_guard.engine.settings import Form, Settings
from cudnn_guard.intercept import indices, modules, operations, training
from cudnn_guard.memory import events, limits
from cudnn_guard.reporting.log import log

_KEY = "cudnn_guard"
_autograd = vars(torch.autograd)
_lock = threading.RLock()
_engines: dict[Callable[..., Any], Callable[..., Any]] = {}  # our wrapper -> what it wraps
_process_wide: Scope | None = None


def new_scope(settings: Settings, site: object, form: Form) -> Scope:
    return Scope(settings, site, form, scope.own() or _process_wide)


def enter(entered: Scope, settings: Settings) -> None:
    with _lock:
        open_scopes.append(entered)
        if len(open_scopes) == 1:
            _install()
        limits.follow(_process_wide)
    innermost.set(entered)
    if not thread_state.in_model:  # a model decides for itself
        torch_private.intercept_ops(True)
    indices.switch(entered)
    events.after_entering(entered)
    for rescuer in settings.rescuers:
        rescuer.enter(entered.form == "decorator")
        entered.rescuers += (rescuer,)


def extend_to_process(entered: Scope) -> None:
    """Put the guards of all threads inside this one, for as long as it is open."""
    global _process_wide
    with _lock:
        _process_wide = entered
        limits.follow(entered)


def process_wide() -> Scope | None:
    return _process_wide


def leave(left: Scope, completed: bool) -> None:
    try:
        left.steps = ()
        if left.escalated and (left.is_outermost or completed) and not thread_state.in_model:
            escalation.give_up_on_caught(left)
        events.before_leaving(left)
        rescuers, left.rescuers = left.rescuers, ()
        for rescuer in rescuers:
            rescuer.leave(left.form == "decorator", completed)
    finally:
        close(left)


def close(left: Scope) -> None:
    """The part of `leave` that must not be lost."""
    global _process_wide
    left.open = False
    if innermost.get() is left:
        innermost.set(left.parent)
    if left.is_outermost:
        left.calls.clear()
    with _lock:
        if _process_wide is left:
            _process_wide = left.parent
        with contextlib.suppress(ValueError):
            open_scopes.remove(left)
        if not open_scopes:
            _uninstall()
        limits.follow(_process_wide)
        thread = threading.get_ident()
        if not thread_state.in_model and not (open_scopes and any(other.thread == thread for other in open_scopes)):
            torch_private.intercept_ops(False)
        indices.switch_off_if_unwanted()
    events.after_leaving(left)
    left.closed = True


def say_what_is_lost() -> None:
    for feature, api in torch_private.LOST.items():
        log("WARNING", f"cudnn_guard does without {feature}, since torch {torch.__version__} has no {api}.")


@functools.cache
def _wrapped(engine: Callable[..., Any]) -> Callable[..., Any]:
    wrapper = training.wrap_engine(engine)
    _engines[wrapper] = engine
    return wrapper


def _install() -> None:
    engine = _autograd.get(torch_private.RUN_BACKWARD)
    if engine is not None and engine not in _engines:
        _autograd[torch_private.RUN_BACKWARD] = _wrapped(engine)
    torch_private.intercept_module_calls(thread_state)
    torch_private.BEFORE_OPTIMIZER_STEP[_KEY] = training.before_update
    torch_private.AFTER_OPTIMIZER_STEP[_KEY] = training.after_update


def _uninstall() -> None:
    progress.current.has_gaps = True
    torch_private.BEFORE_OPTIMIZER_STEP.pop(_KEY, None)
    torch_private.AFTER_OPTIMIZER_STEP.pop(_KEY, None)
    torch_private.intercept_module_calls(None)
    # What someone else has put on top stays, and ours beneath it passes calls through.
    if (engine := _engines.get(_autograd.get(torch_private.RUN_BACKWARD, _uninstall))) is not None:
        _autograd[torch_private.RUN_BACKWARD] = engine


say_what_is_lost()
operations.add_kernels()
indices.add_kernels()
ThreadState.on_module = staticmethod(modules.on_module)
ThreadState.on_error = staticmethod(modules.on_error)

if hasattr(os, "register_at_fork"):  # the child must not inherit the lock from a thread that it does not have
    os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)
