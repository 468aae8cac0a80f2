"""What happens inside a guard at the call of an outermost module."""

from __future__ import annotations

import threading
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch.nn import Module
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import get_worker_info

from cudnn_guard import torch_private
from cudnn_guard.checks import schedule
from cudnn_guard.engine import cache, escalation, report, retry, scope, summary
from cudnn_guard.engine.best_effort import best_effort, is_from_a_handler, unseen
from cudnn_guard.engine.in_model import run_in_model, thread_state
from cudnn_guard.engine.scope import Scope
from cudnn_guard.environment import health
from cudnn_guard.intercept import frames, indices
from cudnn_guard.levels import layer, warmup
from cudnn_guard.levels.module import ModelTarget
from cudnn_guard.memory import events
from cudnn_guard.state import output_grads, ranks, trees
from cudnn_guard.state.model_call import ModelCall
from cudnn_guard.state.module_index import index_of, indexes, is_trivial
from cudnn_guard.state.trees import Arguments


def on_module(
    module: Module,
    run: Callable[..., Any],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    eager: Callable[..., Any] | None = None,
) -> Any:
    """Make the call. `eager` is `run` past torch.compile, where that is not the module's own call."""
    try:
        if (current := scope.current()) is None:
            return run(*args, **kwargs)
        if (call := _settled(module, run, (args, kwargs), current)) is None:
            return _unsettled(module, run, (args, kwargs), eager, current)
        if eager is not None:
            call.eager = eager
        for step in current.steps:
            step.see_model(call)
        try:
            output = (target := ModelTarget(call, current)).run()
        finally:
            if report.held_lines or current.escalated:
                _report_faults(current)
        events.after_settled_model(target)
        for step in current.steps:
            step.after_model()
        return output
    except BaseException as error:
        frames.hide(error)
        raise


def on_error(module: Module, error: RuntimeError, arguments: Arguments) -> Callable[[], Any] | None:
    """The function that cures an error of a module inside a model in that module, if any may."""
    if not layer.can_run_again(module, error) or (current := scope.current()) is None:
        return None
    found = best_effort("examining an error", layer.examine, module, error, arguments, current)
    return found and frames.hidden(partial(retry.recover, *found))


def _settled(module: Module, run: Callable[..., Any], arguments: Arguments, current: Scope) -> ModelCall | None:
    """The call, if it is a settled one. It touches no tensor's values, so it may be part of a capture or the like."""
    index = indexes.get(module)
    if index is None or not index.history.is_stateless or torch.is_grad_enabled() or current.settings.sees_every_call:
        return None
    if current.retrying or current.imposed or current.escalated or current.dry_run or current.in_backward:
        return None
    if id(module) in cache.owners or not events.is_idle() or torch_private.is_tracing():
        return None
    try:
        with torch_private.without_overrides():
            call = ModelCall(module, run, arguments, index)
            if not index.history.allows(_kind(call, current)):
                return None
    except Exception as problem:  # the long way says so
        if is_from_a_handler(problem):
            raise
        return None
    warmup.begin(call)
    if call.guards_ops:
        return None
    call.settle()
    current.model, current.given_up = index.modules[0], 0
    return call


def _kind(call: ModelCall, current: Scope) -> int:
    """A hash of all that decides what a call needs."""
    surroundings = schedule.conditions(call), current.settings.check_results, threading.get_ident()
    return hash((call.modes, call.layout, surroundings, "forward" in call.module.__dict__))


def _unsettled(
    module: Module, run: Callable[..., Any], arguments: Arguments, eager: Callable[..., Any] | None, current: Scope
) -> Any:
    if _is_no_model(module):
        return run(*arguments[0], **arguments[1])
    if current.settings.sees_every_call:
        indices.switch(current)
    if isinstance(module, DistributedDataParallel):
        return _through_ddp(module, run, *arguments, current)
    if _is_no_real_call(module):
        return run_in_model(run, arguments, guards_ops=torch_private.is_replica(module) or None)
    for rescuer in current.settings.rescuers if current.retrying is None else ():
        best_effort("telling a Rescue of a model", rescuer.before_forward, module)
    summary.before_model(module, current)
    events.before_model(current)
    if (begun := unseen("watching a model", _begin, module, run, arguments, current)) is None:
        current.block_steps("the guard could not watch one of its models")
        return run_in_model(run, arguments, guards_ops=True)
    call, known = begun
    if eager is not None:
        call.eager = eager
    compiled = torch_private.compiled_frames() if call.guards_ops else None
    try:
        output = events.run_model(ModelTarget(call, current))
    finally:
        if report.held_lines or current.escalated:
            _report_faults(current)
    known.compiles |= compiled is not None and compiled != torch_private.compiled_frames()
    unseen("watching a model's output", _finish, call, known, output, current)
    for step in current.steps:
        step.after_model()
    return output


