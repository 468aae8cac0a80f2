"""Entering and leaving a guard. The first one in hooks into torch, and the last one out undoes that."""

from __future__ import annotations

import functools
import os
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling
from torch.optim import Optimizer

from cudnn_guard import torch_private
from cudnn_guard.guard import watching
from cudnn_guard.ops import kernels, wrappers
from cudnn_guard.recovery import fault, patches, scope
from cudnn_guard.recovery.patches import Patch
from cudnn_guard.recovery.scope import DEFAULTS, Position, Scope, Settings, innermost, open_scopes, position
from cudnn_guard.reporting.log import log

_KEY = "cudnn_guard"
_process_wide: Scope | None = None


def enter(settings: Settings, site: object, decorated: bool) -> Scope:
    with patches.lock:
        entered = Scope(settings, site, scope.own() or _process_wide)
        if not open_scopes:
            _install()
        open_scopes.append(entered)
    innermost.set(entered)
    try:
        for rescuer in settings.rescuers:
            rescuer.enter(decorated)
    except BaseException:  # such as Ctrl-C during a copy
        leave(entered, DEFAULTS, decorated, completed=False)
        raise
    return entered


def extend_to_process() -> None:
    """Put the guards of all other threads inside this thread's, which is never left."""
    global _process_wide
    _process_wide = scope.own()


def leave(left: Scope, settings: Settings, decorated: bool, completed: bool) -> None:
    try:
        left.steps = ()
        if left.pending and (left.is_outermost or completed) and not position.in_model:
            fault.settle(left)
        for rescuer in settings.rescuers:
            rescuer.leave(decorated, completed)
    finally:
        left.open = False
        if innermost.get() is left:
            innermost.set(left.parent)
        if left.is_outermost:
            left.calls.clear()
        with patches.lock:
            open_scopes.remove(left)
            if not open_scopes:
                _uninstall()


def say_what_is_lost() -> None:
    for feature, api in torch_private.LOST.items():
        log("WARNING", f"cudnn_guard does without {feature}, since torch {torch.__version__} has no {api}.")


@functools.cache
def _patches() -> list[Patch]:
    say_what_is_lost()
    kernels.guard_attention()
    Position.on_module = staticmethod(watching.on_module)
    found = wrappers.patches()
    if hasattr(torch.autograd, torch_private.RUN_BACKWARD):
        found.append(Patch(torch.autograd, torch_private.RUN_BACKWARD, watching.wrap_engine))
    return found


def _install() -> None:
    for patch in _patches():
        patch.apply()
    torch_private.intercept_module_calls(position, scope.passage.get)
    torch_private.BEFORE_OPTIMIZER_STEP[_KEY] = _before_update
    torch_private.AFTER_OPTIMIZER_STEP[_KEY] = _after_update


def _uninstall() -> None:
    torch_private.BEFORE_OPTIMIZER_STEP.pop(_KEY, None)
    torch_private.AFTER_OPTIMIZER_STEP.pop(_KEY, None)
    torch_private.intercept_module_calls(None)
    for patch in _patches():
        patch.remove()


def _before_update(optimizer: Optimizer, args: Any, kwargs: Any) -> None:
    if not is_dynamo_compiling():
        watching.before_update(optimizer)


def _after_update(optimizer: Optimizer, args: Any, kwargs: Any) -> None:
    if not is_dynamo_compiling():
        watching.after_update(optimizer)


for _hook in (_before_update, _after_update):
    torch_private.hide_from_dynamo(_hook.__code__, callees_too=True)

if hasattr(os, "register_at_fork"):  # the child must not inherit the lock from a thread that it does not have
    os.register_at_fork(
        before=patches.lock.acquire, after_in_parent=patches.lock.release, after_in_child=patches.lock.release
    )
