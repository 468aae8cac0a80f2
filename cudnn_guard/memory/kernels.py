"""The few operations that need help where memory is short. A dispatch mode would slow down all the others too."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Iterator
from functools import cache, partial
from typing import Any

import torch

from cudnn_guard import torch_private
from cudnn_guard.engine.scope import open_scopes
from cudnn_guard.environment import health
from cudnn_guard.memory import chunks, reserve, watch, workspace
from cudnn_guard.memory.budget import Budget
from cudnn_guard.torch_private import AtenOp, interception, patches


class _ThreadState(threading.local):
    """How often one thread has switched the kernels on."""

    users = 0
    budget: Budget | None = None  # of the pass that this thread is in


_thread = _ThreadState()
_lock = threading.Lock()


@contextlib.contextmanager
def switched_on(budget: Budget | None = None) -> Iterator[None]:
    """In this thread, and in the backward passes that it starts. It need not end where it began."""
    with _lock:
        has_kernels = _add_kernels()
    if not has_kernels:
        yield
        return
    _thread.users, _thread.budget = _thread.users + 1, budget or _thread.budget
    interception.intercept_indices(True)
    try:
        yield
    finally:
        _thread.users, _thread.budget = _thread.users - 1, None if budget else _thread.budget
        if not (_thread.users or any(s.settings.check_indices or s.settings.rescuers for s in list(open_scopes))):
            interception.intercept_indices(False)


def in_compiled_code() -> contextlib.AbstractContextManager[None]:
    """Dynamo would compile anew for a dispatch key, so that is on only where compiled code calls a library."""
    return patches.around_extern_kernels(switched_on)


@cache
def _add_kernels() -> bool:
    if not interception.claim_index_key():
        return False
    for op in workspace.READ_MANY_TIMES:
        interception.add_kernel(op, partial(_with_operands_on_the_gpu, op), for_indices=True)
    for op, kernel in chunks.KERNELS.items():
        interception.add_kernel(op, partial(_in_chunks, kernel), for_indices=True, is_last=True)
    return True


def _with_operands_on_the_gpu(
    op: AtenOp, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    """Above autograd, a copy would be saved. So a pass that records a graph has the mode for this."""
    if torch.is_grad_enabled():
        return function(*args, **kwargs)
    places, is_chunked = workspace.read_many_times(op, args), watch.is_chunked(op, args)
    if not (places or is_chunked) or watch.is_active() or torch_private.is_tracing() or health.is_capturing():
        return function(*args, **kwargs)
    given = list(args)
    for place in places:
        given[place] = reserve.copy_on_the_gpu(args[place])
    if is_chunked or any(reserve.is_large_on_host(given[place]) for place in places):
        with watch.MemoryPressureMode(Budget(watched=False), may_chunk=True).inserted():
            return op(*given, **kwargs)  # dispatched anew, to reach the mode
    return function(*given, **kwargs)


def _in_chunks(
    kernel: watch.Kernel, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    whole = []

    def plain(*given: Any, **named: Any) -> Any:
        whole.append(True)
        return function(*given, **named)

    if not _thread.users or torch_private.is_tracing() or health.is_capturing():
        return function(*args, **kwargs)
    result = kernel(plain, args, kwargs)
    if _thread.budget is not None and len(whole) != 1:
        _thread.budget.has_large_ops = True
    return result
