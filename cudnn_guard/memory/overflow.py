"""Hearing that the allocator has turned to host memory: each use is reported, and later calls get a faster remedy."""

from __future__ import annotations

import sys
import threading
import time
import traceback
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.nn import Module

from cudnn_guard import torch_private
from cudnn_guard.allocator import fallback
from cudnn_guard.allocator.native import AUTOGRAD_THREADS
from cudnn_guard.diagnosis.errors import FaultKind
from cudnn_guard.engine import handlers, report, retry, scope
from cudnn_guard.engine.best_effort import unseen
from cudnn_guard.engine.fault import Fault
from cudnn_guard.engine.plan import Plan
from cudnn_guard.engine.scope import Scope, thread_state
from cudnn_guard.engine.target import Target
from cudnn_guard.memory import budget as budgets
from cudnn_guard.memory import placement, reclaim
from cudnn_guard.memory.slowdown import describe_size
from cudnn_guard.reporting import call_site
from cudnn_guard.reporting.call_site import CallSite
from cudnn_guard.state.weak import WeakIdDict, put_bounded
from cudnn_guard.torch_private import module_calls

_MESSAGE = "CUDA out of memory. What did not fit went to host memory."
_PATIENCE = 1.0  # seconds, for a thread to report its own overflow


@dataclass
class _Overflow:
    """What one thread has put in host memory, since that was last answered."""

    nbytes: int = 0
    planned: int = 0  # of those, which a pass has copied there on purpose
    answered: int = 0  # in the middle of a step
    is_reported: bool = True
    site: CallSite | None = None  # of the first part that is not reported


@dataclass
class _WentOn(Plan[Target]):
    """What the allocator has done by itself."""

    remedy = "host_memory"
    lasting = False


pending: dict[int, _Overflow] = {}  # by thread


@dataclass
class _State:
    """What has been said of overflows."""

    told: WeakIdDict[dict[object, _WentOn]] = field(default_factory=WeakIdDict)  # by the guard's site
    latest: _WentOn | None = None
    is_noticing: bool = False


_state = _State()


def notice() -> None:
    """Soon after an overflow, in the middle of the user's code. A model call or a backward pass reports at its end."""
    _collect()
    if threading.get_ident() in pending and handlers.shrinks_its_batch():
        del pending[threading.get_ident()]
        raise torch.cuda.OutOfMemoryError("CUDA out of memory. The program's search for a batch size gets no more.")
    if not _state.is_noticing:
        try:
            _state.is_noticing = True
            unseen("making room for kernels", _make_room)
            unseen("reporting an overflow", _report_idle_threads)
        finally:
            _state.is_noticing = False


def notice_elsewhere() -> None:
    def later() -> None:
        time.sleep(_PATIENCE)
        unseen("reporting an overflow", _report_idle_threads)

    if _collect():
        threading.Thread(target=later, name="cudnn_guard", daemon=True).start()


def note(nbytes: int, thread: int, is_planned: bool = False) -> bool:
    """Count bytes that a thread has put in host memory. Returns whether the rest had been reported."""
    overflow = pending.setdefault(thread, _Overflow())
    overflow.nbytes, overflow.planned = overflow.nbytes + nbytes, overflow.planned + nbytes * is_planned
    if is_first := overflow.is_reported:
        overflow.is_reported, overflow.site = False, call_site.of_thread(thread)
    return is_first


def tell(current: Scope, model: Module | None = None, training: bool | None = None) -> None:
    """Report this thread's overflow, if there has been one."""
    _collect()
    _make_room()
    _report(threading.get_ident(), current, model, training)
    if fallback.on_host():
        remind(current)


def remind(current: Scope) -> None:
    """Let a guard hear of an earlier overflow, since it works with what that has left in host memory."""
    if _state.latest is not None and current.settings.host_limit != 0:
        own = list((_state.told.get(current.site) or {}).values())
        report.repeat(own[-1] if own else _state.latest, current, even_if_exact=True)


