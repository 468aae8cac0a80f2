"""Running one call under guard: by plan if there is one, and up the ladder if it fails."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from cudnn_guard import torch_private
from cudnn_guard.environment import health
from cudnn_guard.ops import plans
from cudnn_guard.ops.call import Call
from cudnn_guard.ops.operation import Op
from cudnn_guard.ops.saves import HeldSaves
from cudnn_guard.recovery import announcement, finite, ladder
from cudnn_guard.recovery.announcement import Outcome
from cudnn_guard.recovery.fault import Fault, Refusal
from cudnn_guard.recovery.ladder import Remedy
from cudnn_guard.recovery.scope import Scope, position

_SAFE_SCALE = 2.0**-12


@dataclass(slots=True)
class GuardedCall:
    op: Op
    call: Call
    scope: Scope
    owner: object
    model: Module | None = None  # in backward, where the stack does not show it
    saves: HeldSaves | None = None

    def run(self) -> Any:
        hooks = torch_private.saved_tensor_hooks() if self.op.phase == "forward" else None
        self.saves = HeldSaves(hooks) if hooks else None
        position.in_op = True
        try:
            result = self._run()
        finally:
            position.in_op = False
        if self.saves:
            self.saves.pass_on()
        return result

    def examine(self, error: Exception) -> Fault | None:
        op, call = self.op, self.call
        tensors = sorted(call.tensors(), key=lambda tensor: tensor is not call[op.input])
        fault = Fault.of(error, self.scope, tensors)
        if fault is not None:
            fault.operation = op.describe(call, replace(fault.operation, kind=op.kind, phase=op.phase))
            if self.model is not None:
                fault.blame(self.model, self.owner if isinstance(self.owner, Tensor) else self.model)
        return fault

    def recover(self, fault: Fault) -> Any:
        position.in_op = True
        try:
            return ladder.recover(fault, self.scope, self._remedies(fault))
        finally:
            position.in_op = False

    def _run(self) -> Any:
        op, call = self.op, self.call
        if self.scope.rnn_off and op.kind == "rnn" and op.phase == "forward":
            return self._attempt(partial(op.without_cudnn, call))
        plan = plans.find(op, call, self.owner, self.scope)
        try:
            result = self._attempt(partial(plan.run, op, call) if plan else call)
        except Exception as error:
            if (fault := self.examine(error)) is None:
                raise
        except Refusal:  # the plan does not suit this call
            return self._attempt(call)
        else:
            if plan:
                announcement.remind(plan.outcome, self.scope)
            elif op.checked and (
                self.scope.checks_all or (self.scope.settings.check_finite and op.kind == "attention")
            ):
                return self._checked(result)
            return result
        return self.recover(fault)

    def _attempt(self, run: Callable[[], Any]) -> Any:
        return self.saves.attempt(run) if self.saves else run()

    def _remedies(self, fault: Fault) -> Iterator[Remedy[Any]]:
        op = self.op
        hooked = op.phase == "forward" and torch.is_grad_enabled() and torch_private.saves_are_hooked()
        if hooked and not self.saves:
            raise Refusal("activation checkpointing has seen the failed operation, which cannot run again by itself")
        if ladder.wants_memory(fault):
            action = "Released cached memory and ran the operation again."
            yield Remedy(Outcome("release_memory", action), partial(self._attempt, self.call))
        # A recomputation must save what the forward pass saved, which only a convolution does on any backend.
        recomputing = hooked and torch_private.in_backward()
        oversized = op.pieces_needed(self.call) > 1
        if not recomputing and (oversized or fault.kind == "size"):
            yield from self._pieces(fault)
        if fault.kind == "cudnn" and (not recomputing or op.kind == "convolution"):
            yield self._without_cudnn(oversized)
        # A model's slices also free what the other layers keep for backward, so a model goes first.
        if not recomputing and "split_batch" not in fault.tried and not (position.in_model and fault.kind == "memory"):
            yield from self._pieces(fault)

    def _pieces(self, fault: Fault) -> Iterator[Remedy[Any]]:
        op, call = self.op, self.call
        length = op.length(call)
        count = max(2, op.pieces_needed(call))
        while (each := -(-length // count)) >= op.smallest_piece(self.scope.settings.min_batch) and length > 1:
            action = f"Ran the operation in {-(-length // each)} pieces along {op.axis_name}, and will from now on."
            piece = op.size(call) * each // length
            plan = plans.Plan(Outcome("split_batch", action, op.caveats(call)), piece, piece)
            yield self._remedy(plan, partial(op.in_pieces, call, count))
            # Smaller pieces cannot be told from a fault that has nothing to do with size, and take long.
            if each == 1 or (fault.kind == "cudnn" and count >= 4 * op.pieces_needed(call)):
                return
            count *= 2

    def _without_cudnn(self, oversized: bool) -> Remedy[Any]:
        op, call = self.op, self.call
        action = f"Ran this {op.kind} {op.phase} without cuDNN, and will from now on. Only this layer gets slower."
        plan = plans.Plan(Outcome("disable_cudnn", action, op.caveats(call)), op.size(call) // 2 if oversized else -1)
        return self._remedy(plan, partial(op.without_cudnn, call))

    def _remedy(self, plan: plans.Plan, run: Callable[[], Any]) -> Remedy[Any]:
        remember = partial(plans.remember, self.op, self.call, self.owner, plan)
        return Remedy(plan.outcome, partial(self._attempt, run), remember)

    def _checked(self, result: Any) -> Any:
        """Blame cuDNN for non-finite results only if another backend gives finite ones from the same inputs."""
        op, call = self.op, self.call
        if self.saves or health.is_capturing() or self._is_finite(result):
            return result
        remedy = self._without_cudnn(oversized=False)
        try:
            if not remedy.outcome.is_allowed(self.scope.settings) or self._overflowed():
                return result
            other = op.without_cudnn(call)
        except (RuntimeError, Refusal):
            return result
        if not self._is_finite(other) or (fault := self.examine(RuntimeError(finite.MESSAGE))) is None:
            return result
        return ladder.recover(fault, self.scope, [replace(remedy, run=lambda: other)])

    def _overflowed(self) -> bool:
        """A scaled loss overflows float16 as a matter of course, and a smaller gradient then passes."""
        name = self.op.gradient
        if name is None or self.call[name] is None or self.call[name].dtype != torch.float16:
            return False
        return self._is_finite(self.call.but(**{name: self.call[name] * _SAFE_SCALE})())

    def _is_finite(self, result: Any) -> bool:
        return finite.all_finite(result if isinstance(result, Tensor) else result[: self.op.checked])
