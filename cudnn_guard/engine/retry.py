"""The retry loop: the best plan that any remedy has left, again and again, until one works.

1. Exact plans go before inexact ones, and among those the cheapest goes first. A kind of plan whose failed
   attempts have taken long goes after the others. Its first does not count if it ran, since that also sets things up.
2. A plan is tried on top of those that are remembered for the target, unless it replaces them.
3. Short of memory, a level leaves out the plans that cost more than what an outer level can try, or is trying.
"""

from __future__ import annotations

import contextlib
import time
from collections.abc import Iterator
from typing import Any

from tenacity import AsyncRetrying, RetryCallState, Retrying, retry_if_result

from cudnn_guard.diagnosis.errors import FaultKind
from cudnn_guard.engine import cache, escalation, report
from cudnn_guard.engine.best_effort import best_effort, log_own_failure
from cudnn_guard.engine.fault import Fault, drop_tensors, recognise
from cudnn_guard.engine.plan import Plan, stacked
from cudnn_guard.engine.target import Attempt, Remedy, Target
from cudnn_guard.reporting.text import gist
from cudnn_guard.state import device_memory
from cudnn_guard.state.errors import NotApplicable, StateCorrupted

FAILED: Any = object()  # an attempt's result in the place of its error, whose frames tenacity would keep alive
_MAX_ATTEMPTS = 64
_PATIENCE = 1.5  # seconds

remedies: dict[str, Remedy] = {}  # by name; `cudnn_guard.remedies` has them


def recover(fault: Fault, target: Target) -> Any:
    """The result of the first plan that works; otherwise the user's error is raised again."""
    if (result := retry(fault, target)) is FAILED:
        raise escalation.escalate(fault, target.scope)
    return result


def retry(fault: Fault, target: Target) -> Any:
    """The same, but it returns `FAILED`."""
    with contextlib.closing(_Search(fault, target)) as search:
        return Retrying(**search.policy(), sleep=lambda _: None)(search.attempt) if search.begin() else FAILED


async def retry_async(fault: Fault, target: Target) -> Any:
    async def no_sleep(_: float) -> None:
        pass

    with contextlib.closing(_Search(fault, target)) as search:
        return (
            await AsyncRetrying(**search.policy(), sleep=no_sleep)(search.attempt_async) if search.begin() else FAILED
        )


def adopt(fault: Fault, target: Target) -> Plan[Any] | None:
    """Remember the best exact plan for later calls, after a fault that has stopped nothing."""
    found = (plan for plan in allowed_plans(fault, target) if plan.adoptable and not plan.caveats)
    if plan := min(found, key=lambda plan: plan.cost, default=None):
        plan.unreported = fault
        cache.remember(plan, target)
    return plan


def allowed_plans(fault: Fault, target: Target) -> Iterator[Plan[Any]]:
    """All that the remedies propose, but for those that have failed or that the options rule out."""
    settings = fault.settings  # of the innermost guard, which are the strictest
    for remedy in remedies.values():
        for plan in remedy.plans(fault, target):
            if plan in fault.attempts:
                continue
            if not settings.allows(plan.remedy) and not plan.finds_op:
                fault.refuse(f"{plan.remedy} is not among the allowed remedies")
            elif plan.caveats and settings.exact_only:
                fault.refuse(not_exact(plan, plan.caveats[0]))
            else:
                yield plan


def not_exact(plan: Plan[Any], caveat: str) -> str:
    return f"exact_only rules out {plan.remedy}: {caveat.rstrip('.')}"


