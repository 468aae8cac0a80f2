"""Which threads may use host memory, and how much: the open guards' options, as the allocator needs them."""

from __future__ import annotations

import contextlib
import math
import os
import threading
from collections.abc import Iterator
from dataclasses import dataclass, field

import torch

from cudnn_guard.allocator import fallback
from cudnn_guard.allocator.fallback import Limit
from cudnn_guard.allocator.native import AUTOGRAD_THREADS
from cudnn_guard.engine import handlers
from cudnn_guard.engine.scope import Scope, open_scopes

_NAMES_AUTOGRAD_THREADS = torch.__version__ >= "2.5"  # otherwise the allocator cannot tell them from others


@dataclass
class _State:
    """What the limits follow from, beside the open guards."""

    process_wide: Scope | None = None
    process_limit: Limit = 0
    for_a_while: list[tuple[int, Limit]] = field(default_factory=list)  # by thread
    searching: set[int] = field(default_factory=set)  # the threads that were last seen to search for a batch size


_lock = threading.RLock()
_state = _State()


def follow(process_wide: Scope | None) -> None:
    """A guard has been entered or left. A thread with none of its own has the limit of `install`, or the widest."""
    with _lock:
        _state.process_wide = process_wide
        if len(open_scopes) < 2 and not _state.for_a_while:
            _state.process_limit = open_scopes[0].settings.host_limit if open_scopes else 0
            fallback.set_limits(_state.process_limit, {})
            return
        pairs = [(scope.thread, scope.settings.host_limit) for scope in list(open_scopes)]
        widest = max((limit for _, limit in pairs), key=_size, default=0)
        _state.process_limit = shared = widest if process_wide is None else process_wide.settings.host_limit
        strictest = dict(sorted((*pairs, *_state.for_a_while), key=lambda pair: -_size(pair[1])))
        if not _NAMES_AUTOGRAD_THREADS:
            shared = min(shared, strictest.get(AUTOGRAD_THREADS), key=_size)
        fallback.set_limits(shared, {thread: limit for thread, limit in strictest.items() if limit != shared})


def is_searching(look_again: bool = False) -> bool:
    """Whether this thread's program looks for a batch size that fits. Looking takes too long to do at every call."""
    if not (look_again or _state.searching):
        return False
    thread = threading.get_ident()
    if look_again or thread in _state.searching:
        (_state.searching.add if handlers.shrinks_its_batch() else _state.searching.discard)(thread)
    return thread in _state.searching


def forbidding() -> contextlib.AbstractContextManager[None]:
    """No host memory for this thread meanwhile."""
    return _limiting([(threading.get_ident(), 0)])


def for_backward(scope: Scope) -> contextlib.AbstractContextManager[None]:
    """Autograd's threads have the limit of the one that they work for."""
    limit = 0 if is_searching() else scope.settings.host_limit
    if limit == _state.process_limit:
        return contextlib.nullcontext()
    return _limiting([(AUTOGRAD_THREADS, limit), (threading.get_ident(), limit)])


@contextlib.contextmanager
def _limiting(pairs: list[tuple[int, Limit]]) -> Iterator[None]:
    try:
        _state.for_a_while.extend(pairs)
        follow(_state.process_wide)
        yield
    finally:
        with _lock, contextlib.suppress(ValueError):
            for pair in pairs:
                _state.for_a_while.remove(pair)
        follow(_state.process_wide)


def _size(limit: Limit) -> float:
    return math.inf if limit is None else limit


if hasattr(os, "register_at_fork"):  # the child must not inherit the lock from a thread that it does not have
    os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)
