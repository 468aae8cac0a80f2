"""Entering and leaving a guard. The first one in hooks into torch, and the last one out undoes that.

Ctrl-C may strike anywhere in here. So `close` may be called for a scope that was half entered, and called again.
"""

from __future__ import annotations

import os
import threading
from collections.abc import Callable
from typing import Any

import torch

from cudnn_guard import torch_private
from cudnn_guard.engine import escalation, progress
from cudnn_guard.engine.in_model import ThreadState, thread_state
from cudnn_guard.engine.scope import Scope, innermost, open_scopes
from cudnn_guard.engine.settings import Settings
from cudnn_guard.intercept import frames, indices, modules, operations, training
from cudnn_guard.memory import events, limits
from cudnn_guard.reporting.log import log
from cudnn_guard.torch_private import interception, lookup, module_calls, patches

_autograd = vars(torch.autograd)
_lock = threading.RLock()


class _Patches:
    """The changes to torch that last from the first guard's entry to the last one's exit."""

    def __init__(self) -> None:
        self._add_step_hooks, self._remove_step_hooks = patches.step_hook_switch(
            training.before_update, training.after_update
        )
        self._wrappers: dict[object, Callable[..., Any]] = {}  # ours, by the engine that each wraps
        self._engines: dict[object, Callable[..., Any]] = {}  # the reverse

    def apply(self) -> None:
        if (engine := _autograd.get(torch_private.RUN_BACKWARD)) is not None and engine not in self._engines:
            if (wrapper := self._wrappers.get(engine)) is None:
                wrapper = training.wrap_engine(engine)
                self._engines[wrapper], self._wrappers[engine] = engine, wrapper
            _autograd[torch_private.RUN_BACKWARD] = wrapper
        module_calls.intercept_module_calls(thread_state)
        self._add_step_hooks()

    def undo(self) -> None:
        self._remove_step_hooks()
        progress.current.has_gaps = True
        module_calls.intercept_module_calls(None)
        # What someone else has put on top stays, and ours beneath it passes calls through.
        if (engine := self._engines.get(_autograd.get(torch_private.RUN_BACKWARD))) is not None:
            _autograd[torch_private.RUN_BACKWARD] = engine


_patches = _Patches()
process_wide: Scope | None = None  # the guard of `install`, around those of all threads


def enter(entered: Scope, settings: Settings) -> None:
    """Open a guard. `settings` are its own, without those of the guards around it."""
    with _lock:
        open_scopes.append(entered)
        if len(open_scopes) == 1:
            _patches.apply()
        limits.follow(process_wide)
    innermost.set(entered)
    if not thread_state.in_model:  # a model decides for itself
        interception.intercept_ops(True)
    if entered.settings.sees_every_call:
        indices.switch(entered)
    events.after_entering(entered)
    for rescuer in settings.rescuers:
        rescuer.enter(entered.form == "decorator")
        entered.rescuers += (rescuer,)


def extend_to_process(entered: Scope) -> None:
    """Put the guards of all threads inside this one, for as long as it is open."""
    global process_wide
    with _lock:
        process_wide = entered
        limits.follow(entered)


def leave(left: Scope, error: BaseException | None = None) -> None:
    """Report what is left to report, and close the guard. `error` is what has ended it."""
    try:
        if error is not None:
            left.steps = left.parent.steps if left.parent and not left.is_outermost else ()
            _pass_on(error, left)
        left.steps = ()
        if left.escalated and (left.is_outermost or error is None) and not thread_state.in_model:
            escalation.give_up_on_caught(left)
        events.before_leaving(left)
    finally:
        close(left, completed=error is None)


def _pass_on(error: BaseException, left: Scope) -> None:
    if isinstance(error, Exception) and (fault := escalation.examine(error, left)) is not None:
        if left.form != "decorator" and not (fault.attempts or fault.reasons or thread_state.in_model or left.steps):
            fault.refuse("the error came from outside any model or guarded operation, and a block cannot run again")
        escalation.escalate(fault, left)
    frames.hide(error)


def close(left: Scope, completed: bool = False) -> None:
    """The part of `leave` that must not be lost."""
    global process_wide
    try:
        rescuers, left.rescuers = left.rescuers, ()
        for rescuer in rescuers:
            rescuer.leave(left.form == "decorator", completed)
    finally:
        left.open, left.steps = False, ()
        if innermost.get() is left:
            innermost.set(left.parent)
        if left.is_outermost:
            left.calls.clear()
        with _lock:
            if process_wide is left:
                process_wide = left.parent
            if left in open_scopes:
                open_scopes.remove(left)
            if not open_scopes:
                _patches.undo()
            limits.follow(process_wide)
            if not thread_state.in_model and not (open_scopes and _has_a_guard(threading.get_ident())):
                interception.intercept_ops(False)
            indices.switch_off_if_unwanted()
        events.after_leaving(left)
        left.closed = True


def _has_a_guard(thread: int) -> bool:
    return any(other.thread == thread for other in open_scopes)


def say_what_is_lost() -> None:
    for feature, api in lookup.LOST.items():
        log("WARNING", f"cudnn_guard does without {feature}, since torch {torch.__version__} has no {api}.")


say_what_is_lost()
operations.add_kernels()
ThreadState.on_module = staticmethod(modules.on_module)
ThreadState.on_error = staticmethod(modules.on_error)

if hasattr(os, "register_at_fork"):  # the child must not inherit the lock from a thread that it does not have
    os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)
