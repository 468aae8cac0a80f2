"""What happens inside a guard at an outermost module call, a backward pass and an optimizer's step."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling
from torch.nn import Module
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer
from torch.utils.data import get_worker_info

from cudnn_guard import torch_private
from cudnn_guard.environment import health
from cudnn_guard.recovery import announcement, fault, ranks, scope, trees
from cudnn_guard.recovery.fault import Refusal
from cudnn_guard.recovery.model_call import ModelCall
from cudnn_guard.recovery.patches import Patch
from cudnn_guard.recovery.scope import Scope, inside_model, position
from cudnn_guard.replay import awaiting, trust
from cudnn_guard.replay.backward import Backward, Request
from cudnn_guard.slicing import model
from cudnn_guard.slicing.slicer import is_trivial


def on_module(
    module: Module,
    run: Callable[..., Any],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    eager: Callable[..., Any] | None = None,
) -> Any:
    if is_trivial(module) or (current := scope.current()) is None:
        return run(*args, **kwargs)
    if isinstance(module, DistributedDataParallel):
        return _through_ddp(module, run, args, kwargs, current)
    if _only_leads_to_models(module):
        return run(*args, **kwargs)
    if _is_no_real_call(module):
        with inside_model(quiet=False):
            return run(*args, **kwargs)
    call = announcement.contained("watching a model", _begin, module, run, eager, (args, kwargs), current)
    if call is None:
        _block_steps(current, "the guard could not watch one of its models")
        with inside_model(quiet=False):
            return run(*args, **kwargs)
    hooked = torch_private.saves_are_hooked()
    try:
        with inside_model(call.proven and not hooked, call=call):
            if hooked:  # the recomputation would not be the same, nor the count of saved tensors
                return _plainly(call, current)
            output = model.run(call, current)
    finally:
        if current.pending and not any(step.obstacle is None for step in current.steps):
            fault.settle(current)
    if call.conditions is not None:
        announcement.contained("watching a model's output", _await_backward, call, output, current)
    return output


def _begin(
    module: Module, run: Callable[..., Any], eager: Callable[..., Any] | None, arguments: Any, current: Scope
) -> ModelCall:
    if current.pending:
        fault.settle(current)
    if current.retrying is None:
        for rescuer in current.settings.rescuers:
            rescuer.before_forward(module)
    if current.is_guest and module.training:
        for host in current.hosts():
            _block_steps(host, "a model was called in another thread meanwhile")
    if len(scope.open_scopes) > 1 and module.training:
        _block_other_steps(current, module)
    current.settled = 0
    call = ModelCall(module, run, eager or partial(torch_private.call_eagerly, module), arguments)
    call.ddp = position.ddp
    call.proven = call.conditions is None or (not current.careful and trust.is_proven(call))
    current.model = call.inventory.modules[0]
    for step in current.steps:
        step.see_model(call)
    return call


def _block_other_steps(current: Scope, module: Module) -> None:
    """Rolling such a step back would undo what this call does to the model."""
    for other in list(scope.open_scopes):
        for step in other.steps:
            if step not in current.steps and id(module) in step.journal.snapshots:
                step.journal.block("its model was called in another thread or task meanwhile")


def _await_backward(call: ModelCall, output: Any, current: Scope) -> None:
    call.finish()
    awaiting.await_backward(call, output, current.calls)


def _plainly(call: ModelCall, current: Scope) -> Any:
    try:
        return call.run(*call.arguments[0], **call.arguments[1])
    except Exception as error:
        if (found := fault.Fault.of(error, current, call.inputs())) is None:
            raise
    found.refuse("the whole model runs under saved-tensor hooks, as in `checkpoint(model, x)`, so it cannot be sliced")
    raise found.escalate()


def _is_no_real_call(module: Module) -> bool:
    """A recomputation, a trace, a copy of DataParallel's, a capture, or a transform in a data loader's worker."""
    return (
        torch_private.in_backward()
        or torch_private.is_tracing()
        or torch_private.is_replica(module)
        or health.is_capturing()
        or get_worker_info() is not None
    )


def _only_leads_to_models(module: Module) -> bool:
    """torch.compile around DDP; and Lightning, which sends a whole step through DDP as a `forward` for one call."""
    redirected = getattr(module.__dict__.get("forward"), "__name__", None) == "wrapped_forward"
    return redirected or isinstance(torch_private.uncompiled(module), DistributedDataParallel)


def _through_ddp(
    ddp: DistributedDataParallel, run: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any], current: Scope
) -> Any:
    """The model is the module inside, so that DDP's own collectives are never issued twice."""
    journals = [step.journal for step in current.steps]
    passed = [journal.ddp for journal in journals if journal.enter_ddp(ddp)]
    position.ddp = passed[0] if passed else ranks.Ddp.of(ddp)
    try:
        if passed:
            device = ddp.device_ids and torch.device(ddp.device_type, ddp.device_ids[0])
            args, kwargs = trees.map_tensors(lambda t: t.to(device) if device else t, (args, kwargs))
            return ddp.module(*args, **kwargs)
        try:
            output = run(*args, **kwargs)
        except BaseException:
            for journal in journals:
                journal.leave_ddp(None)
            raise
        for journal in journals:
            journal.leave_ddp(position.ddp)
        return output
    finally:
        position.ddp = None


def wrap_engine(engine: Callable[..., Any], patch: Patch) -> Callable[..., Any]:
    def run_backward(roots: Any, *args: Any, **options: Any) -> Any:
        if is_dynamo_compiling() or len(args) < 4 or torch_private.in_backward() or torch_private.is_tracing():
            return engine(roots, *args, **options)
        current = scope.current()
        request = Request(roots, args[0], args[1], args[2], args[3], args[4:], options)
        if current is None or position.in_op or health.is_capturing():
            return engine(roots, *args, **options)
        if position.in_model or current.backward:
            if request.accumulates and not current.backward:
                _taint(current, "the model's forward runs a backward pass of its own")
            with current.running_backward():
                return engine(roots, *args, **options)
        for host in current.hosts() if current.is_guest else ():
            _block_steps(host, "a backward pass ran in another thread meanwhile")
        backward = announcement.contained("watching a backward pass", Backward, engine, request, current)
        if backward is None:
            _block_steps(current, "the guard could not watch its backward pass")
            return engine(roots, *args, **options)
        return backward.run()

    torch_private.hide_from_dynamo(run_backward.__code__, callees_too=True)
    return run_backward


def before_update(optimizer: Optimizer) -> None:
    if (current := scope.current()) is not None:
        if position.in_model:
            _taint(current, "the model's forward makes an update")
        if current.calls:
            awaiting.note_update(optimizer, current.calls)
        for step in current.steps:
            step.see_update()
        if current.is_guest:
            for host in current.hosts():
                _block_steps(host, "an optimizer made a step in another thread meanwhile")


def after_update(optimizer: Optimizer) -> None:
    if (current := scope.current()) is not None:
        for rescuer in current.settings.rescuers:
            rescuer.after_optimizer_step(optimizer)


def _taint(current: Scope, reason: str) -> None:
    if current.probing:
        raise Refusal(reason)
    if isinstance(position.in_model, ModelCall):
        position.in_model.obstacle = reason
    _block_steps(current, reason)


def _block_steps(current: Scope, reason: str) -> None:
    for step in current.steps:
        step.journal.block(reason)
