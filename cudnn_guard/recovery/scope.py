"""Which guard covers the code that is running, and where in a model that code is."""

from __future__ import annotations

import contextlib
import threading
import weakref
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

from torch import is_grad_enabled
from torch.nn import Module
from torch.optim import Optimizer

from cudnn_guard import torch_private
from cudnn_guard.reporting.incident import REMEDIES, Incident

if TYPE_CHECKING:
    from cudnn_guard.recovery.fault import Fault
    from cudnn_guard.recovery.ranks import Ddp

ModuleHandler = Callable[[Module, Callable[..., Any], tuple[Any, ...], dict[str, Any]], Any]


class Rescuer(Protocol):
    def enter(self, decorated: bool) -> None: ...
    def leave(self, decorated: bool, completed: bool) -> None: ...
    def before_forward(self, module: Module) -> None: ...
    def after_optimizer_step(self, optimizer: Optimizer) -> None: ...
    def give_up(self, fault: str) -> list[str]: ...


@dataclass(frozen=True)
class Settings:
    remedies: frozenset[str] = frozenset(REMEDIES)
    exact_only: bool = False
    min_batch: int = 1
    check_finite: bool = False
    on_incident: tuple[Callable[[Incident], object], ...] = ()
    report_dirs: tuple[Path, ...] = ()
    rescuers: tuple[Rescuer, ...] = ()

    def within(self, outer: Settings) -> Settings:
        """Nested guards obey the stricter limits, and report to all."""
        if outer is DEFAULTS or outer is self:
            return self
        return replace(
            self,
            remedies=self.remedies & outer.remedies,
            exact_only=self.exact_only or outer.exact_only,
            min_batch=max(self.min_batch, outer.min_batch),
            check_finite=self.check_finite or outer.check_finite,
            on_incident=(*self.on_incident, *(call for call in outer.on_incident if call not in self.on_incident)),
            report_dirs=tuple(dict.fromkeys((*self.report_dirs, *outer.report_dirs))),
            rescuers=tuple(dict.fromkeys((*self.rescuers, *outer.rescuers))),
        )


DEFAULTS = Settings()


class Scope:
    """One entry into a guard, on one thread."""

    open = True
    heard_by: tuple[list[Incident], ...] = ()  # the `incidents` of the `with` blocks around this point
    steps: tuple[Any, ...] = ()  # the decorated calls around this point, outermost first
    backward = False  # whether a guarded backward pass is running
    retrying: Fault | None = None
    careful = False  # shield every operation, to find the one that failed
    probing = False  # what runs is an experiment, whose failures are no incidents
    rnn_off = False
    slicer: Any = None  # slices every model, while a step looks for the number of slices
    checks_all = False  # look for non-finite values after every operation
    settled = 0  # the id of the last error that was given up on
    model: weakref.ref[Module] | None = None  # the one that was called last

    def __init__(self, settings: Settings, site: object, parent: Scope | None, guest: bool = False) -> None:
        self.site = site  # the function or the code that the guard is on; it owns what no model does
        self.parent = parent
        self.settings: Settings = settings if parent is None else settings.within(parent.settings)
        self.thread = threading.get_ident()
        self.pending: list[Fault] = []  # declined by an inner place, and on their way to an outer one
        self.calls: dict[Any, Any] = {}  # the model calls that await their backward pass
        self.is_guest = guest or (parent is not None and parent.thread != self.thread)
        self.is_outermost = parent is None or self.is_guest
        if parent is not None:
            self.heard_by = parent.heard_by
        if parent is not None and not self.is_guest:
            self.pending, self.calls, self.steps = parent.pending, parent.calls, parent.steps
            self.retrying, self.careful, self.checks_all = parent.retrying, parent.careful, parent.checks_all
            self.backward, self.model, self.rnn_off = parent.backward, parent.model, parent.rnn_off
            self.slicer, self.probing = parent.slicer, parent.probing

    def lineage(self) -> Iterator[Scope]:
        scope: Scope | None = self
        while scope is not None:
            yield scope
            scope = scope.parent

    @contextlib.contextmanager
    def experiment(self) -> Iterator[None]:
        before, self.probing = self.probing, True
        try:
            yield
        finally:
            self.probing = before

    @contextlib.contextmanager
    def running_backward(self) -> Iterator[None]:
        """Autograd's threads find the guard here."""
        before, self.backward = self.backward, True
        in_backward_scopes.append(self)
        try:
            yield
        finally:
            in_backward_scopes.remove(self)
            self.backward = before

    def hosts(self) -> list[Scope]:
        """The guards of other threads that this one is inside."""
        return [scope for scope in self.lineage() if scope.pending is not self.pending]

    def latest_model(self) -> Module | None:
        return self.model() if self.model else None

    def owner(self) -> object:
        model = self.latest_model()
        return self.site if model is None else model


