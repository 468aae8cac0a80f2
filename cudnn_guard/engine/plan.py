"""What a remedy proposes."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, Generic, TypeVar

from cudnn_guard.engine.settings import Settings
from cudnn_guard.reporting.incident import Incident
from cudnn_guard.state.weak import WeakIdDict

TargetT = TypeVar("TargetT")
Call = Callable[[], Any]
Priority = tuple[bool, float]  # whether a plan is inexact, and its cost: the lowest goes first


@dataclass(kw_only=True)
class Plan(Generic[TargetT]):
    """One way of running a target, for the retry and for every later call.

    A subclass is a dataclass whose own fields say which way: a plan that equals a failed one is not tried.
    """

    remedy: ClassVar[str]  # the public name, as in `remedies=`
    lasting: ClassVar[bool] = True  # whether it is remembered
    saves_memory: ClassVar[bool] = False  # then a cheaper plan is also tried as soon as the GPU has more room
    by_shape: ClassVar[bool] = False  # whether it is remembered for one shape of input, and `resized` for others
    per_model: ClassVar[bool] = False  # a step hands it to each of its model calls
    watches_step: ClassVar[bool] = False  # and for the retry, it goes around that step as well
    adoptable: ClassVar[bool] = False  # it may be remembered untried, after an overflow, and calls `report.first_use`
    covers_backward: ClassVar[bool] = False  # whether `context` also goes around the model's backward pass

    cost: float = field(default=1.0, compare=False)  # the expected time, relative to the plain call
    action: str = field(default="", compare=False)  # what the report says was done
    caveats: list[str] = field(default_factory=list, compare=False)  # how the result differs from a clean run's
    may_be_inexact: bool = field(default=False, compare=False)  # where the caveats show only as it runs
    by_chance: bool = field(default=False, compare=False)  # its success says nothing about the cause
    finds_op: bool = field(default=False, compare=False)  # it only lets an inner level find the operation
    refused: bool = field(default=False, compare=False, init=False)  # it ended otherwise than with a fault
    unreported: Any = field(default=None, compare=False, init=False)  # the fault that it was adopted for
    incident: Incident | None = field(default=None, compare=False, init=False)
    reported_to: WeakIdDict[bool] = field(default_factory=WeakIdDict, compare=False, init=False)  # guards' sites

    def context(self, target: TargetT) -> contextlib.AbstractContextManager[object]:
        """Goes around the call."""
        return contextlib.nullcontext()

    def backward_context(self, target: TargetT) -> contextlib.AbstractContextManager[object]:
        """Goes around a model's backward pass."""
        return self.context(target) if self.covers_backward else contextlib.nullcontext()

    def wrap(self, call: Call, target: TargetT) -> Call:
        """What runs in the place of the call."""
        return call

    def suits(self, target: object) -> bool:
        """Whether a remembered plan applies to this later call."""
        return True

    def resized(self, growth: float) -> Plan[TargetT] | None:
        """The plan for inputs of so many times the size that this one was found for, if they should have one."""
        return None

    def relaxed(self, target: TargetT) -> Iterable[Plan[TargetT] | None]:
        """The cheaper plans to try later, the cheapest first. None is the plain call."""
        return [None]

    def is_needed(self, target: TargetT) -> bool:
        """Whether it is still needed, as far as it has seen for itself."""
        return True

    def replaces(self, other: Plan[TargetT]) -> bool:
        """Whether it takes the other's place. Otherwise the two stack."""
        return type(other) is type(self)

    def conclude(self, target: TargetT) -> None:
        """Called when the retry has succeeded, before the report."""

    @property
    def priority(self) -> Priority:
        return self.may_be_inexact or bool(self.caveats), self.cost

    def is_allowed(self, settings: Settings) -> bool:
        return settings.allows(self.remedy) and not (self.caveats and settings.exact_only)


def stacked(plans: Iterable[Plan[TargetT]], more: Iterable[Plan[TargetT]]) -> list[Plan[TargetT]]:
    result = list(plans)
    for plan in more:
        result = [*(other for other in result if not plan.replaces(other)), plan]
    return result


@contextlib.contextmanager
def applied(plans: Sequence[Plan[TargetT]], target: TargetT, call: Call) -> Iterator[Call]:
    """Gives the call as the plans want it to be made."""
    with contextlib.ExitStack() as stack:
        for plan in plans:
            stack.enter_context(plan.context(target))
            call = plan.wrap(call, target)
        yield call


@contextlib.contextmanager
def applied_to_backward(plans: Sequence[Plan[TargetT]], target: TargetT) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for plan in plans:
            stack.enter_context(plan.backward_context(target))
        yield
