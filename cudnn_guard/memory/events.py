"""What is done about memory as guards, model calls, backward passes and updates begin and end.

While the GPU has room, each of these only reads a counter or two.
"""

from __future__ import annotations

import contextlib
import threading
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch.nn import Module
from torch.optim import Optimizer

from cudnn_guard import torch_private
from cudnn_guard.allocator import fallback
from cudnn_guard.diagnosis.errors import FaultKind
from cudnn_guard.engine import cache, report
from cudnn_guard.engine.best_effort import unseen
from cudnn_guard.engine.fault import recognise
from cudnn_guard.engine.scope import Scope, open_scopes, thread_state
from cudnn_guard.engine.target import Target
from cudnn_guard.levels.module import ModelTarget
from cudnn_guard.levels.step import StepTarget
from cudnn_guard.memory import budget as budgets
from cudnn_guard.memory import (
    eviction,
    forward_pass,
    fragmentation,
    kernels,
    limits,
    optimizer_step,
    overflow,
    plan,
    reclaim,
    turns,
    watch,
)
from cudnn_guard.memory.plan import LaterCalls, MemoryPlan
from cudnn_guard.state.model_call import ModelCall
from cudnn_guard.state.weak import WeakIdDict, put_bounded

_DOING = "looking after host memory"
_A_FRACTION = 0.5


class _ThreadState(threading.local):
    """Where one thread is in its step."""

    def __init__(self) -> None:
        self.trained: dict[int, weakref.ref[Module]] = {}  # the models that have recorded a graph since backward


_thread = _ThreadState()
_answered_steps: WeakIdDict[bool] = WeakIdDict()
_latest_sizes: WeakIdDict[int] = WeakIdDict()  # of each model's input, while memory is short
_without_a_model: WeakIdDict[torch.device] = WeakIdDict()  # by the guard's site


def after_entering(scope: Scope) -> None:
    if _without_a_model.entries and scope.form == "decorator":
        unseen(_DOING, _begin_without_a_model, scope)


def before_leaving(scope: Scope) -> None:
    if _is_short() and not thread_state.in_model:
        unseen(_DOING, overflow.tell, scope)


def after_leaving(scope: Scope) -> None:
    if (current := forward_pass.opened.current) is not None and current.scope is scope:
        current.end()
    if not open_scopes and (_is_short() or fragmentation.holders or reclaim.gpus):
        overflow.pending.clear()
        unseen(_DOING, reclaim.after_the_last_guard)


def before_model(scope: Scope) -> None:
    forward_pass.end_open()
    if fragmentation.holders:
        unseen(_DOING, reclaim.after_ended_plans)


def run_model(target: ModelTarget) -> Any:
    call, scope = target.call, target.scope
    is_short = _is_short() or bool(reclaim.gpus)
    if is_short and not scope.dry_run:
        unseen(_DOING, _between_passes, scope, call)
    if call.records_graph and id(call.module) not in _thread.trained:
        put_bounded(_thread.trained, id(call.module), weakref.ref(call.module), limit=16)
    was_full = is_short and bool(unseen(_DOING, _is_full, target))
    try:
        if limits.is_searching(look_again=not call.warmed_up):
            with limits.forbidding():
                return target.run()
        may_need_help = is_short or fragmentation.holders or cache.owners
        output = _run_with_help(target, is_short) if may_need_help else target.run()
    except Exception as error:
        _forget_if_in_vain(error)
        raise
    if (_is_short() or forward_pass.passes) and not scope.dry_run:
        unseen(_DOING, _after_model, target, was_full)
    return output


def is_idle() -> bool:
    """Whether a settled call may go without `before_model` and `run_model`."""
    if forward_pass.passes:
        forward_pass.forget_ended()
    return not (fallback.pinned() or overflow.pending or forward_pass.passes or fragmentation.holders or reclaim.gpus)


def after_settled_model(target: ModelTarget) -> None:
    if fallback.pinned() or overflow.pending:
        unseen(_DOING, _after_model, target, False)


@contextlib.contextmanager
def around_backward(scope: Scope, roots: Sequence[Any], creates_graph: bool) -> Iterator[None]:
    passes = forward_pass.of_thread(threading.get_ident()) if forward_pass.passes else []
    is_inside = thread_state.in_model or scope.in_backward or scope.dry_run
    if passes and creates_graph and forward_pass.opened.current is not None:
        forward_pass.opened.current.go_through_backward()
    elif passes and (torch_private.CAN_READ_SAVED_TENSOR_HOOKS or not is_inside):
        forward_pass.end_open()
    try:
        with (
            limits.for_backward(scope),
            plan.for_backward(scope, passes) if passes else contextlib.nullcontext(),
            kernels.switched_on() if (passes or _is_short()) and _needs_kernels() else contextlib.nullcontext(),
        ):
            yield
    except Exception as error:
        _forget_if_in_vain(error)
        raise
    if not (is_inside or creates_graph):
        trained, _thread.trained = _thread.trained, {}
        if _is_short() or forward_pass.passes or _without_a_model.entries:
            unseen(
                _DOING,
                _after_backward,
                scope,
                [model for ref in trained.values() if (model := ref()) is not None],
                roots,
            )


def before_update(optimizer: Optimizer) -> None:
    if forward_pass.passes:
        forward_pass.before_update(optimizer)
    if reclaim.gpus:
        optimizer_step.chunking.begin()


def after_update(scope: Scope) -> None:
    if _is_short() or _without_a_model.entries:
        unseen(_DOING, _after_update, scope)


