"""What the engine asks of a level, and of a remedy."""

from __future__ import annotations

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch.nn import Module

from cudnn_guard.engine.fault import Fault
from cudnn_guard.engine.plan import Call, Plan, Priority
from cudnn_guard.engine.scope import Scope
from cudnn_guard.state.errors import NotApplicable

Address = tuple[object, Hashable]  # in the plan cache: the owner, and a key


@dataclass
class Attempt:
    """One try at running a target again."""

    fault: Fault
    plans: Sequence[Plan[Any]]  # the remembered ones, and last the one that is being tried
    succeed: Callable[[], None]  # declares the success before the call has returned

    def check_exact(self) -> None:
        """Raise `NotApplicable` if the user's code would run again with another result, other than in micro-batches."""
        plan = self.plans[-1]
        if plan.caveats and not plan.may_be_inexact:
            raise NotApplicable(f"a second run would not be exact: {plan.caveats[0].rstrip('.')}")


class Target(ABC):
    """An operation, a model call, a backward pass or a step: something that can roll back and run again."""

    scope: Scope
    owner: object  # its plans last as long as this does: a weight, a model or a function
    key: Hashable = None  # tells its plans from others of the same owner
    shape: Hashable = None  # of its inputs
    rerun_action: str  # such as "Ran the model's forward again"

    @abstractmethod
    def rerun(self, attempt: Attempt) -> contextlib.AbstractContextManager[Call]:
        """Roll back, and give the call with the attempt's plans applied."""

    def check(self, fault: Fault) -> None:  # noqa: B027
        """Raise `NotApplicable` if it cannot be run again in any way."""

    def ceiling(self, fault: Fault) -> Priority | None:
        """The priority from which plans are left out, since an outer level has a better one."""
        return None

    def dry_run(self, plans: Sequence[Plan[Any]]) -> bool | None:
        """Whether the plans would do, found out without a trace. None where only the real call can tell."""
        return None

    def addresses(self, plan: Plan[Any]) -> list[Address]:
        """Where the plan is remembered."""
        return [(self.owner, (self.key, self.shape if plan.by_shape else None))]

    def remembered(self) -> None:  # noqa: B027
        """Called when a plan has been remembered for it."""

    def owns_errors(self) -> bool:
        """Whether an unrelated error at this point of a second run is the user's own, not the retry's."""
        return False

    def models(self) -> list[Module]:
        return []

    def gpu(self) -> torch.device | None:
        return None


class Remedy(Protocol):
    """A module of `cudnn_guard.remedies`."""

    def plans(self, fault: Fault, target: Target) -> Iterable[Plan[Any]]:
        """What is worth trying now. It is asked anew after each attempt, and `fault.attempts` has those that failed."""
