"""Intercepting operations.

The guard's kernels sit on a dispatch key that torch leaves unused, above autocast and autograd. No tensor has that
key, so they run only in a thread that switches it on, and in the backward passes that this thread starts. torch's
functions stay the objects that they are, and with the key off an operation costs exactly what it does without us.
"""

from __future__ import annotations

import contextlib
import sys
import threading
from collections.abc import Callable, Iterator
from functools import cache, partial
from typing import Any

import torch

from cudnn_guard.torch_private import (
    AtenOp,
    calls_compiled_code,
    hide_from_dynamo,
    keep_text,
    set_eval_frame,
)
from cudnn_guard.torch_private.lookup import LOST, find, nothing
from cudnn_guard.torch_private.patches import SharedPatch

_KEY_NAME = "TESTING_ONLY_GenericMode"
_IN_PLACE = "recovering an operation in place"
_parse_key = find("_C._parse_dispatch_key", None) or find("_C._dispatch_key_parse", _IN_PLACE, nothing)
_set_included = find("_C._dispatch_tls_set_dispatch_key_included", _IN_PLACE)
_is_included = find("_C._dispatch_tls_is_dispatch_key_included", _IN_PLACE)
_make_library = find("_C._dispatch_library", _IN_PLACE)
_higher_order_ops = find("_ops._higher_order_ops", _IN_PLACE)
_skipped_keys = find("_ops._HIGHER_ORDER_OP_DEFAULT_FALLTHROUGH_DISPATCH_KEYS", _IN_PLACE)
_is_excluded = find("_C._dispatch_tls_is_dispatch_key_excluded", _IN_PLACE)
_mode_count = find("_C._len_torch_dispatch_stack", _IN_PLACE)
_key, _python_key = _parse_key(_KEY_NAME), _parse_key("Python")
_libraries: list[Any] = [torch.library.Library("aten", "IMPL")]
_kernels: dict[tuple[AtenOp, bool], list[Callable[..., Any]]] = {}


@cache
def _claim(name: str, feature: str) -> bool:
    """Let every operation that has no kernel of ours pass a key. Only one library can do that."""
    if _IN_PLACE in LOST or (key := _parse_key(name)) is None:
        LOST.setdefault(feature, f"torch._C.DispatchKey.{name}")
        return False
    try:
        _libraries.append(_make_library("IMPL", "_", name))
        _libraries[-1].fallback_fallthrough()
    except RuntimeError:
        LOST[feature] = f"free dispatch key {name}"
        return False
    _skipped_keys.append(key)
    for op in _higher_order_ops.values():
        op.fallthrough(key)
    return True


CAN_INTERCEPT_OPS = _claim(_KEY_NAME, _IN_PLACE)
intercept_ops: Callable[[bool], None] = partial(_set_included, _key) if CAN_INTERCEPT_OPS else nothing
ops_are_intercepted: Callable[[], bool] = partial(_is_included, _key) if CAN_INTERCEPT_OPS else bool

# Indexing and a lack of memory share a second such key, since they must be seen at every step, or never.
# It is claimed at its first use.
_INDEX_KEY_NAME = "TESTING_ONLY_GenericWrapper"
_index_key = _parse_key(_INDEX_KEY_NAME) if CAN_INTERCEPT_OPS else None
claim_index_key = cache(partial(_claim, _INDEX_KEY_NAME, "check_indices"))
intercept_indices: Callable[[bool], None] = nothing if _index_key is None else partial(_set_included, _index_key)
indices_are_intercepted: Callable[[], bool] = bool if _index_key is None else partial(_is_included, _index_key)


def _call_kernel(kernel: Callable[..., Any], function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    return kernel(function, args, kwargs)


def add_kernel(
    op: AtenOp,
    kernel: Callable[[Callable[..., Any], tuple[Any, ...], dict[str, Any]], Any],
    for_indices: bool = False,
    is_last: bool = False,
) -> None:
    """While `intercept_ops` is on, send an operation to `kernel(function, args, kwargs)`, with it off meanwhile.

    With `for_indices`, the switch is `intercept_indices`, and `claim_index_key` must have succeeded. Of two kernels,
    the last is the `function` of the other.
    """
    kernels = _kernels.setdefault((op, for_indices), [])
    kernels.insert(len(kernels) * is_last, kernel)
    key, switch = (_index_key, intercept_indices) if for_indices else (_key, intercept_ops)

    def redispatch_with_modes(keys: Any, /, *args: Any, **kwargs: Any) -> Any:
        """torch fails if the keys lead to a mode while `unobserved` hides it."""
        return op.redispatch(keys.remove(_python_key) if _is_excluded(_python_key) else keys, *args, **kwargs)

    def route(keys: Any, /, *args: Any, **kwargs: Any) -> Any:
        switch(False)
        try:
            function = partial(redispatch_with_modes if _mode_count() else op.redispatch, keys.remove(key))
            for later in kernels[:0:-1]:
                function = partial(_call_kernel, later, function)
            return kernels[0](function, args, kwargs)
        except Exception as error:
            keep_text(error)
            raise
        finally:
            switch(True)

    if CAN_INTERCEPT_OPS and key is not None and len(kernels) == 1:
        hide_from_dynamo(route.__code__, callees_too=True)
        _libraries[0].impl(op, route, _INDEX_KEY_NAME if for_indices else _KEY_NAME, with_keyset=True)


@SharedPatch
@contextlib.contextmanager
def _switching_dynamo() -> Iterator[None]:
    dynamo = vars(sys.modules["torch._dynamo.eval_frame"])
    originals = {name: dynamo[name] for name in dynamo.keys() & {"set_eval_frame", "_maybe_set_eval_frame"}}
    try:
        dynamo.update(dict.fromkeys(originals, _switch_dynamo))
        yield
    finally:
        dynamo.update(originals)


_graph_threads: set[int] = set()  # those that are in `run_intercepting_graphs`


def run_intercepting_graphs(run: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Make a call with `intercept_ops` on only inside Dynamo's graphs, around which Dynamo switches itself off."""
    with _switching_dynamo:
        try:
            _graph_threads.add(threading.get_ident())
            return run(*args, **kwargs)
        finally:
            _graph_threads.discard(threading.get_ident())


def _switch_dynamo(callback: object) -> object:
    before = set_eval_frame(None)
    if threading.get_ident() in _graph_threads:
        if callback is not None or calls_compiled_code(sys._getframe(1)):
            intercept_ops(False)
        elif before is not None:  # which it is not while Dynamo compiles
            intercept_ops(True)
    set_eval_frame(callback)
    return before


hide_from_dynamo(_switch_dynamo.__code__, callees_too=False)


class intercepting_ops:
    """A context manager. After Ctrl-C, a generator's `finally` may run when the guard has ended, and switch it on."""

    def __init__(self, on: bool) -> None:
        self._on, self._before = on, ops_are_intercepted()

    def __enter__(self) -> None:
        intercept_ops(self._on)

    def __exit__(self, *_: object) -> None:
        intercept_ops(self._before)