def _is_short() -> bool:
    return bool(fallback.pinned() or overflow.pending)


def _run_with_help(target: ModelTarget, is_short: bool) -> Any:
    call, has_no_graph = target.call, not target.call.records_graph
    is_crowded = has_no_graph and call.index.history.is_shared and (is_short or _saves_memory(call.module))
    may_overflow = is_crowded or (is_short and has_no_graph and reclaim.has_overflowed_lately())
    needs_kernels = may_overflow or ((is_short or fragmentation.holders) and _needs_kernels())
    with contextlib.ExitStack() as stack:
        if is_crowded:
            stack.enter_context(turns.taking_one(call))
        if needs_kernels:
            stack.enter_context(kernels.switched_on() if watch.is_possible(target) else kernels.in_compiled_code())
        if is_short and call.index.compiled:
            stack.enter_context(plan.evicting(target))
        return target.run()


def _saves_memory(model: Module) -> bool:
    return any(each.saves_memory for each in cache.all_plans(model))


def _is_in_a_step(scope: Scope) -> bool:
    """Whether a model's graph waits for backward."""
    return bool(_thread.trained and scope.calls)


def _needs_kernels() -> bool:
    return reclaim.may_hold_operands() or watch.has_chunked_convolutions()


def _forget_if_in_vain(error: Exception) -> None:
    if _is_short() and recognise(error) is FaultKind.MEMORY:
        overflow.forget()


def _between_passes(scope: Scope, call: ModelCall) -> None:
    overflow.tell(scope)
    reclaim.note_call(call.module, has_shrunk=call.size < _A_FRACTION * (_latest_sizes.get(call.module) or 0))
    reclaim.look(may_move=not _is_in_a_step(scope) and scope.settings.host_limit != 0)
    if not _is_in_a_step(scope):  # otherwise it may have been a loss, which backward answers
        overflow.forget()


def _is_full(target: Target) -> bool:
    """Whether lasting tensors have filled the GPU, so that no smaller batch would fit either."""
    return fallback.on_host() > 0 and fallback.on_host() > (reclaim.room_on(target.gpu() or torch.device("cpu")) or 0)


def _after_model(target: ModelTarget, was_full: bool) -> None:
    call, scope = target.call, target.scope
    _latest_sizes.put(call.module, call.size)
    overflow.tell(scope, call.module, call.records_graph)
    if call.index.history.is_outsized(call):  # other threads' calls have filled the GPU
        overflow.forget()
    device = target.gpu() or torch.device("cpu")
    if overflow.pending_bytes() and (call.index.compiled or not call.records_graph):
        eviction.note_overflow(call.module, call.size)
        # Micro-batches would leave the same results behind.
        was_full |= not (call.records_graph or call.index.history.is_shared) and reclaim.is_overfull(device)
    own = LaterCalls(scope, call.module, device) if was_full else target
    _answer(scope, [own], call.records_graph)
    _report_first_use(scope, [call.module])


def _after_update(scope: Scope) -> None:
    optimizer_step.chunking.has_overflowed |= not _is_in_a_step(scope) and overflow.pending_bytes() > 0
    if _without_a_model.get(scope.site):
        forward_pass.end_open()
        reclaim.look(may_move=scope.settings.host_limit != 0)
        _begin_without_a_model(scope)


def _after_backward(scope: Scope, models: list[Module], roots: Sequence[Any]) -> None:
    device = next((root.device for root in roots if isinstance(root, torch.Tensor)), torch.device("cpu"))
    has_overflowed = overflow.pending_bytes() > 0
    for model in models if has_overflowed else ():
        eviction.note_later_overflow(model)
    overflow.tell(scope, models[-1] if models else None, True)
    _answer(scope, [LaterCalls(scope, model, device) for model in models] or [LaterCalls(scope, None, device)], True)
    _report_first_use(scope, [*models, scope.site])
    if has_overflowed and not models:
        _without_a_model.put(scope.site, device)
    if has_overflowed:  # before the optimizer takes its state
        reclaim.look()
    else:
        reclaim.flush_if_affordable()
    _begin_without_a_model(scope)
    forward_pass.forget_ended()


def _answer(scope: Scope, targets: Sequence[Target], training: bool) -> None:
    """A step that the user lets us split is asked first, once in each of its calls."""
    steps = [step for step in scope.steps[-1:] if isinstance(step, StepTarget) and step.history.split_options]
    if steps and _answered_steps.get(steps[0]):
        overflow.forget()
    elif overflow.answer(scope, [steps, targets], training, is_whole=training or not _is_in_a_step(scope)) is steps:
        _answered_steps.put(steps[0], True)


def _report_first_use(scope: Scope, owners: list[object]) -> None:
    for budget in (budget for owner in owners for budget in budgets.all_of(owner)):
        found = budget.plan() if budget.plan else None
        if isinstance(found, MemoryPlan) and found.recomputes and budget.has_recomputed:
            report.first_use(found, scope)
        if budget.policy.offload and not budget.is_spent:
            overflow.remind(scope)


def _begin_without_a_model(scope: Scope) -> None:
    device = _without_a_model.get(scope.site)
    if device is None or scope.in_other_thread or thread_state.in_model or torch_private.saves_are_hooked():
        return
    if torch_private.CAN_READ_SAVED_TENSOR_HOOKS and watch.is_possible(None):
        target = LaterCalls(scope, None, device)
        for each in cache.plans_for(target):
            if isinstance(each, MemoryPlan):
                each.begin_without_a_model(target)
