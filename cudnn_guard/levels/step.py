"""The outermost level: one call of a decorated function."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any

import torch
from torch.nn import Module

from cudnn_guard.checks import finite
from cudnn_guard.checks.finite import NonFinite
from cudnn_guard.diagnosis.errors import FaultKind
from cudnn_guard.engine import cache, escalation, retry
from cudnn_guard.engine.fault import Fault, WrongValues
from cudnn_guard.engine.plan import Call, Plan, Priority, applied
from cudnn_guard.engine.scope import Scope, StepObserver
from cudnn_guard.engine.settings import SplitOptions
from cudnn_guard.engine.target import Address, Attempt, Target
from cudnn_guard.levels.finite_step import diverging, stop_if_not_finite
from cudnn_guard.state import device_memory, trees
from cudnn_guard.state.backward_pass import BackwardPass
from cudnn_guard.state.effects.check import SideEffectCheck
from cudnn_guard.state.effects.failure_point import FailurePoint
from cudnn_guard.state.errors import NotApplicable, Rehearsed, SideEffect
from cudnn_guard.state.history import QUIET_CALLS, is_due
from cudnn_guard.state.model_call import ModelCall, Signature, current_modes, signature
from cudnn_guard.state.step_record import StepRecord
from cudnn_guard.state.trees import Arguments
from cudnn_guard.state.user_state import Stateful

UPDATE_INSIDE = (
    "A function with `accumulate=` may be called once for each micro-batch, so it must not update weights. "
    "Move the optimizer's step out of it, or leave `accumulate=` out."
)


@dataclass
class StepHistory:
    """What is known of a decorated function from its options and its earlier calls."""

    state: Sequence[Stateful]
    split_options: SplitOptions | None
    is_async: bool
    calls: int = 0
    draws: bool = False  # it trains, or draws from a global generator
    python_random: bool = False  # it draws from Python's or NumPy's global generator
    goes_on: bool = True  # it runs a model or a backward pass after its first backward pass
    unsplittable: dict[Signature, bool] = field(default_factory=dict)  # the calls whose micro-batches went wrong
    finite: finite.StepCheck = field(default_factory=finite.StepCheck)


class StepTarget(Target):
    """One call of a decorated function, with its second calls."""

    rerun_action = "Called the function again"
    is_repeating = False
    _attempt: Attempt | None = None
    _check: SideEffectCheck | None = None
    _failures: tuple[FailurePoint, ...] = ()  # how far its failed calls have come
    _progress = 0  # starts and ends of model calls and backward passes
    _checks_gradients = False
    _model_calls: list[tuple[Module, Signature]]  # of a second call

    def __init__(self, scope: Scope, function: Callable[..., Any], arguments: Arguments, history: StepHistory) -> None:
        self.scope, self.owner, self.history = scope, scope.site, history
        self.function, self.arguments = function, arguments
        history.calls += 1
        self.record = StepRecord(arguments, history.state, history.goes_on)
        self._is_examined = is_due(history.calls)
        if history.draws or self._is_examined or history.calls < QUIET_CALLS:
            self.record.save_generators(history.python_random or self._is_examined)
        self.observer: StepObserver = self.record  # a plan may put its own in its place
        self._outer = scope.steps
        if self._outer and any(outer.is_repeating for outer in self._outer):
            self.record.block("an outer guarded function is being called again")
        scope.steps = (*self._outer, self)

    @cached_property
    def shape(self) -> Signature:  # type: ignore[override]
        return signature(trees.argument_tensors(*self.arguments), current_modes(training=True))

    @property
    def goes_on(self) -> bool:
        return self.history.goes_on

    @property
    def looks_back(self) -> bool:
        """Whether it may have to take back a backward pass that has ended."""
        return self.goes_on or self.history.split_options is not None or self.scope.settings.check_finite

    # Calling it

    def call(self) -> Any:
        return self.function(*self.arguments[0], **self.arguments[1])

    def run(self) -> Any:
        try:
            if id(self.owner) not in cache.owners:
                return self._finish(self.function(*self.arguments[0], **self.arguments[1]))
            with self._with_its_plans() as call:
                return self._finish(call())
        except (Exception, NonFinite) as error:
            if (fault := self._examine(error)) is None:
                raise
        if (result := retry.retry(fault, self)) is not retry.FAILED:
            return result
        with self._last_call(fault) as call:
            return call()

    async def run_async(self) -> Any:
        try:
            with self._with_its_plans() as call:
                return self._finish(await call())
        except (Exception, NonFinite) as error:
            if (fault := self._examine(error)) is None:
                raise
        if (result := await retry.retry_async(fault, self)) is not retry.FAILED:
            return result
        with self._last_call(fault) as call:
            return await call()

    def _with_its_plans(self) -> contextlib.AbstractContextManager[Call]:
        return applied(cache.plans_for(self), self, self.call)

    def _finish(self, result: Any) -> Any:
        """The function has returned."""
        record, options = self.record, self.history.split_options
        if self.scope.settings.check_finite and not record.gradients:
            stop_if_not_finite(trees.tensors(result), self, self.history.finite, self.scope)
        if options is not None and options.accumulate and record.has_updated():  # hand-written SGD fires no hook
            raise RuntimeError(UPDATE_INSIDE)
        if self._is_examined and record.random is not None:
            self.history.python_random |= record.random.python_has_moved()
            self.history.draws |= self.history.python_random or not record.random.is_current()
        self.history.goes_on = record.went_on
        return result

    def _examine(self, error: BaseException) -> Fault | None:
        self._failures = (FailurePoint(error, self._progress),)
        if isinstance(error, NonFinite):
            if error.args[0] is not self:
                return None
            error = WrongValues(finite.MESSAGE).with_traceback(error.__traceback__)
        fault = escalation.examine(error, self.scope, trees.argument_tensors(*self.arguments))
        if fault is not None and fault.model is None and (models := self.models()):
            fault.blame(models[-1], models[-1])
        if fault is not None and self.record.model_calls > 1:  # what did not help one model may help all together
            fault.attempts = [plan for plan in fault.attempts if not plan.per_model]
        return fault

    @contextlib.contextmanager
    def _last_call(self, fault: Fault) -> Iterator[Call]:
        """Raise the user's error; or give one more call, since non-finite values that no plan cures are no fault."""
        if not fault.silent or fault.unrecoverable or any(plan.refused for plan in fault.attempts):
            self.scope.steps = self._outer
            raise escalation.escalate(fault, self.scope)
        with diverging(self.history.finite), self._repeating(), self._with_its_plans() as call:
            yield partial(self._run_checked_async if self.history.is_async else self._run_checked, call)

    # What the engine asks

    def check(self, fault: Fault | None = None) -> None:
        self.record.check()

    def best_priority(self, fault: Fault) -> Priority | None:
        """The best priority among the plans that only a step has."""
        if self.history.split_options is None or (self.is_repeating and self.observer is self.record):
            return None
        plans = (plan for plan in retry.allowed_plans(fault, self) if plan.by_shape and not plan.per_model)
        return min((plan.priority for plan in plans), default=None)

    @contextlib.contextmanager
    def rerun(self, attempt: Attempt) -> Iterator[Call]:
        attempt.check_exact()
        scope, replayed = self.scope, attempt.fault.replayed
        try:
            with self._repeating():
                attempt.fault.replayed, self._attempt = True, attempt
                scope.checks_all_ops = attempt.fault.silent and attempt.plans[-1].finds_op
                own = [plan for plan in attempt.plans if plan.watches_step or not plan.per_model]
                with scope.changed(*(p for p in attempt.plans if p.per_model)), applied(own, self, self.call) as call:
                    yield partial(self._run_checked_async if self.history.is_async else self._run_checked, call)
        except NonFinite:
            raise WrongValues(finite.MESSAGE) from None
        except NotApplicable:
            attempt.fault.replayed = replayed  # it was stopped before it did anything twice
            raise
        finally:
            self._attempt, scope.checks_all_ops = None, False

    def addresses(self, plan: Plan[Any]) -> list[Address]:
        if not plan.per_model:
            return super().addresses(plan)
        found = {(id(module), shape if plan.by_shape else None): module for module, shape in self._model_calls}
        return [(module, (None, shape)) for (_, shape), module in found.items()]

    def owns_errors(self) -> bool:
        return self.record.has_caught_up

    def models(self) -> list[Module]:
        return self.record.models()

    def gpu(self) -> torch.device | None:
        return device_memory.gpu_for(trees.argument_tensors(*self.arguments))

    # What the guard sees inside the call

    def see_model(self, call: ModelCall) -> None:
        if self._attempt is not None:
            self._model_calls.append((call.module, call.signature))
            if self._attempt.fault.kind is FaultKind.MEMORY:
                self.record.gradients.let_go()
        self._advance(by_model=True)
        if self._check is not None and (restored := self.record.restored_models.pop(id(call.module), None)):
            self._check.allow(restored)
        self.observer.see_model(call)

    def after_model(self) -> None:
        self._advance(by_model=True)

    def before_backward(self, backward: BackwardPass) -> None:
        self.history.draws = True
        self._advance()
        # A GradScaler skips the update, and overflows as a matter of course.
        self._checks_gradients = self.scope.settings.check_finite and not backward.has_scaled_loss()
        self.record.copies_gradients = self._checks_gradients
        self.observer.before_backward(backward)

    def backward_failed(self, backward: BackwardPass) -> None:
        self.observer.backward_failed(backward)

    def after_backward(self, backward: BackwardPass) -> None:
        if self._checks_gradients and self.observer is self.record:
            grads = [leaf.grad for leaf in backward.tracker.leaves if leaf.grad is not None]
            stop_if_not_finite(grads, self, self.history.finite, self.scope, backward)
        self._advance()
        self.observer.after_backward(backward)

    def see_update(self) -> None:
        if self.history.split_options is not None and self.history.split_options.accumulate:
            raise RuntimeError(UPDATE_INSIDE)
        if self._check is not None:
            self._check.release("makes an update")
        if self._attempt is not None:  # the function may be a whole epoch, which must not count as one long retry
            self._attempt.succeed()
            self.scope.imposed, self.scope.guards_all_ops, self.scope.checks_all_ops = (), False, False
            self._attempt, self.is_repeating = None, False
        self.record.block("it has made an update")

    # Calling it again

    @contextlib.contextmanager
    def _repeating(self) -> Iterator[None]:
        """Roll back, and prepare the check. A call that fails beyond the earlier ones is the one to get past next."""
        try:
            with self.record.rolled_back() as restored:
                self.is_repeating, self._model_calls, self._progress = True, [], 0
                for outer in self._outer:
                    outer.record.block("a guarded function inside it has been called again")
                self._check = check = SideEffectCheck(restored, self._failures)
                try:
                    yield
                except BaseException as error:
                    self._failures += (FailurePoint(error, self._progress),) if check.has_ended else ()
                    raise
        except SideEffect as refusal:
            self.record.block(str(refusal))
            self.record.check()
        finally:
            self._check = None

    def _run_checked(self, call: Call) -> Any:
        assert self._check is not None
        with contextlib.suppress(Rehearsed):
            return self._finish(self._check.run(call))
        self._end_rehearsal()
        return self._finish(call())

    async def _run_checked_async(self, call: Call) -> Any:
        assert self._check is not None
        with contextlib.suppress(Rehearsed):
            return self._finish(await self._check.run_async(call()))
        self._end_rehearsal()
        return self._finish(await call())

    def _end_rehearsal(self) -> None:
        self._check, self._model_calls, self._progress = None, [], 0
        self.record.roll_back()

    def _advance(self, by_model: bool = False) -> None:
        """Count one step of progress. Micro-batches have a stricter check of their own, so theirs do not count."""
        check = self._check
        if self.observer is self.record and not (by_model and check is not None and check.is_in_compiled_code()):
            self._progress += 1
            if check is not None:
                check.advance()