class _Search:
    """The attempts for one fault at one level."""

    _plan: Plan[Any]

    def __init__(self, fault: Fault, target: Target) -> None:
        self._fault, self._target, self._scope, self._outer = fault, target, target.scope, target.scope.retrying
        self._suspended = cache.suspended(target)

    def close(self) -> None:
        vars(self).clear()  # tenacity's objects form a cycle, which would keep the batch alive

    def policy(self) -> dict[str, Any]:
        return {
            "before": self._make_room,
            "retry": retry_if_result(lambda result: result is FAILED),
            "stop": lambda state: state.attempt_number >= _MAX_ATTEMPTS or not self._choose(),
            "retry_error_callback": lambda _: FAILED,
        }

    def begin(self) -> bool:
        fault = self._fault
        if fault.unrecoverable:
            return False
        fault.attempts = [plan for plan in fault.attempts if not plan.refused]  # this level may accept them
        drop_tensors(fault.error)
        return self._choose()

    def attempt(self) -> Any:
        with self._judging() as attempt, self._target.rerun(attempt) as call:
            return call()
        return FAILED

    async def attempt_async(self) -> Any:
        with self._judging() as attempt, self._target.rerun(attempt) as call:
            return await call()
        return FAILED

    def _choose(self) -> bool:
        fault, target = self._fault, self._target
        if fault.unrecoverable:
            return False
        try:
            target.check(fault)
            resumed = (plan for plan in self._suspended if plan not in fault.attempts)
            best = next(resumed, None) or min(allowed_plans(fault, target), key=self._order, default=None)
            ceiling = target.ceiling(fault) if best and best not in self._suspended else None
        except NotApplicable as refusal:
            fault.refuse(str(refusal))
            return False
        except Exception as problem:
            log_own_failure("choosing a plan", problem)
            return False
        if fault.kind is FaultKind.MEMORY and self._outer is not None and self._outer.current is not None:
            ceiling = self._outer.current.priority
        if best is None:
            return False
        if ceiling is not None and best.priority >= ceiling:
            fault.deferred |= fault.operation.kind is not None
            return False
        self._plan = best
        return True

    def _order(self, plan: Plan[Any]) -> tuple[bool, bool, float]:
        inexact, cost = plan.priority
        return inexact, self._fault.wasted[type(plan)] > _PATIENCE, cost

    def _make_room(self, state: RetryCallState) -> None:
        fault = self._fault
        if fault.kind is FaultKind.MEMORY and fault.settings.allows("release_memory"):
            device_memory.release(collect=not fault.tried and self._outer is None)

    @contextlib.contextmanager
    def _judging(self) -> Iterator[Attempt]:
        """Swallows a failure, and reports a success."""
        fault, scope, plan = self._fault, self._scope, self._plan
        plans = stacked(cache.in_force(self._target), [plan])
        fault.cure, fault.current, scope.retrying = None, plan, fault
        start = time.monotonic()
        try:
            yield Attempt(fault, plans, self._succeed)
        except BaseException as error:
            if fault.error is None:  # declared a success earlier on
                raise
            scope.retrying = self._outer
            if isinstance(error, NotApplicable) or fault.last(type(plan)) is not None:
                fault.wasted[type(plan)] += time.monotonic() - start
            inner = [other for other in scope.escalated if other.error is error]
            scope.escalated[:] = [other for other in scope.escalated if other not in inner]
            if not self._fail(error, inner):
                raise
            drop_tensors(error)
        else:
            self._succeed()

    def _fail(self, error: BaseException, inner: list[Fault]) -> bool:
        """Note why the attempt has failed. False if the error must go on to the user."""
        fault, plan = self._fault, self._plan
        kind = inner[0].kind if inner else recognise(error, fault.operation.kind)
        fault.attempts.append(plan)
        if fault.cure is not None:
            report.report(*fault.cure)
        if isinstance(error, NotApplicable):
            plan.refused, fault.unrecoverable = True, isinstance(error, StateCorrupted)
            if str(error):
                fault.refuse(str(error))
            return True
        if not isinstance(error, Exception) or (kind is None and self._target.owns_errors()):
            fault.refuse(f"the next attempt ended in {type(error).__name__}")
            escalation.give_up(fault, self._scope)
            return False
        fault.tried += [] if plan.by_chance else [plan.remedy]
        for other in inner:
            other.error = None
            fault.deferred |= other.deferred
            fault.caveats_without_cudnn += other.caveats_without_cudnn
            if other.operation.kind and not fault.operation.kind:
                fault.operation, fault.layer, fault.location = other.operation, other.layer, other.location
            for reason in other.reasons:
                fault.refuse(reason)
        if kind is None or kind is FaultKind.DEVICE:
            plan.refused = True
            fault.refuse(f"with {plan.remedy} it failed with {gist(f'{type(error).__name__}: {error}')}")
        if kind is not None:
            fault.kind, fault.latest_text = kind, str(error)
        fault.check_device()
        return True

    def _succeed(self) -> None:
        fault, plan, outer = self._fault, self._plan, self._outer
        if fault.error is None:
            return
        fault.error, self._scope.retrying = None, outer
        best_effort("remembering a plan", self._remember)
        if any(plan is each for each in self._suspended):  # it is still needed, which is no news
            report.repeat(plan, self._scope)
            return
        if fault.cure is not None:  # the attempt has only let an inner level find the operation
            found, cure = fault.cure
            fault.operation, fault.layer, fault.location = found.operation, found.layer, found.location
            fault.tried += found.tried
            cure.caveats += plan.caveats
            plan = cure
        finding = outer is not None and outer.current is not None and outer.current.finds_op
        if outer is not None and finding and outer.cure is None and outer.kind is fault.kind and not plan.caveats:
            outer.cure = fault, plan
        elif outer is None or plan.lasting or plan.caveats:
            report.report(fault, plan)

    def _remember(self) -> None:
        self._plan.conclude(self._target)
        if self._plan.lasting:
            cache.remember(self._plan, self._target)
