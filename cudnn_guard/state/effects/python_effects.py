"""The tracer that turns each instruction into its effects, before the instruction runs."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Iterator
from contextvars import ContextVar
from functools import partial
from types import CodeType, FrameType, FunctionType, MethodType
from typing import Any, Protocol

from torch import Tensor

from cudnn_guard.state.effects import branches, calls, instructions, known, raisers
from cudnn_guard.state.effects.bytecode import UNKNOWN, Expr, Site
from cudnn_guard.state.effects.calls import Effect
from cudnn_guard.state.effects.known import Role
from cudnn_guard.state.effects.operands import FROM_TENSOR, MISSING, Operands
from cudnn_guard.state.effects.path import Path
from cudnn_guard.state.effects.tracer import FrameTracer, Tracer, hide_from_dynamo

CLOSURES: Any = object()  # stands for the cells of all closures, which a frame does not show


class Judge(Protocol):
    """What decides on the effects."""

    open_contexts: int

    @property
    def wants_reads(self) -> bool: ...
    @property
    def is_active(self) -> bool: ...
    def see_effect(self, effect: Effect, frame: FrameType, origin: set[str]) -> None: ...
    def see_read(self, holder: Any, key: Any, frame: FrameType) -> None: ...
    def see_display(self, value: Any) -> None: ...
    def see_own_failure(self, problem: Exception) -> None: ...


class PythonEffects(Tracer):
    """A tracer that tells a judge what Python code is about to change. `path` gets all that has run."""

    def __init__(self, judge: Judge, path: Path) -> None:
        super().__init__()
        self._judge, self._path = judge, path
        self._own_cells: set[tuple[int, str]] = set()  # of the closures whose enclosing function has been traced
        self._owners: dict[int, Any] = {}  # of a `__dict__`, which Python may make anew for an old object

    def trace_frame(self, frame: FrameType, role: Role) -> FrameTracer | None:
        judge, code = self._judge, frame.f_code
        if not judge.is_active:
            return None
        if role is Role.EFFECT:
            try:
                self._see_forbidden(frame)
            except BaseException:
                self.stay_on(frame, None)
                raise
            return None
        if isinstance(frame.f_trace, _FrameEffects):  # a generator resumes
            instructions.report(frame, frame.f_trace)
            return frame.f_trace
        try:
            self._own_cells.update((id(inner), name) for name in code.co_cellvars for inner in _nested(code))
            tracer = _FrameEffects(self, frame, role)
        except Exception as problem:
            judge.see_own_failure(problem)
            return None
        instructions.report(frame, tracer)
        return tracer

    def profile(self, frame: FrameType, event: str, value: Any) -> None:
        caller = frame.f_back if event == "return" else frame if event == "c_call" else None
        if caller is not None and type(tracer := caller.f_trace) is _FrameEffects:
            tracer(caller, "c_call" if event == "c_call" else "result", value)

    def _see_forbidden(self, frame: FrameType) -> None:
        caller, name = frame.f_back, frame.f_code.co_name
        if name == "start" and caller and str(caller.f_globals.get("__name__")).startswith("torch.nn.parallel."):
            thread = frame.f_locals["self"]  # DataParallel runs a replica in it
            thread.run = partial(self._run_in_thread, thread.run)
        elif caller is not None and (caller.f_trace is not None or known.role_of(caller) is not Role.STANDARD):
            home = str(frame.f_globals.get("__name__")).partition(".")[0]
            owner = frame.f_locals.get("self")
            target = owner if isinstance(owner, Tensor) else calls.OUTSIDE
            self._judge.see_effect(Effect(f"calls `{name}` of {home}", target), caller, set())

    def _run_in_thread(self, run: Any) -> None:
        with self.running():
            run()


class _FrameEffects:
    """The trace function of one frame."""

    def __init__(self, tracer: PythonEffects, frame: FrameType, role: Role) -> None:
        code, caller = frame.f_code, frame.f_back
        self._tracer, self._judge, self._is_own = tracer, tracer._judge, role is Role.OWN
        self._operands, self._steps = Operands(frame), tracer._path.steps_of(frame, role)
        self._sites, self._counters = self._operands.listing.sites, raisers.counters_of(code)
        self._tested: set[int] = set()
        self._judged = -1  # the offset of the latest call whose callee could be found
        by_contextlib = caller is not None and caller.f_globals.get("__name__") == "contextlib"
        enters = code.co_name == "__enter__" or (by_contextlib and caller and caller.f_code.co_name == "__enter__")
        self._judge.open_contexts += bool(self._is_own and enters)

    def __call__(self, frame: FrameType, event: str, value: Any) -> _FrameEffects:
        try:
            if event == "opcode":
                self._steps.add(offset := frame.f_lasti)
                if (site := self._sites.get(offset)) is not None and self._judge.is_active:
                    self._see(site, offset, frame)
            elif event == "result":
                self._operands.note_return(frame, value)
                if calls.is_iterator(value) and self._operands.listing.start_of(frame.f_lasti) in self._sites:
                    self._report(Effect("takes from an iterator", value), frame, UNKNOWN)
            elif event == "c_call" and self._judge.is_active:
                self._see_builtin(value, frame)
            elif event == "return" and self._is_own:
                caller = frame.f_back.f_code.co_name if frame.f_back else ""
                self._judge.open_contexts -= frame.f_code.co_name == "__exit__" or (
                    caller == "__exit__" and bool(frame.f_code.co_flags & inspect.CO_GENERATOR)
                )
            elif event == "exception" and sys.getprofile() is None and self._judge.is_active:
                sys.setprofile(self._tracer.profile)  # an error from it has ended it
        except Exception as problem:
            self._judge.see_own_failure(problem)
        except BaseException:
            if event == "opcode":
                self._tracer.stay_on(frame, self)
            raise
        return self

    def _see(self, site: Site, offset: int, frame: FrameType) -> None:
        kind, subject = site.kind, site.subject
        if kind == "load":
            self._see_load(subject, frame)
            return
        if kind == "call":
            self._see_call(site, offset, frame)
        elif kind in ("store", "delete"):
            self._see_store(site, frame, overwrites=kind == "store")
        elif kind == "update":
            self._see_use(site.arguments[0], frame)
            target = self._operands.value(subject, frame)
            if isinstance(target, known.CONTAINERS) or calls.is_array(target):
                self._report(Effect(f"changes {_quoted(subject)}", target), frame, subject)
            return  # its operand is needed again, for the assignment
        elif kind == "use":
            self._see_use(subject, frame)
        elif self._is_own and offset not in self._tested:
            self._tested.add(offset)
            self._see_test(offset, frame)
        self._operands.release(subject)

    def _see_load(self, loaded: Expr, frame: FrameType) -> None:
        if loaded.name == "__dict__":
            self._note_owner(loaded.parts[0], frame)
        if self._judge.wants_reads or loaded.name in known.MODES:
            self._judge.see_read(*self._location(loaded, frame), frame)

    def _see_store(self, site: Site, frame: FrameType, overwrites: bool) -> None:
        target = site.subject
        holder, key = self._location(target, frame)
        if target.kind == "cell":
            code = frame.f_code
            if key in code.co_cellvars or (id(code), key) in self._tracer._own_cells:
                return
        elif target.kind == "item" and (holder is FROM_TENSOR or isinstance(holder, Tensor)):
            return
        if target.text not in self._counters:
            effect = Effect(f"changes {_quoted(target)}", holder, key if overwrites else MISSING)
            self._report(effect, frame, target.parts[0] if target.parts else UNKNOWN)

    def _see_call(self, site: Site, offset: int, frame: FrameType) -> None:
        value, subject = self._operands.value, branches.subject_of(site)
        callee = value(site.subject, frame)
        if subject.text in self._counters:
            self._judged = offset
            return
        is_traced = _is_traced(callee)
        arguments = [self._see_use(each, frame, reads=not is_traced) for each in site.arguments]
        self._judged = -1 if callee is MISSING or callee is FROM_TENSOR else offset
        effects = list(calls.of_call(callee, arguments, site.keywords))
        if not is_traced:
            effects += [effect for argument in arguments for effect in calls.of_callback(argument)]
        if callee is vars and arguments:
            self._note_owner(site.arguments[0], frame)
            self._judge.see_read(arguments[0], "__dict__", frame)
        elif callee is next and arguments[:1] == [MISSING] and site.arguments[0].kind not in ("call", "computed"):
            effects.append(Effect("takes from an iterator"))
        if self._judge.wants_reads and site.subject.kind == "attr":
            self._judge.see_read(value(subject, frame), MISSING, frame)
        if self._judge.wants_reads and (callee is getattr or callee is hasattr) and arguments[1:]:
            self._judge.see_read(arguments[0], arguments[1], frame)
        for effect in effects:
            given = [each for each, found in zip(site.arguments, arguments, strict=True) if found is effect.target]
            self._report(effect, frame, given[0] if given else subject)

    def _see_builtin(self, function: Any, frame: FrameType) -> None:
        """The profiler shows the callees that `_see_call` could not find, but not their arguments."""
        offset = self._operands.listing.start_of(frame.f_lasti)
        if offset != self._judged:
            site = self._sites.get(offset)
            for effect in calls.of_call(function):
                self._report(effect, frame, branches.subject_of(site) if site else UNKNOWN)

    def _see_use(self, operand: Expr, frame: FrameType, reads: bool = True) -> Any:
        """Returns its value. Whoever gets an iterator may advance it, and untraced code may read all of a container."""
        if operand.kind in ("display", "computed"):
            for part in operand.parts:
                self._see_use(part, frame)
        value = self._operands.value(operand, frame)
        if calls.is_iterator(value) and operand.text not in self._counters:
            self._report(Effect(f"takes from the iterator {_quoted(operand)}", value), frame, operand)
        elif isinstance(value, known.CONTAINERS):
            if self._operands.origin(operand) == {"display"}:
                self._judge.see_display(value)
            if reads:
                self._judge.see_read(value, MISSING, frame)
        return value

    def _see_test(self, offset: int, frame: FrameType) -> None:
        for _, site in branches.self_disabling_writes(self._operands.listing, offset):
            subject = branches.subject_of(site)
            found = self._operands.value(subject.parts[0] if subject.parts and site.kind != "call" else subject, frame)
            if subject.text in self._counters or isinstance(found, (Tensor, type(None))) or found is FROM_TENSOR:
                continue
            if site.kind == "call" and found is not MISSING:
                self._report(Effect(f"may have changed {_quoted(subject)}", found), frame, subject)
            elif site.kind != "call" and (found is not MISSING or not subject.parts):
                self._see_store(site, frame, overwrites=False)

    def _location(self, expr: Expr, frame: FrameType) -> tuple[Any, Any]:
        """The object that holds a variable, an attribute or an item, and its key there."""
        if expr.kind in ("global", "cell"):
            return frame.f_globals if expr.kind == "global" else CLOSURES, expr.name
        if not expr.parts:
            return MISSING, MISSING
        holder = self._operands.value(expr.parts[0], frame)
        return holder, expr.name if expr.kind == "attr" else self._operands.value(expr.parts[1], frame)

    def _note_owner(self, expr: Expr, frame: FrameType) -> None:
        owner = self._operands.value(expr, frame)
        if isinstance(attributes := self._operands.value(Expr("attr", "__dict__", (expr,)), frame), dict):
            self._tracer._owners[id(attributes)] = attributes, owner

    def _report(self, effect: Effect, frame: FrameType, operand: Expr) -> None:
        if isinstance(effect.target, ContextVar) and not self._is_own:  # a package sets one for the length of a call
            return
        attributes, owner = self._tracer._owners.get(id(effect.target), (None, None))
        if attributes is not None:
            effect = effect._replace(target=owner)
        self._judge.see_effect(effect, frame, self._operands.origin(operand))


def _is_traced(callee: Any) -> bool:
    function = callee.__func__ if isinstance(callee, MethodType) else callee
    return isinstance(function, FunctionType) and known.role_of_function(function) is Role.OWN


def _nested(code: CodeType) -> Iterator[CodeType]:
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield constant
            yield from _nested(constant)


def _quoted(expr: Expr) -> str:
    return f"`{expr.text}`" if expr.text else "an object"


hide_from_dynamo(PythonEffects.profile, _FrameEffects.__call__)
