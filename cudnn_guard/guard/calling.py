"""A call of a decorated function."""

from __future__ import annotations

import inspect
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

from torch.compiler import is_dynamo_compiling
from torch.nn import Module

from cudnn_guard import torch_private
from cudnn_guard.checks.finite import NonFinite
from cudnn_guard.engine import escalation, retry
from cudnn_guard.engine.best_effort import best_effort
from cudnn_guard.engine.scope import Scope, thread_state
from cudnn_guard.engine.settings import SplitOptions
from cudnn_guard.guard import options
from cudnn_guard.intercept import frames, installation, modules
from cudnn_guard.levels.step import StepHistory, StepTarget
from cudnn_guard.state.trees import Arguments
from cudnn_guard.state.user_state import Stateful


class Guard:
    """One decorated function. It owns what is remembered about the function."""

    def __init__(
        self, function: Any, state: tuple[Stateful, ...], split_options: SplitOptions | None, **given: Any
    ) -> None:
        self.settings = options.settings_from(**given)
        self._history = StepHistory(state, split_options, is_async(function))
        self._is_forward = getattr(function, "__name__", None) == "forward"

    def call(
        self, function: Callable[..., Any], instance: object, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        if is_dynamo_compiling() or options.is_off() or torch_private.is_tracing():
            return function(*args, **kwargs)
        if self._is_forward and isinstance(instance, Module) and thread_state.on_module is modules.on_module:
            function = partial(_as_model, instance, function)
        scope, error = installation.new_scope(self.settings, self, "decorator"), None
        try:
            try:
                step = self._enter(scope, function, (args, kwargs))
                return function(*args, **kwargs) if step is None else _run(step)
            except BaseException as raised:
                error = raised
                raise
            finally:
                _leave(scope, error)
        finally:  # Ctrl-C may have struck in `_leave`
            error = None
            if not scope.closed:
                installation.close(scope)

    async def call_async(
        self, function: Callable[..., Awaitable[Any]], instance: object, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        if options.is_off():
            return await function(*args, **kwargs)
        scope, error = installation.new_scope(self.settings, self, "decorator"), None
        try:
            try:
                step = self._enter(scope, function, (args, kwargs))
                return await (function(*args, **kwargs) if step is None else _run_async(step))
            except BaseException as raised:
                error = raised
                raise
            finally:
                _leave(scope, error)
        finally:
            error = None
            if not scope.closed:
                installation.close(scope)

    def _enter(self, scope: Scope, function: Callable[..., Any], arguments: Arguments) -> StepTarget | None:
        installation.enter(scope, self.settings)
        if thread_state.in_model or torch_private.in_backward():  # the model around this call is the one to run again
            return None
        return best_effort("preparing to roll back a call", StepTarget, scope, function, arguments, self._history)


def is_async(function: Any) -> bool:
    return any(map(inspect.iscoroutinefunction, (getattr(function, "__func__", function), type(function).__call__)))


def _run(step: StepTarget) -> Any:
    try:
        with step.first() as call:
            return step.finish(call())
    except (Exception, NonFinite) as error:
        if (fault := step.examine(error)) is None:
            raise
    if (result := retry.retry(fault, step)) is not retry.FAILED:
        return result
    with step.last_call(fault) as call:
        return call()


async def _run_async(step: StepTarget) -> Any:
    try:
        with step.first() as call:
            return step.finish(await call())
    except (Exception, NonFinite) as error:
        if (fault := step.examine(error)) is None:
            raise
    if (result := await retry.retry_async(fault, step)) is not retry.FAILED:
        return result
    with step.last_call(fault) as call:
        return await call()


def _leave(scope: Scope, error: BaseException | None) -> None:
    try:
        scope.steps = scope.parent.steps if scope.parent and not scope.is_outermost else ()
        if isinstance(error, Exception) and (fault := escalation.examine(error, scope)) is not None:
            escalation.escalate(fault, scope)
        if error is not None:
            frames.hide(error)
    finally:
        installation.leave(scope, completed=error is None)


def _as_model(module: Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """A decorated `forward` is entered after its module was called, so the guard has not seen that call."""
    return modules.on_module(module, forward, args, kwargs, eager=forward)