def answer(
    current: Scope, choices: Sequence[Sequence[Target]], training: bool, is_whole: bool
) -> Sequence[Target] | None:
    """Give later calls a plan against this thread's overflow. Returns the first choice for which a remedy had one.

    It is not the whole of a step if a model without a graph has run in the middle of one.
    """
    overflow = (pending.pop if is_whole else pending.get)(threading.get_ident(), None)
    if overflow is None or current.retrying is not None or (not is_whole and overflow.answered == overflow.nbytes):
        return None
    overflow.answered = overflow.nbytes
    for targets in choices:
        owners = [target.owner for target in targets] if overflow.nbytes > overflow.planned else []
        found = [budget.note_overflow() for owner in owners for budget in budgets.all_of(owner)]
        faults = [_fault(overflow, current, next(iter(each.models()), None), training) for each in targets]
        plans = [plan for plan in map(retry.adopt, faults, targets) if plan]
        if is_whole and (plans or any(found)):
            reclaim.note_remedy(needs_less=training or any(plan.remedy != "host_memory" for plan in plans))
        if plans:
            return targets
    return None


def pending_bytes() -> int:
    _collect()
    return pending.get(threading.get_ident(), _Overflow()).nbytes


def forget() -> None:
    """This thread's overflow needs no answer, or no more."""
    _collect()
    pending.pop(threading.get_ident(), None)


def _collect() -> bool:
    """Whether anything is newly waiting to be reported."""
    is_news = False
    for thread, nbytes in fallback.overflows():
        if thread == AUTOGRAD_THREADS or (thread == threading.get_ident() and torch_private.in_backward()):
            thread = next((each.thread for each in scope.backward_scopes[-1:]), threading.get_ident())
        is_news |= note(nbytes, thread)
        reclaim.note_use()
    return is_news


def _make_room() -> None:
    for device in fallback.cramped():
        placement.make_room_for_kernels(device)


def _report_idle_threads() -> None:
    """Those that are in no model and in no backward pass, or that have ended."""
    frames = sys._current_frames()
    try:
        for thread in list(pending):
            if thread == threading.get_ident():
                current, is_busy = scope.current(), thread_state.in_model or torch_private.in_backward()
            else:
                scopes = list(scope.open_scopes)
                current = next((each for each in reversed(scopes) if each.thread == thread), next(iter(scopes), None))
                stack = traceback.walk_stack(frames[thread]) if thread in frames else ()
                is_busy = any(frame.f_code is module_calls.MODULE_CALL_CODE for frame, _ in stack)
            if current is not None and not (is_busy or current.in_backward):
                _report(thread, current, None, None)
            if thread not in frames:
                pending.pop(thread, None)
    finally:
        frames.clear()


def _report(thread: int, current: Scope, model: Module | None, training: bool | None) -> None:
    """A guard hears once of each model and of each place."""
    overflow = pending.get(thread)
    if overflow is None or overflow.is_reported:
        return
    overflow.is_reported, site = True, overflow.site or call_site.current()
    told = _state.told.setdefault(current.site, dict)
    keys = (site,) if model is None else (id(model), site)
    for earlier in filter(None, map(told.get, keys)):
        if all(any(each is earlier.incident for each in heard) for heard in current.incident_lists):
            told[keys[0]] = earlier
            return
    place = f" at {site.path}:{site.line}" if site else ""
    amount = f"{describe_size(overflow.nbytes)} in" if training is not None else "what does not fit in"
    plan = _WentOn(
        action=f"The GPU was full{place}, so the program went on with {amount} host memory, which is slower."
    )
    for key in keys:
        _state.latest = put_bounded(told, key, plan)
    with call_site.at(site):
        report.report(_fault(overflow, current, model, training), plan)


def _fault(overflow: _Overflow, current: Scope, model: Module | None, training: bool | None) -> Fault:
    fault = Fault(torch.cuda.OutOfMemoryError(_MESSAGE), FaultKind.MEMORY, current.report_context(), [])
    fault.overflowed, fault.missing, fault.training = True, overflow.nbytes, training
    if model is not None:
        fault.blame(model, model)
    return fault


_listener: Any = sys.modules[__name__]
fallback.listener = _listener
