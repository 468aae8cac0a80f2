"""Where each thread is in a model, and who gets its next module call."""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import Any

from torch.nn import Module

from cudnn_guard.state.model_call import ModelCall
from cudnn_guard.state.ranks import Ddp
from cudnn_guard.torch_private import interception, module_calls

ModuleHandler = Callable[[Module, Callable[..., Any], tuple[Any, ...], dict[str, Any]], Any]


class ThreadState(threading.local):
    """Where one thread is."""

    on_module: ModuleHandler | None = None  # gets the next module call; the default is set on the class
    on_error: Callable[[Module, RuntimeError, Any], Callable[[], Any] | None]  # gets those of the other calls
    in_model = False
    call: ModelCall | None = None  # of that model, unless it is a recomputation or the like
    ddp: Ddp | None = None  # the DistributedDataParallel whose forward is running


thread_state = ThreadState()


def run_in_model(
    function: Callable[..., Any],
    arguments: tuple[tuple[Any, ...], dict[str, Any]],
    on_module: ModuleHandler | None = None,
    guards_ops: bool | None = None,
    call: ModelCall | None = None,
) -> Any:
    """Call a function as the inside of a model. Its module calls go to `on_module`, or straight to the modules.

    A context manager would not do: Ctrl-C can strike between its `with` and its first line.
    """
    state = thread_state
    before, intercepted = (state.on_module, state.in_model, state.call), interception.ops_are_intercepted()
    nested, outer = [True] if on_module is None else [], module_calls.is_nested()
    try:
        module_calls.nested.set(nested)
        state.on_module, state.in_model, state.call = on_module, True, call or state.call
        interception.intercept_ops(intercepted if guards_ops is None else guards_ops)
        return function(*arguments[0], **arguments[1])
    finally:
        del nested[:]
        state.on_module, state.in_model, state.call = before
        interception.intercept_ops(intercepted)
        module_calls.nested.set(outer)
