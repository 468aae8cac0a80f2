"""The third level: one backward pass."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Callable
from typing import Any

from torch import Tensor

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
from cudnn_guard.torch_private import interception

_MAX_EXAMINED_CALLS = 4


class GuardedBackward:
    """A backward pass, and the model calls that it may go through."""

    def __init__(self, engine: Callable[..., Any], backward: BackwardPass, scope: Scope) -> None:
        self._engine, self._backward, self._scope = engine, backward, scope
        self._calls = {hook: call for ref, call in list(scope.calls.items()) if (hook := ref()) is not None}
        self._latest: OutputGradHook | None = None
        self._has_dropped = False  # an output's gradient
        self._guards_ops, self._watches_ops = not self._calls, False
        self._lessons: list[tuple[warmup.Warmup, int, bool]] = []  # a size that has passed, and if it was resumable
        for call in self._calls.values():
            known, backward.ddp = warmup.of(call), backward.ddp or call.ddp
            self._guards_ops |= call.guards_ops or call.has_op_plans
            self._watches_ops |= not known.is_resumable or warmup.may_be_refused(call, known)
        backward.tracker = GradTracker(self._leaves())
        for hook, call in self._calls.items():
            if call.is_examined or not call.warmed_up:
                size = call.size if backward.accumulates else -1
                self._lessons.append((warmup.of(call), size, self._could_be_finished(hook, call)))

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
        for known, size, is_resumable in self._lessons:
            known.size, known.is_resumable = max(known.size, size), is_resumable and not self._has_dropped
        for step in steps:
            step.after_backward(backward)
        return result

    def _guarded(self) -> Any:
        scope = self._scope
        try:
            if not (cache.owners or scope.imposed):
                return scope.run_backward(self._run_engine)
            with self._plans():
                return scope.run_backward(self._run_engine)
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
        scope, guarded = self._scope, self._guards_ops or self._scope.guards_all_ops
        # Compiled code is guarded by the state of the dispatcher, and TorchScript loses the text of errors on the way.
        settled = self._watches_ops and not guarded and not any(call.index.compiled for call in self._calls.values())
        arguments = (backward.roots, backward.grads, backward.keep_graph, backward.create_graph, inputs)
        intercepted = interception.ops_are_intercepted()
        try:
            scope.is_settled = settled
            interception.intercept_ops(guarded or settled)
            return self._engine(*arguments, *backward.more, **backward.options)
        finally:
            scope.is_settled = False
            interception.intercept_ops(intercepted)

    def _keeps_gradient(self, hook: OutputGradHook, size: int) -> bool:
        """Whether to hold the gradient at a model's output, from which a failed pass is finished.

        That must not raise the peak. So a large one is held only where nothing else would cure a lack of memory, and
        where the peak comes early in the pass, since the weights' gradients are smaller.
        """
        self._arrive(hook)
        if size <= tensors.NEGLIGIBLE_BYTES:
            return True
        has_no_fallback = self._scope.settings.host_limit == 0 or fallback.why_missing()
        keeps = bool(has_no_fallback) and size > sum(map(tensors.size_in_bytes, self._backward.tracker.leaves))
        self._has_dropped |= not (keeps or hook.grads)  # not the loss's, which comes first
        return keeps

    def _arrive(self, hook: OutputGradHook | None) -> None:
        """Note the call that backward is in. Only that one can be made again, so the one before is dropped."""
        latest = self._latest
        if latest is not None and latest is not hook:
            latest.grads.clear()
            self._scope.calls.pop(weakref.ref(latest), None)
            self._calls.pop(latest, None)
            latest.on_arrival = None
        self._latest = hook

    def _leaves(self) -> list[Tensor]:
        """The leaves that the pass may reach. Reading the whole graph costs too much to do at every step."""
        found: list[Tensor] = []
        new, models = [], set()
        for call in self._calls.values():
            known = warmup.of(call)
            found += call.index.parameters() if call.index not in models else ()
            models.add(call.index)
            new += [] if call.warmed_up else [known]
            for leaf in (*call.inputs(), *map(weakref.ref.__call__, known.external_leaves)):
                found += [leaf] if leaf is not None and leaf.requires_grad and leaf.is_leaf else []
        if new or not self._calls or any(step.goes_on for step in self._scope.repeatable_steps()):
            ids = set(map(id, found))
            others = [leaf for key, leaf in self._backward.graph.leaves.items() if key not in ids]
            for known in new if others else ():
                known.add_external_leaves(others)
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
