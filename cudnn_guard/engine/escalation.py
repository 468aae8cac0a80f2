"""A fault's way outwards. The user's own error carries it: each level catches that error, and raises it again."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence

from torch import Tensor

from cudnn_guard.allocator import fallback
from cudnn_guard.diagnosis.errors import FaultKind
from cudnn_guard.engine import handlers, report
from cudnn_guard.engine.best_effort import best_effort, log_own_failure
from cudnn_guard.engine.fault import Fault, recognise, requested_bytes
from cudnn_guard.engine.scope import Scope, thread_state
from cudnn_guard.state import device_memory


def examine(
    error: BaseException, scope: Scope, inputs: Sequence[Tensor] = (), operation_kind: str | None = None
) -> Fault | None:
    """The fault that an error stands for; None if it is unrelated, or has been given up on already."""
    for fault in scope.escalated:
        if fault.error is error:
            scope.escalated.remove(fault)
            return fault
    kind = recognise(error, operation_kind)
    if kind is None or (scope.dry_run and (kind is not FaultKind.CUDNN or operation_kind is None)):
        return None
    if scope.given_up == id(error) and hasattr(error, "__notes__"):
        return None
    try:
        fault = Fault(error, kind, scope.report_context(), inputs)
        fault.check_device()
        if scope.retrying is None:  # now, because a plan changes what holds the memory
            report.take_stock(fault)
    except Exception as problem:
        log_own_failure("examining an error", problem)
        return None
    # An error that was wrapped or raised anew on its way out is still the same fault.
    scope.escalated[:] = [other for other in scope.escalated if other.message not in fault.text]
    return fault


def escalate(fault: Fault, scope: Scope) -> BaseException:
    """The user's error, to be raised again. It is reported now, unless an outer level may still recover."""
    error = fault.error
    assert error is not None
    if scope.dry_run:
        return error
    has_outer_level = thread_state.in_model or scope.in_backward or scope.repeatable_steps()
    if scope.retrying is not None or (has_outer_level and not fault.unrecoverable):
        scope.escalated.append(fault)
    else:
        give_up(fault, scope)
    return error


def give_up(fault: Fault, scope: Scope) -> None:
    error, fault.error = fault.error, None
    if error is None:
        return
    for step in () if fault.unrecoverable else scope.steps:
        if step.record.retry_blocker:
            fault.refuse(f"the function cannot be called again: {step.record.retry_blocker}")
    is_short = fault.kind is FaultKind.MEMORY and not fault.unrecoverable
    if is_short and (reason := best_effort("looking at host memory", _why_no_overflow, fault)):
        fault.refuse(reason)
    for each in scope.lineage():
        each.given_up = id(error)
    note = report.report(fault, None)
    with contextlib.suppress(Exception):  # `add_note` needs Python 3.11; tools read the attribute on 3.10 too
        error.__notes__ = [*getattr(error, "__notes__", ()), note]  # type: ignore[attr-defined,unused-ignore]


def give_up_on_caught(scope: Scope) -> None:
    """Report the faults that never reached an outer level, because the user's code caught them."""
    while scope.escalated and scope.retrying is None:
        give_up(scope.escalated.pop(0), scope)


def _why_no_overflow(fault: Fault) -> str | None:
    """Why the allocator has not turned to host memory."""
    limit, request = fault.settings.host_limit, requested_bytes(fault.latest_text)
    if limit == 0 or not request:
        return "`host_memory=0` forbids host memory" if request and fault.settings.host_memory == 0 else None
    if handlers.shrinks_its_batch():
        return "the program shrinks its batch by itself, and host memory would keep it from that"
    if missing := fallback.why_missing():
        return f"the GPU cannot overflow into host memory, since {missing}"
    room = fallback.room(limit)
    most = (room + fallback.pinned()) / 2**30
    is_beyond = request > room or fallback.library is not None or fallback.simulated
    beyond = f"it needs more than the {most:,.1f} GiB of host memory that the guard may take" if is_beyond else None
    return fallback.why_pointless(device_memory.gpu_for(())) or beyond
