"""Which guard covers the code that is running."""

from __future__ import annotations

import contextlib
import threading
import weakref
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any, Protocol

from torch.nn import Module

from cudnn_guard import torch_private
from cudnn_guard.engine.fault import Fault
from cudnn_guard.engine.in_model import run_in_model as run_in_model
from cudnn_guard.engine.in_model import thread_state as thread_state
from cudnn_guard.engine.plan import Plan, Priority
from cudnn_guard.engine.settings import DEFAULTS, Form, ReportContext, Rescuer, Settings
from cudnn_guard.reporting.incident import Incident
from cudnn_guard.state.backward_pass import BackwardPass
from cudnn_guard.state.model_call import ModelCall
from cudnn_guard.state.output_grads import PendingCalls
from cudnn_guard.state.step_record import StepRecord


class StepObserver(Protocol):
    """What follows the inside of a decorated call."""

    def see_model(self, call: ModelCall) -> None: ...
    def before_backward(self, backward: BackwardPass) -> None: ...
    def backward_failed(self, backward: BackwardPass) -> None: ...
    def after_backward(self, backward: BackwardPass) -> None: ...


class OuterStep(StepObserver, Protocol):
    """A decorated call, as the levels inside it know it."""

    record: StepRecord
    is_repeating: bool

    @property
    def looks_back(self) -> bool: ...
    @property
    def goes_on(self) -> bool: ...
    def after_model(self) -> None: ...
    def see_update(self) -> None: ...
    def best_priority(self, fault: Fault) -> Priority | None: ...


class Scope:
    """One entry into a guard, on one thread."""

    open = True
    closed = False  # whether leaving it has come to its end
    rescuers: tuple[Rescuer, ...] = ()  # those that know of this entry
    incident_lists: tuple[list[Incident], ...] = ()  # those of the `with` blocks around this point
    steps: tuple[OuterStep, ...] = ()  # the decorated calls around this point, outermost first
    in_backward = False  # whether a guarded backward pass is running
    retrying: Fault | None = None
    imposed: tuple[Plan[Any], ...] = ()  # by an outer level, on each inner target that they suit
    guards_all_ops = False  # in models that have warmed up too
    is_settled = False  # the backward pass that is running needs its operations guarded only once they fail
    checks_all_ops = False  # for non-finite values
    dry_run = False  # what runs is an experiment, whose failures are no incidents
    given_up = 0  # the id of the last error that was given up on
    model: weakref.ref[Module] | None = None  # the one that was called last

    def __init__(self, settings: Settings, site: object, form: Form, parent: Scope | None, guest: bool = False) -> None:
        self.site, self.form, self.parent = site, form, parent
        self.settings: Settings = settings if parent is None else settings.within(parent.settings)
        self.thread = threading.get_ident()
        self.in_other_thread = guest or (parent is not None and parent.thread != self.thread)  # than its parent
        self.is_outermost = parent is None or self.in_other_thread
        self.escalated: list[Fault] = []  # declined by an inner level, and on their way to an outer one
        self.calls: PendingCalls = {}
        if parent is not None:
            self.incident_lists = parent.incident_lists
        if parent is not None and not self.in_other_thread:
            self.escalated, self.calls, self.steps = parent.escalated, parent.calls, parent.steps
            self.retrying, self.imposed, self.dry_run = parent.retrying, parent.imposed, parent.dry_run
            self.guards_all_ops, self.checks_all_ops = parent.guards_all_ops, parent.checks_all_ops
            self.in_backward, self.model = parent.in_backward, parent.model

    def report_context(self) -> ReportContext:
        return ReportContext(self.settings, self.site, self.form, self.incident_lists)

    def lineage(self) -> Iterator[Scope]:
        scope: Scope | None = self
        while scope is not None:
            yield scope
            scope = scope.parent

    def parents_in_other_threads(self) -> list[Scope]:
        return [scope for scope in self.lineage() if scope.escalated is not self.escalated]

    def repeatable_steps(self) -> list[OuterStep]:
        return [step for step in self.steps if step.record.retry_blocker is None]

    def block_steps(self, reason: str) -> None:
        for step in self.steps:
            step.record.block(reason)

    def latest_model(self) -> Module | None:
        return self.model() if self.model else None

    @contextlib.contextmanager
    def changed(self, *imposed: Plan[Any], guards_all_ops: bool = False, dry_run: bool = False) -> Iterator[None]:
        before = self.imposed, self.guards_all_ops, self.dry_run
        self.imposed += imposed
        self.guards_all_ops |= guards_all_ops
        self.dry_run |= dry_run
        try:
            yield
        finally:
            self.imposed, self.guards_all_ops, self.dry_run = before

    def run_backward(self, run: Callable[[], Any]) -> Any:
        """Run a backward pass, in which autograd's threads find this guard."""
        before = self.in_backward
        try:
            self.in_backward = True
            backward_scopes.append(self)
            return run()
        finally:
            self.in_backward = before
            backward_scopes.remove(self)


class SavedScope:
    """What a graph keeps of the guard that saw its forward pass, in case its backward runs outside any."""

    __slots__ = ("_report_context", "model")

    def __init__(self, scope: Scope) -> None:
        self._report_context, self.model = scope.report_context(), scope.model

    def scope(self) -> Scope:
        scope = current()
        if scope is None:
            scope = Scope(self._report_context.settings, self._report_context.site, self._report_context.form, None)
            scope.incident_lists, scope.model = self._report_context.incident_lists, self.model
        return scope


class _Guest(threading.local):
    """The scope of a thread that has no guard of its own."""

    scope: Scope | None = None


_guest = _Guest()
innermost: ContextVar[Scope | None] = ContextVar("cudnn_guard", default=None)
open_scopes: list[Scope] = []
backward_scopes: list[Scope] = []


def own() -> Scope | None:
    """The innermost guard that this thread or task has entered."""
    scope = innermost.get()
    while scope is not None and not scope.open:
        scope = scope.parent
    return scope


def current() -> Scope | None:
    """The guard that covers this code. A thread with none of its own, such as autograd's, has the latest one."""
    if (scope := innermost.get()) is not None and not scope.open:
        scope = own()
    if scope is not None and scope.thread == threading.get_ident():
        return scope
    if torch_private.in_backward() and (latest := backward_scopes[-1:]):
        return latest[0]
    parents = [scope] if scope is not None else open_scopes[-1:]
    if not parents:
        return None
    if _guest.scope is None or _guest.scope.parent is not parents[0]:
        _guest.scope = Scope(DEFAULTS, parents[0].site, parents[0].form, parents[0], guest=True)
    return _guest.scope
