"""A call of a decorated function."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from functools import partial
from types import TracebackType
from typing import Any

from torch.compiler import is_dynamo_compiling
from torch.nn import Module

from cudnn_guard import torch_private
from cudnn_guard.guard import installation, options, watching
from cudnn_guard.recovery import announcement
from cudnn_guard.recovery.fault import Fault
from cudnn_guard.recovery.model_call import Arguments
from cudnn_guard.recovery.scope import position
from cudnn_guard.replay.accumulation import Recipe
from cudnn_guard.replay.journal import Stateful
from cudnn_guard.replay.pieces import NOT_RUN, Pieces
from cudnn_guard.replay.step import Habits, NonFinite, Step


class Guard:
    """One decorated function. It owns what is remembered about the function."""

    def __init__(self, function: Any, state: tuple[Stateful, ...], recipe: Recipe | None, **given: Any) -> None:
        self.settings, self.state, self.recipe = options.settings_from(**given), state, recipe
        self.habits = Habits()
        self._is_forward = getattr(function, "__name__", None) == "forward"

    def call(
        self, function: Callable[..., Any], instance: object, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        if is_dynamo_compiling() or options.is_off() or torch_private.is_tracing():
            return function(*args, **kwargs)
        if self._is_forward and isinstance(instance, Module) and position.on_module is watching.on_module:
            function = partial(_as_model, instance, function)
        with _Entry(self, function, instance, (args, kwargs)) as step:
            if step is None:
                return function(*args, **kwargs)
            pieces = self.recipe and Pieces(step, function)
            try:
                if pieces and (result := pieces.by_plan()) is not NOT_RUN:
                    return result
                with step.first():
                    result = step.finish(function(*args, **kwargs))
                return pieces.after_whole(result) if pieces else result
            except (Exception, NonFinite) as error:
                if (fault := step.examine(error)) is None:
                    raise
            if pieces and (result := pieces.recover(fault)) is not NOT_RUN:
                return result
            for attempt in step.attempts(fault):
                with attempt, attempt.run() as (args, kwargs):
                    return step.finish(function(*args, **kwargs))
            with step.last_call(fault) as (args, kwargs):
                return function(*args, **kwargs)

    async def call_async(
        self, function: Callable[..., Awaitable[Any]], instance: object, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        if options.is_off():
            return await function(*args, **kwargs)
        with _Entry(self, function, instance, (args, kwargs)) as step:
            if step is None:
                return await function(*args, **kwargs)
            try:
                with step.first():
                    return step.finish(await function(*args, **kwargs))
            except (Exception, NonFinite) as error:
                if (fault := step.examine(error)) is None:
                    raise
            for attempt in step.attempts(fault):
                with attempt, attempt.run() as (args, kwargs):
                    return step.finish(await function(*args, **kwargs))
            with step.last_call(fault) as (args, kwargs):
                return await function(*args, **kwargs)


class _Entry:
    """Enters the guard, and starts a step unless the call cannot be made again anyway."""

    __slots__ = ("_call", "_guard", "_scope")

    def __init__(self, guard: Guard, function: object, instance: object, arguments: Arguments) -> None:
        self._guard, self._call = guard, (function, instance, arguments)

    def __enter__(self) -> Step | None:
        guard = self._guard
        self._scope = installation.enter(guard.settings, guard, decorated=True)
        if position.in_model or torch_private.in_backward():  # the model around this call is the one to run again
            return None
        arguments = (self._scope, *self._call, guard.habits, guard.state, guard.recipe)
        try:
            return announcement.contained("preparing to roll back a call", Step, *arguments)
        except BaseException as error:  # such as Ctrl-C
            self.__exit__(None, error, None)
            raise

    def __exit__(self, kind: object, error: BaseException | None, _: TracebackType | None) -> None:
        scope = self._scope
        try:
            scope.steps = scope.parent.steps if scope.parent and not scope.is_outermost else ()
            if isinstance(error, Exception) and (fault := Fault.of(error, scope)) is not None:
                fault.escalate()
        finally:
            installation.leave(scope, self._guard.settings, decorated=True, completed=error is None)


def _as_model(module: Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """A decorated `forward` is entered after its module was called, so the guard has not seen that call."""
    return watching.on_module(module, forward, args, kwargs, eager=forward)
