"""What happens inside a guard at a backward pass and at an optimizer's step."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

from torch.compiler import is_dynamo_compiling
from torch.optim import Optimizer

from cudnn_guard import torch_private
from cudnn_guard.engine import report, scope, summary
from cudnn_guard.engine.best_effort import unseen
from cudnn_guard.engine.scope import Scope, thread_state
from cudnn_guard.environment import health
from cudnn_guard.intercept import frames
from cudnn_guard.levels.backward import GuardedBackward
from cudnn_guard.memory import events
from cudnn_guard.state import graphs, output_grads
from cudnn_guard.state.backward_pass import BackwardPass
from cudnn_guard.state.errors import NotApplicable


def wrap_engine(engine: Callable[..., Any]) -> Callable[..., Any]:
    def run_backward(roots: Any, *args: Any, **options: Any) -> Any:
        if is_dynamo_compiling() or len(args) < 4 or torch_private.is_tracing():
            return engine(roots, *args, **options)
        if torch_private.in_backward():
            if options.get("accumulate_grad"):
                _before_nested_backward()
            return engine(roots, *args, **options)
        if (current := scope.current()) is None or health.is_capturing():
            return engine(roots, *args, **options)
        try:
            with events.around_backward(current, roots, creates_graph=args[2]):
                return _guarded(engine, roots, args, options, current)
        except BaseException as error:
            frames.hide(error)
            raise

    torch_private.hide_from_dynamo(run_backward.__code__, callees_too=True)
    return run_backward


def _before_nested_backward() -> None:
    graphs.note_nested_backward()
    if (current := scope.current()) is not None and current.dry_run:
        raise NotApplicable("its backward pass runs another, which would add to the gradients")


def _guarded(
    engine: Callable[..., Any], roots: Any, args: tuple[Any, ...], options: dict[str, Any], current: Scope
) -> Any:
    backward = BackwardPass(roots, args[0], args[1], args[2], args[3], args[4:], options)
    if thread_state.in_model or current.in_backward or current.dry_run:
        if backward.accumulates and not current.in_backward:
            _rule_out_second_runs(current, "the model's forward runs a backward pass of its own")
        return current.run_backward(partial(engine, roots, *args, **options))
    for parent in current.parents_in_other_threads() if current.in_other_thread else ():
        parent.block_steps("a backward pass ran in another thread meanwhile")
    guarded = unseen("watching a backward pass", GuardedBackward, engine, backward, current)
    if guarded is None:
        current.block_steps("the guard could not watch its backward pass")
        return engine(roots, *args, **options)
    try:
        return guarded.run()
    finally:
        if report.held_lines:
            report.log_held_lines()


def before_update(optimizer: Optimizer, args: Any, kwargs: Any) -> None:
    if is_dynamo_compiling() or (current := scope.current()) is None:
        return
    if thread_state.in_model:
        _rule_out_second_runs(current, "the model's forward makes an update")
    events.before_update(optimizer)
    if current.calls:
        output_grads.note_update(optimizer, current.calls)
    for step in current.steps:
        step.see_update()
    for parent in current.parents_in_other_threads() if current.in_other_thread else ():
        parent.block_steps("an optimizer made a step in another thread meanwhile")


def after_update(optimizer: Optimizer, args: Any, kwargs: Any) -> None:
    if not is_dynamo_compiling() and (current := scope.current()) is not None:
        summary.after_update(optimizer, current)
        events.after_update(current)
        for rescuer in current.settings.rescuers:
            rescuer.after_optimizer_step(optimizer)


def _rule_out_second_runs(current: Scope, reason: str) -> None:
    if current.dry_run:
        raise NotApplicable(reason)
    if thread_state.call is not None:
        thread_state.call.retry_blocker = reason
    current.block_steps(reason)


for _hook in (before_update, after_update):
    torch_private.hide_from_dynamo(_hook.__code__, callees_too=True)
