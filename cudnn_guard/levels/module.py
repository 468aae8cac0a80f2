"""The second level: one call of an outermost module."""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from cudnn_guard import torch_private
from cudnn_guard.allocator import fallback
from cudnn_guard.diagnosis.errors import FaultKind
from cudnn_guard.engine import cache, escalation, retry
from cudnn_guard.engine.fault import Fault, drop_tensors
from cudnn_guard.engine.in_model import run_in_model
from cudnn_guard.engine.plan import Call, Plan, Priority, applied
from cudnn_guard.engine.scope import Scope
from cudnn_guard.engine.target import Attempt, Target
from cudnn_guard.state import device_memory, graphs, tensors, trees
from cudnn_guard.state.effects.check import SideEffectCheck
from cudnn_guard.state.effects.failure_point import FailurePoint
from cudnn_guard.state.errors import NotApplicable
from cudnn_guard.state.model_call import ModelCall, Signature

_LOSS_COPIES = 2  # of the output, as a guess at what a loss needs


class ModelTarget(Target):
    """A model's forward pass."""

    rerun_action = "Ran the model's forward again"

    def __init__(self, call: ModelCall, scope: Scope) -> None:
        self.call, self.scope, self.owner = call, scope, call.module

    @property
    def shape(self) -> Signature:  # type: ignore[override]
        return self.call.signature

    def run(self) -> Any:
        try:
            if not cache.owners and not self.scope.imposed:
                return self.forward()
            return self.forward_with(cache.plans_for(self))
        except Exception as error:
            if (fault := escalation.examine(error, self.scope, self.call.inputs())) is None:
                raise
            self.call.failures = (FailurePoint(error),)
        fault.locate("forward", self.call.module, self.call.records_graph)
        self.call.note_collectives()
        return retry.recover(fault, self)

    def forward(self) -> Any:
        call = self.call
        intercepts = call.guards_ops or call.watches_ops or call.has_op_plans or self.scope.guards_all_ops
        return run_in_model(call.run, call.arguments, None, intercepts, call)

    def forward_with(self, plans: Sequence[Plan[Any]]) -> Any:
        with applied(plans, self, self.forward) as call:
            return call()

    @property
    def guards_ops(self) -> bool:
        return self.call.guards_ops or self.call.has_op_plans or self.scope.guards_all_ops

    def check(self, fault: Fault) -> None:
        self.call.check_repeatable()

    def ceiling(self, fault: Fault) -> Priority | None:
        steps = self.scope.repeatable_steps() if fault.kind is not FaultKind.CUDNN else ()
        return min((priority for step in steps if (priority := step.best_priority(fault))), default=None)

    @contextlib.contextmanager
    def rerun(self, attempt: Attempt) -> Iterator[Call]:
        attempt.check_exact()
        try:
            yield partial(self.call.run_again, partial(self.forward_with, attempt.plans))
        finally:
            self.call.note_collectives()

    def dry_run(self, plans: Sequence[Plan[Any]]) -> bool:
        """Whether forward and backward fit under the plans, tried on a copy of the arguments."""
        if not self.call.is_repeatable():
            return False
        twin = copy.copy(self.call)
        rollback = twin.check_repeatable().now(twin.arguments)
        try:
            with self.scope.changed(dry_run=True), fallback.using(fallback.Mode.GPU_ONLY):
                check = SideEffectCheck(rollback.restored())
                check.run(partial(_forward_and_backward, twin, plans, self.scope))
        except (Exception, NotApplicable) as error:
            drop_tensors(error)
            return False
        finally:
            rollback.restore()
        return True

    def models(self) -> list[Module]:
        return [self.call.module]

    def gpu(self) -> torch.device | None:
        return device_memory.gpu_for(self.call.inputs())


def _forward_and_backward(twin: ModelCall, plans: Sequence[Plan[Any]], scope: Scope) -> None:
    twin.arguments = trees.copy_tree(twin.arguments, tensors.fresh_copy)
    target = ModelTarget(twin, scope)
    with applied(plans, target, target.forward) as call:
        outputs = trees.tensors(call())
        if leaves := graphs.leaves_of(outputs):
            dry_run_backward(outputs, list(leaves.values()), _LOSS_COPIES)


def dry_run_backward(outputs: Sequence[Tensor], leaves: Sequence[Tensor], scale: float, summed: bool = False) -> None:
    """Run backward for its use of memory alone, beside stand-ins for the outputs' gradients and for sums."""
    roots = [output for output in outputs if output.requires_grad]
    sizes = [(int(root.nbytes * scale), root.device) for root in roots]
    sizes += [(leaf.nbytes, leaf.device) for leaf in leaves if summed]
    ballast = [torch.empty(size, dtype=torch.uint8, device=device) for size, device in sizes]
    with torch_private.gradient_hooks_muted(leaves):
        torch.autograd.grad(roots, leaves, [root.new_zeros(()).expand_as(root) for root in roots], allow_unused=True)
    del ballast
