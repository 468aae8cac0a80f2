"""Guards in the dispatcher, which also reach scripted and compiled code.

They cannot be removed safely, and each call through one costs some microseconds. So attention, which has no other way
in, gets them with the first guard, and convolutions only once compiled code has failed.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch

from cudnn_guard import torch_private
from cudnn_guard.ops import catalogue, plans, shields
from cudnn_guard.ops.call import Call
from cudnn_guard.ops.guarded import GuardedCall
from cudnn_guard.ops.operation import Op
from cudnn_guard.recovery import scope
from cudnn_guard.recovery.scope import position
from cudnn_guard.torch_private import AtenOp


@functools.cache
def guard_attention() -> None:
    # Inference tensors skip the key above the dispatch modes. Faults on the CPU are injected by such modes.
    if torch.version.cuda:
        _add(catalogue.resolve(catalogue.CUDNN_ATTENTION_KERNELS), above_modes=False)
    _add(catalogue.resolve(catalogue.CPU_ATTENTION_KERNELS), above_modes=True)


@functools.cache
def guard_convolutions() -> None:
    _add(catalogue.resolve(catalogue.CONVOLUTION_KERNELS), above_modes=not torch.cuda.is_initialized())


def _add(table: dict[AtenOp, Op], above_modes: bool) -> None:
    for aten_op, op in table.items():
        kernel = functools.partial(_kernel, op, torch_private.argument_names(aten_op))
        torch_private.add_kernel(aten_op, above_modes, kernel)


def _kernel(
    op: Op, names: tuple[str, ...], function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    current = None if position.in_op else scope.current()
    if current is None or args[0].is_meta or torch_private.is_tracing():
        return function(*args, **kwargs)
    call = Call(function, args, kwargs, names)
    if op.phase == "forward":
        return GuardedCall(op, call, current, plans.owner_of(op, call, current)).run()
    if shield := shields.running_shield():
        return shield.guard(op, call)
    return GuardedCall(op, call, current, plans.owner_of(op, call, current), current.latest_model()).run()