def _begin(
    module: Module, run: Callable[..., Any], arguments: Arguments, current: Scope
) -> tuple[ModelCall, warmup.Warmup]:
    if current.escalated:
        escalation.give_up_on_caught(current)
    if module.training and (current.in_other_thread or len(scope.open_scopes) > 1):
        _block_other_steps(current, module)
    call = ModelCall(module, run, arguments, index_of(module))
    call.prepare()
    index, known = call.index, warmup.begin(call)
    call.ddp, current.model, current.given_up = thread_state.ddp, index.modules[0], 0
    call.guards_ops |= current.settings.check_finite
    if not current.dry_run:
        call.guards_ops |= schedule.begin(call, current.settings.check_results)
    if torch_private.saves_are_hooked():  # the recomputation would not be the same, nor the count of saved tensors
        call.retry_blocker = "the whole model runs under saved-tensor hooks, as in `checkpoint(model, x)`"
        call.warmed_up, call.guards_ops = False, call.guards_ops or not index.compiled
    for step in current.steps:
        step.see_model(call)
    call.watches_ops = known.calls_ops_itself and not index.compiled and warmup.may_be_refused(call, known)
    if not call.records_graph and index.history.is_stateless and not current.dry_run:
        index.history.note_kind(_kind(call, current), call.warmed_up and not (call.guards_ops or call.watches_ops))
    return call, known


def _finish(call: ModelCall, known: warmup.Warmup, output: Any, current: Scope) -> None:
    known.has_op_plans = call.has_op_plans
    known.calls_ops_itself |= call.calls_ops_itself
    if call.records_graph or call.is_examined:
        call.note_collectives()
    if call.is_examined or call.rollback is None:
        known.repeatable = call.is_repeatable()
    call.learn()
    if call.records_graph:
        output_grads.await_backward(call, output, current.calls)
    elif not call.warmed_up:
        known.size = max(known.size, call.size)


def _report_faults(current: Scope) -> None:
    """Report the faults that had to wait for the end of the model's call."""
    report.log_held_lines()
    if current.escalated and not current.repeatable_steps():
        escalation.give_up_on_caught(current)


def _block_other_steps(current: Scope, module: Module) -> None:
    """Rule out a second call of other threads' steps, whose rollback would undo what this call does."""
    for parent in current.parents_in_other_threads():
        parent.block_steps("a model was called in another thread meanwhile")
    for other in list(scope.open_scopes):
        for step in other.steps:
            if step not in current.steps and id(module) in step.record.first_calls:
                step.record.block("its model was called in another thread or task meanwhile")


def _is_no_real_call(module: Module) -> bool:
    """A recomputation, a trace, a copy of DataParallel's, a capture, or a transform in a data loader's worker."""
    return (
        torch_private.in_backward()
        or torch_private.is_tracing()
        or torch_private.is_replica(module)
        or health.is_capturing()
        or get_worker_info() is not None
    )


def _is_no_model(module: Module) -> bool:
    """A loss or the like; torch.compile around DDP; or a step that Lightning sends through DDP as a `forward`."""
    if isinstance(module, DistributedDataParallel):
        return False
    redirected = getattr(module.__dict__.get("forward"), "__name__", None) == "wrapped_forward"
    return is_trivial(module) or redirected or isinstance(torch_private.uncompiled(module), DistributedDataParallel)


def _through_ddp(
    ddp: DistributedDataParallel, run: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any], current: Scope
) -> Any:
    """The model is the module inside, so that DDP's own collectives are never issued twice."""
    records = [step.record for step in current.steps]
    passed = [record.ddp for record in records if record.enter_ddp(ddp)]
    try:
        thread_state.ddp = passed[0] if passed else ranks.Ddp.of(ddp)
        if passed:
            device = ddp.device_ids and torch.device(ddp.device_type, ddp.device_ids[0])
            args, kwargs = trees.map_tensors(lambda t: t.to(device) if device else t, (args, kwargs))
            return ddp.module(*args, **kwargs)
        try:
            output = run(*args, **kwargs)
        except BaseException:
            for record in records:
                record.leave_ddp(None)
            raise
        for record in records:
            record.leave_ddp(thread_state.ddp)
        return output
    finally:
        thread_state.ddp = None


torch_private.hide_from_dynamo(on_error.__code__, callees_too=True)