class Echo:
    """What a graph keeps of the guard that saw its forward pass, in case its backward runs outside any."""

    __slots__ = ("_heard_by", "_settings", "model", "site")

    def __init__(self, scope: Scope) -> None:
        self._settings, self.site, self._heard_by, self.model = scope.settings, scope.site, scope.heard_by, scope.model

    def scope(self) -> Scope:
        scope = current()
        if scope is None:
            scope = Scope(self._settings, self.site, None)
            scope.heard_by, scope.model = self._heard_by, self.model
        return scope


class Position(threading.local):
    on_module: ModuleHandler | None = None  # gets the next module call; the default is set on the class
    in_model: Any = None  # the `ModelCall` that is running, or True where there is none to speak of
    ddp: Ddp | None = None  # the DistributedDataParallel whose forward is running
    in_op = False  # the calls that a remedy makes are not guarded again
    guest: Scope | None = None


@dataclass(slots=True)
class Passage:
    """What each layer inside a model has to ask. A context variable answers faster than `position` would."""

    quiet: bool = False  # this model has passed backward before, so its operations need no shields
    unwatched: bool = False  # no handler wants the module calls
    records: bool = True  # whether gradients were on when the model was called

    def close(self) -> None:
        """A task that was started inside the model has a copy of the context, and outlives the call."""
        self.quiet = self.unwatched = False


position = Position()
passage: ContextVar[Passage] = ContextVar("cudnn_guard.passage", default=Passage())  # noqa: B039
innermost: ContextVar[Scope | None] = ContextVar("cudnn_guard", default=None)
open_scopes: list[Scope] = []
in_backward_scopes: list[Scope] = []


def own() -> Scope | None:
    """The innermost guard that this thread or task has entered."""
    scope = innermost.get()
    while scope is not None and not scope.open:
        scope = scope.parent
    return scope


def current() -> Scope | None:
    """A thread with no guard of its own, such as autograd's or DataParallel's, is covered by the latest one."""
    scope = own()
    if scope is not None and scope.thread == threading.get_ident():
        return scope
    hosts = in_backward_scopes[-1:] if torch_private.in_backward() else None
    if hosts:
        return hosts[0]
    hosts = [scope] if scope is not None else open_scopes[-1:]
    if not hosts:
        return None
    if position.guest is None or position.guest.parent is not hosts[0]:
        position.guest = Scope(DEFAULTS, hosts[0].site, hosts[0], guest=True)
    return position.guest


def is_quiet() -> bool:
    return passage.get().quiet


class inside_model:
    """Module calls go to `on_module`, or by default straight to their modules."""

    __slots__ = ("_before", "_call", "_on_module", "_passage", "_token")

    def __init__(self, quiet: bool, on_module: ModuleHandler | None = None, call: object = None) -> None:
        self._on_module, self._call = on_module, call
        self._passage = Passage(quiet, on_module is None, is_grad_enabled())

    def __enter__(self) -> None:
        self._before = position.on_module, position.in_model
        position.on_module, position.in_model = self._on_module, self._call or position.in_model or True
        self._token = passage.set(self._passage)

    def __exit__(self, *_: object) -> None:
        self._passage.close()
        position.on_module, position.in_model = self._before
        passage.reset(self._token)
