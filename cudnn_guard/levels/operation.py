"""The innermost level: one call of an operation, forward or backward."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module, Parameter

from cudnn_guard import torch_private
from cudnn_guard.checks import comparison, known_bugs
from cudnn_guard.checks import operation as checks
from cudnn_guard.checks.schedule import CheckedPass
from cudnn_guard.diagnosis.errors import FaultKind
from cudnn_guard.engine import cache, escalation, plan, retry
from cudnn_guard.engine.best_effort import best_effort, unseen
from cudnn_guard.engine.fault import Fault
from cudnn_guard.engine.plan import Plan, Priority
from cudnn_guard.engine.scope import Scope, thread_state
from cudnn_guard.engine.target import Attempt, Target
from cudnn_guard.levels import warmup
from cudnn_guard.ops import flags, record
from cudnn_guard.ops.call import Call
from cudnn_guard.ops.operation import Op
from cudnn_guard.ops.saves import HeldSaves
from cudnn_guard.state.errors import NotApplicable

_BEFORE_THE_MODEL: Priority = (False, 1.1)  # a model's plans also free what the other layers keep for backward


class OpTarget(Target):
    """One call of a convolution, a norm, an RNN or the like. It has no state, so there is nothing to roll back."""

    rerun_action = "Ran the operation again"
    _saves: HeldSaves | None = None
    _check: checks.OpCheck | None = None

    def __init__(self, op: Op, call: Call, scope: Scope, model: Module | None, weight: Tensor | None = None) -> None:
        """A layer is known by its weight. One that has none, or computes it anew, is known by its model and shapes."""
        is_off = flags.layers_off.overrides_user and op.heeds_flag()  # by an outer level's plan
        if is_off or op.skips_cudnn(call):
            call = call.through(op.without_cudnn)
        self.op, self.call, self.scope, self.model = op, call, scope, model
        weight = op.weight(call) if weight is None else weight
        lasting = isinstance(weight, Parameter) or (
            isinstance(weight, Tensor) and weight.is_leaf and weight.requires_grad
        )
        self.owner = weight if lasting else scope.site if model is None else model

    @property
    def key(self) -> tuple[object, ...]:  # type: ignore[override]
        op, sample, weight = self.op, self.call[self.op.input], self.op.weight(self.call)
        if not isinstance(sample, Tensor):
            return op.kind, op.phase
        layer = weight.shape if isinstance(weight, Tensor) else sample.shape[1:2]
        return op.kind, op.phase, sample.dtype, sample.device, None if isinstance(self.owner, Tensor) else layer

    @property
    def is_checkpointed(self) -> bool:
        """Whether saved-tensor hooks see it. A recomputation must then save what the forward pass saved."""
        return self.op.phase == "forward" and torch.is_grad_enabled() and torch_private.saves_are_hooked()

    def run(self, this_pass: CheckedPass | None = None) -> Any:
        hooks = torch_private.saved_tensor_hooks() if self.op.phase == "forward" else None
        self._saves = HeldSaves(hooks, self.op.written_last(self.call)) if hooks else None
        plans = cache.plans_for(self) if id(self.owner) in cache.owners or self.scope.imposed else ()
        if checks.may_be_due(self.op, self.scope, this_pass) and _uses_cudnn(plans):
            owner, layer = self.scope.site if self.model is None else self.model, (id(self.owner), self.key)
            self._check = best_effort(
                "planning a check", checks.due, self.op, self.call, self.scope, owner, layer, this_pass
            )
        if plans and (fault := self.scope.retrying) is not None and fault.operation.call is None:
            self._stand_for(fault)
        try:
            result = self._run_with(plans)
        except NotApplicable:  # the plan does not suit this call
            result = self._run_with(())
        if self._saves:
            self._saves.pass_on()
        return result

    def examine(self, error: Exception) -> Fault | None:
        op, call = self.op, self.call
        inputs = sorted(call.tensors(), key=lambda tensor: tensor is not call[op.input])
        if (fault := escalation.examine(error, self.scope, inputs, op.kind)) is not None:
            fault.operation = op.describe(call, replace(fault.operation, kind=op.kind, phase=op.phase))
            fault.operation = replace(fault.operation, call=self._record())
            if fault.message == comparison.WRONG_EVERYWHERE:
                fault.abandon("the result is wrong without cuDNN too")
            fault.training = op.phase == "backward" or torch.is_grad_enabled()
            fault.caveats_without_cudnn = op.caveats_without_cudnn(call)
            weight = self.owner if isinstance(self.owner, Tensor) else None
            if self.model is not None and op.phase == "backward":  # where the stack does not show the layer
                fault.blame(self.model, self.model if weight is None else weight)
            models = [each.module for each in list(self.scope.calls.values())] if torch_private.in_backward() else []
            fault.find_layer_in(models + ([] if self.model is None else [self.model]), weight)
        return fault

    def check(self, fault: Fault) -> None:
        if self.is_checkpointed and not self._saves:
            raise NotApplicable(
                "activation checkpointing has seen the failed operation, which cannot run again by itself"
            )

    def ceiling(self, fault: Fault) -> Priority | None:
        call = thread_state.call
        return _BEFORE_THE_MODEL if fault.kind is FaultKind.MEMORY and call and call.is_repeatable() else None

    @contextlib.contextmanager
    def rerun(self, attempt: Attempt) -> Iterator[plan.Call]:
        with plan.applied(attempt.plans, self, self.call) as call:
            yield partial(self._attempt, call, attempt.plans)

    def dry_run(self, plans: Sequence[Plan[Any]]) -> bool | None:
        # Only a convolution saves the same tensors on any backend.
        return False if self.op.kind != "convolution" and self.is_checkpointed else None

    def remembered(self) -> None:
        if self.model is not None:
            warmup.note_op_plan(self.model)
        if thread_state.call is not None:
            thread_state.call.has_op_plans = True

    def _record(self) -> str | None:
        return unseen("describing a call", record.describe, self.op, self.call)

    def _stand_for(self, fault: Fault) -> None:
        """An RNN's second derivative fails in no operation. The first RNN of the second run stands for it."""
        if self.op.kind == "rnn" and self.scope.imposed and "rnn" in fault.message.lower():
            fault.operation = replace(fault.operation, call=self._record())

    def _run_with(self, plans: Sequence[Plan[Any]]) -> Any:
        try:
            if not plans:
                return self._attempt(self.call, plans)
            with plan.applied(plans, self, self.call) as call:
                return self._attempt(call, plans)
        except Exception as error:
            if (fault := self.examine(error)) is None:
                raise
        return retry.recover(fault, self)

    def _attempt(self, call: plan.Call, plans: Sequence[Plan[Any]]) -> Any:
        if not self.op.uses_cudnn and all(each.remedy != "split_batch" for each in plans):
            known_bugs.refuse_if_too_large(self.op, self.call)
        if self._check is not None and _uses_cudnn(plans):
            call = partial(self._check.run, call)
        return self._saves.attempt(call) if self._saves else call()


def _uses_cudnn(plans: Sequence[Plan[Any]]) -> bool:
    return not plans or all(each.remedy != "disable_cudnn" for each in plans)
