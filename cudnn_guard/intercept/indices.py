"""The kernels of `check_indices`. They have a dispatch key of their own, so they cost nothing unless it is on."""

from __future__ import annotations

import threading
from collections.abc import Callable
from functools import cache, partial
from typing import Any

from cudnn_guard import torch_private
from cudnn_guard.checks import indices
from cudnn_guard.engine import scope
from cudnn_guard.engine.best_effort import best_effort
from cudnn_guard.engine.scope import Scope
from cudnn_guard.environment import health
from cudnn_guard.ops.call import Call
from cudnn_guard.reporting.log import log
from cudnn_guard.torch_private import interception, lookup

_lock = threading.Lock()


@cache
def _add_kernels() -> bool:
    if not interception.claim_index_key():
        log("WARNING", f"cudnn_guard does without check_indices: torch has no {lookup.LOST['check_indices']}.")
        return False
    for name in indices.RANGES:
        for op in torch_private.overloads(name):
            interception.add_kernel(op, partial(_kernel, name, torch_private.argument_names(op)), for_indices=True)
    return True


def switch(current: Scope) -> None:
    """Turn it on in this thread if the guard wants it. Tasks may be in different guards, so all decide on off."""
    if not indices.is_wanted(current):
        switch_off_if_unwanted()
    elif not interception.indices_are_intercepted():
        with _lock:
            has_kernels = _add_kernels()
        if has_kernels:
            interception.intercept_indices(True)


def switch_off_if_unwanted() -> None:
    if interception.indices_are_intercepted() and not any(map(indices.is_wanted, list(scope.open_scopes))):
        interception.intercept_indices(False)


def _kernel(
    name: str, names: tuple[str, ...], function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    # A backward pass, with its recomputations, uses the indices that the forward pass has used.
    current = None if torch_private.in_backward() else scope.current()
    if current is not None and indices.is_wanted(current) and not torch_private.is_tracing():
        call = Call(function, args, kwargs, names)
        if not health.is_capturing() and (text := best_effort("checking indices", indices.complaint, name, call)):
            raise IndexError(text)
    return function(*args, **kwargs)
