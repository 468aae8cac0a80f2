"""The guard's kernels in the dispatcher. They run only in a thread that has switched interception on."""

from __future__ import annotations

import functools
import sys
import traceback
from collections.abc import Callable
from typing import Any

import torch

from cudnn_guard import torch_private
from cudnn_guard.checks import schedule
from cudnn_guard.engine import cache, retry, scope
from cudnn_guard.engine.scope import Scope, thread_state
from cudnn_guard.environment import health
from cudnn_guard.intercept import frames
from cudnn_guard.levels import backward_op_guard
from cudnn_guard.levels.operation import OpTarget
from cudnn_guard.memory import watch
from cudnn_guard.ops import operation, registry
from cudnn_guard.ops.call import Call
from cudnn_guard.ops.operation import Op
from cudnn_guard.ops.pairwise import Pairwise
from cudnn_guard.state.effects import known
from cudnn_guard.state.effects.known import Role
from cudnn_guard.state.model_call import ModelCall
from cudnn_guard.state.weak import WeakIdDict
from cudnn_guard.torch_private import interception, module_calls

_checkpointed: WeakIdDict[int] = WeakIdDict()  # by model call: the largest pairwise operation that has run whole


def add_kernels() -> None:
    for name, op in registry.OPS.items():
        if (aten_op := torch_private.aten(name)) is not None:
            forward: Callable[..., Any] = _pairwise_kernel if isinstance(op, Pairwise) else _forward_kernel
            kernel = _backward_kernel if op.phase == "backward" else forward
            guarded = functools.partial(_with_call, kernel, op, name, registry.argument_names(name, aten_op))
            is_convolution = op.kind == "convolution"
            interception.add_kernel(aten_op, watch.for_convolution(aten_op, guarded) if is_convolution else guarded)


@frames.hidden
def _with_call(kernel: Callable[[Op, Call], Any], op: Op, name: str, names: tuple[str, ...], *given: Any) -> Any:
    function, args, kwargs = given
    return kernel(op, Call(function, args, kwargs, names, name))


def _forward_kernel(op: Op, call: Call) -> Any:
    current, args = scope.current(), call.args
    if current is None or getattr(args[0], "is_meta", False) or torch_private.is_tracing():
        return call()
    if op.only_when_huge and args[0].numel() <= operation.MAX_INDEX:
        return call()
    model_call = thread_state.call
    if current.is_settled if model_call is None else _is_settled(model_call, current):
        return _run_plainly(op, call, current)
    if model_call is not None and op.uses_cudnn and not (model_call.warmed_up or model_call.calls_ops_itself):
        model_call.calls_ops_itself = _is_called_by_the_program()
    target = OpTarget(op, call, current, current.latest_model())
    this_pass = schedule.pass_of(model_call)
    result = target.run(this_pass)
    planned = id(target.owner) in cache.owners
    if planned and model_call is not None and cache.has_plans_of(target.owner, op.kind):
        model_call.has_op_plans = True
    is_checked = this_pass is not None and this_pass is not schedule.IDLE
    is_new = is_checked or model_call is None or not model_call.warmed_up
    if torch.is_grad_enabled() and (
        planned or current.guards_all_ops or (is_new and (op.uses_cudnn or op.is_near_a_limit(target.call)))
    ):
        backward_op_guard.attach(result, target.call, current, target.owner, this_pass)
    return result


def _pairwise_kernel(op: Pairwise, call: Call) -> Any:
    current = scope.current()
    may_cut = current is not None and current.settings.allows("split_batch") and not health.is_capturing()
    if not may_cut or torch_private.is_tracing() or not op.can_be_cut(call):
        with interception.intercepting_ops(True):  # for the backend's own operation
            return call()
    return _forward_kernel(op, call.through(functools.partial(_whole, op)))


def _whole(op: Pairwise, call: Call) -> Any:
    """Under `checkpoint`, a plan would also cut the recomputation of an earlier call as large, which has run whole."""
    if not (torch.is_grad_enabled() and torch_private.saves_are_hooked()):
        return op.on_the_gpu_alone(call)
    owner = thread_state.call or scope.current()
    if torch_private.in_backward() or op.size(call) <= (_checkpointed.get(owner) or 0):
        return call()
    result = op.on_the_gpu_alone(call)
    _checkpointed.put(owner, op.size(call))
    return result


def _backward_kernel(op: Op, call: Call) -> Any:
    guard = backward_op_guard.of_running_node()
    current = guard.saved.scope() if guard else scope.current()
    if current is None or torch_private.is_tracing():
        return call()
    if guard is None and current.is_settled:
        return _run_plainly(op, call, current)
    model = guard.saved.model() if guard and guard.saved.model else current.latest_model()
    target = OpTarget(op, call, current, model, guard.weight if guard else None)
    return target.run(
        guard.this_pass if guard else schedule.pass_in_backward(model, torch_private.in_compiled_backward())
    )


def _is_settled(call: ModelCall, current: Scope) -> bool:
    return call.watches_ops and not (call.guards_ops or call.has_op_plans or current.guards_all_ops)


def _run_plainly(op: Op, call: Call, current: Scope) -> Any:
    """For a model that has warmed up: nothing is prepared until the operation fails."""
    is_hooked = op.phase == "forward" and torch_private.saved_tensor_hooks()
    if cache.owners or current.imposed or is_hooked or op.only_when_huge:
        return OpTarget(op, call, current, current.latest_model()).run(schedule.IDLE)
    try:
        return call()
    except Exception as error:
        target = OpTarget(op, call, current, current.latest_model())
        if (fault := target.examine(error)) is None:
            raise
    return retry.recover(fault, target)


def _is_called_by_the_program() -> bool:
    for frame, _ in traceback.walk_stack(sys._getframe(1)):
        if frame.f_code is module_calls.MODULE_CALL_CODE:
            break
        if (role := known.role_of(frame)) in (Role.OWN, Role.INSTALLED):
            return role is Role.OWN
    return False
