"""A call of a decorated function."""

from __future__ import annotations

import inspect
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

from torch.compiler import is_dynamo_compiling
from torch.nn import Module

from cudnn_guard import torch_private
from cudnn_guard.engine import scope
from cudnn_guard.engine.best_effort import best_effort
from cudnn_guard.engine.scope import Scope, thread_state
from cudnn_guard.engine.settings import SplitOptions
from cudnn_guard.guard import options
from cudnn_guard.intercept import installation, modules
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
        entered = Scope(self.settings, self, "decorator", scope.own() or installation.process_wide)
        try:
            try:
                step = self._enter(entered, function, (args, kwargs))
                result = function(*args, **kwargs) if step is None else step.run()
            except BaseException as error:
                installation.leave(entered, error)
                raise
            installation.leave(entered)
            return result
        finally:  # Ctrl-C may have struck in `leave`
            if not entered.closed:
                installation.close(entered)

    async def call_async(
        self, function: Callable[..., Awaitable[Any]], instance: object, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        if options.is_off():
            return await function(*args, **kwargs)
        entered = Scope(self.settings, self, "decorator", scope.own() or installation.process_wide)
        try:
            try:
                step = self._enter(entered, function, (args, kwargs))
                result = await (function(*args, **kwargs) if step is None else step.run_async())
            except BaseException as error:
                installation.leave(entered, error)
                raise
            installation.leave(entered)
            return result
        finally:
            if not entered.closed:
                installation.close(entered)

    def _enter(self, entered: Scope, function: Callable[..., Any], arguments: Arguments) -> StepTarget | None:
        installation.enter(entered, self.settings)
        if thread_state.in_model or torch_private.in_backward():  # the model around this call is the one to run again
            return None
        return best_effort("preparing to roll back a call", StepTarget, entered, function, arguments, self._history)


def is_async(function: Any) -> bool:
    return any(map(inspect.iscoroutinefunction, (getattr(function, "__func__", function), type(function).__call__)))


def _as_model(module: Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Run a decorated `forward` as a model's call. The guard is entered too late to see the module's own call."""
    return modules.on_module(module, forward, args, kwargs, eager=forward)
