"""The third level: one backward pass."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Callable
from typing import Any

from torch import Tensor

from cudnn_guard import torch_private
from cudnn_guard.allocator import fallback
from cudnn_guard.engine import cache, escalation, retry
from cudnn_guard.engine.plan import applied_to_backward
from cudnn_guard.engine.scope import Scope
from cudnn_guard.levels import warmup
from cudnn_guard.levels.module import ModelTarget
from cudnn_guard.levels.resume_backward import BackwardTarget, split_graph
from cudnn_guard.state import tensors
from cudnn_guard.state.backward_pass import BackwardPass
from cudnn_guard.state.errors import NotApplicable
from cudnn_guard.state.grad_tracker import GradTracker
from cudnn_guard.state.model_call import ModelCall, rnn_dropout_caveats
from cudnn_guard.state.output_grads import OutputGradHook

_MAX_EXAMINED_CALLS = 4


class GuardedBackward:
    """A backward pass, and the model calls that it may go through."""

    def __init__(self, engine: Callable[..., Any], backward: BackwardPass, scope: Scope) -> None:
        self._engine, self._backward, self._scope = engine, backward, scope
        self._calls = {hook: call for ref, call in list(scope.calls.items()) if (hook := ref()) is not None}
        self._latest: OutputGradHook | None = None
        self._warming_up = [(hook, call) for hook, call in self._calls.items() if not call.warmed_up]
        backward.ddp = next((call.ddp for call in self._calls.values() if call.ddp), None)
        backward.tracker = GradTracker(self._leaves())
        self._warmed_up = [(warmup.of(call), call.size) for _, call in self._warming_up if backward.accumulates]
        examined = [(hook, call) for hook, call in self._calls.items() if call.is_examined or not call.warmed_up]
        self._resumable = [(warmup.of(call), self._could_be_finished(hook, call)) for hook, call in examined]
        self._needs_ops = any(map(_cannot_run_again, self._calls.values()))
        self._warming_up, self._has_dropped = [], False

    def run(self) -> Any:
        backward, steps = self._backward, self._scope.steps
        passed = False
        try:
            for step in steps:
                step.before_backward(backward)
            for hook in self._calls:
                hook.on_arrival = self._keeps_gradient
            result, passed = self._guarded(), True
        finally:
            backward.tracker.close(keep_versions=any(not passed or step.looks_back for step in steps))
            self._arrive(None)
            for hook in self._calls:
                hook.on_arrival = None
            self._calls.clear()
        for known, size in self._warmed_up:
            known.size = max(known.size, size)
        for known, resumable in self._resumable:
            known.is_resumable = resumable and not self._has_dropped
        for step in steps:
            step.after_backward(backward)
        return result

    def _guarded(self) -> Any:
        scope = self._scope
        try:
            with self._plans() if cache.owners or scope.imposed else contextlib.nullcontext(), scope.running_backward():
                return self._run_engine()
        except Exception as error:
            call = self._calls.get(self._latest) if self._latest else None
            if call is not None:
                call.take_back()
            if (fault := escalation.examine(error, scope, call.inputs() if call else ())) is None:
                raise
        fault.locate("backward", call.module if call else None, training=True)
        for step in scope.steps:
            step.backward_failed(self._backward)
        if call is None or self._latest is None:
            fault.refuse("backward failed outside any model, and cannot be finished in place")
            raise escalation.escalate(fault, scope)
        return retry.recover(fault, BackwardTarget(self._latest, call, self._backward, scope))

    def _plans(self) -> contextlib.ExitStack:
        stack = contextlib.ExitStack()
        for call in {id(call.module): call for call in self._calls.values()}.values():
            target = ModelTarget(call, self._scope)
            stack.enter_context(applied_to_backward(cache.in_force(target), target))
        return stack

    def _run_engine(self) -> Any:
        backward, inputs = self._backward, self._backward.inputs
        if backward.left_out and backward.accumulates:
            inputs = tuple(
                leaf for leaf in inputs or backward.graph.leaves.values() if id(leaf) not in backward.left_out
            )
            if not inputs:
                return ()
        scope, calls = self._scope, self._calls.values()
        guarded = not calls or scope.guards_all_ops or any(call.guards_ops or call.has_op_plans for call in calls)
        # Compiled code is guarded by the state of the dispatcher, and TorchScript loses the text of errors on the way.
        settled = self._needs_ops and not guarded and not any(call.index.compiled for call in calls)
        arguments = (backward.roots, backward.grads, backward.keep_graph, backward.create_graph, inputs)
        try:
            scope.is_settled = settled
            with torch_private.intercepting_ops(guarded or settled):
                return self._engine(*arguments, *backward.more, **backward.options)
        finally:
            scope.is_settled = False

    def _keeps_gradient(self, hook: OutputGradHook, size: int) -> bool:
        """It takes the gradient at a model's output to finish a failed pass, but holding it must not raise the peak.

        A large one is held only where nothing else would cure a lack of memory, and where the peak comes early in the
        pass, since the weights' gradients are smaller.
        """
        self._arrive(hook)
        if size <= tensors.NEGLIGIBLE_BYTES:
            return True
        has_no_fallback = self._scope.settings.host_limit == 0 or fallback.why_missing()
        keeps = bool(has_no_fallback) and size > sum(map(tensors.size_in_bytes, self._backward.tracker.leaves))
        self._has_dropped |= not (keeps or hook.grads)  # not the loss's, which comes first
        return keeps

    def _arrive(self, hook: OutputGradHook | None) -> None:
        """Only the call that backward is in can be made again, so the one before lets go of its tensors."""
        latest = self._latest
        if latest is not None and latest is not hook:
            latest.grads.clear()
            self._scope.calls.pop(weakref.ref(latest), None)
            self._calls.pop(latest, None)
            latest.on_arrival = None
        self._latest = hook

    def _leaves(self) -> list[Tensor]:
        calls = list(self._calls.values())
        found: list[Tensor] = []
        for index in {id(call.index): call.index for call in calls}.values():
            found += index.parameters()
        for call in calls:
            external = (ref() for ref in warmup.of(call).external_leaves)
            found += [t for t in (*call.inputs(), *external) if t is not None and t.requires_grad and t.is_leaf]
        # Reading the whole graph costs too much to do at every step.
        if self._warming_up or not calls or any(step.goes_on for step in self._scope.repeatable_steps()):
            known = set(map(id, found))
            others = [leaf for key, leaf in self._backward.graph.leaves.items() if key not in known]
            for _, call in self._warming_up if others else ():
                warmup.of(call).add_external_leaves(others)
            found += others
        return found

    def _could_be_finished(self, hook: OutputGradHook, call: ModelCall) -> bool:
        backward = self._backward
        if len(self._calls) > _MAX_EXAMINED_CALLS or not backward.is_plain or call.has_lost_an_input():
            return False
        if call.rollback is None or call.rollback.other_thread() or rnn_dropout_caveats([call.module]):
            return False
        try:
            call.take_back()
            split_graph(hook, call, backward)
        except NotApplicable:
            return False
        finally:
            call.let_go()
        return call.is_repeatable()


def _cannot_run_again(call: ModelCall) -> bool:
    known = warmup.of(call)
    return not known.is_resumable or warmup.may_be_refused(call, known)
