"""Between the first two levels: one of torch's own layers, in a model whose operations are no longer intercepted.

Its `forward` is none of the user's code. So it runs again by itself, with interception on, and the operation is found.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from cudnn_guard import torch_private
from cudnn_guard.diagnosis.errors import FaultKind
from cudnn_guard.engine import escalation, tracebacks
from cudnn_guard.engine.fault import Fault, recognise
from cudnn_guard.engine.plan import Call, Priority, applied
from cudnn_guard.engine.scope import Scope, thread_state
from cudnn_guard.engine.target import Attempt, Target
from cudnn_guard.state import trees
from cudnn_guard.state.effects.check import Restored, SideEffectCheck
from cudnn_guard.state.effects.failure_point import FailurePoint
from cudnn_guard.state.errors import NotApplicable, Rehearsed
from cudnn_guard.state.module_index import is_builtin, is_ours
from cudnn_guard.state.trees import Arguments
from cudnn_guard.torch_private import interception

_KINDS = ("conv", "batchnorm", "instancenorm", "rnn", "activation", "pooling", "padding", "upsampling", "loss")
_HOMES = frozenset(f"torch.nn.modules.{kind}" for kind in _KINDS)
_ONLY_FINDING: Priority = (False, 1.01)  # any other plan is the operation's, or the model's


def can_run_again(layer: Module, error: RuntimeError) -> bool:
    """Whether it is a cuDNN error or a size limit, from the `forward` of such a layer."""
    call, forward = thread_state.call, type(layer).forward
    if call is None or call.index.sharded or interception.ops_are_intercepted() or torch_private.is_tracing():
        return False
    if getattr(forward, "__module__", None) not in _HOMES or "forward" in vars(layer):
        return False
    if isinstance(layer, torch.nn.SyncBatchNorm) or not all(
        map(is_ours, torch_private.hooks_called_after_errors(layer))
    ):
        return False
    in_forward = any(frame.f_code is forward.__code__ for frame in tracebacks.frames_of(error))
    return in_forward and recognise(error) in (FaultKind.CUDNN, FaultKind.SIZE)


def examine(layer: Module, error: RuntimeError, arguments: Arguments, scope: Scope) -> tuple[Fault, LayerTarget] | None:
    fault = escalation.examine(error, scope, trees.argument_tensors(*arguments))
    if fault is None:
        return None
    fault.locate("forward", None, torch.is_grad_enabled())
    return fault, LayerTarget(layer, error, arguments, scope)


class LayerTarget(Target):
    """One call of such a layer. Its hooks and parametrizations may be the user's code, so a check watches it."""

    rerun_action = "Ran the layer again"
    _refusal: str | None = None

    def __init__(self, layer: Module, error: RuntimeError, arguments: Arguments, scope: Scope) -> None:
        self.owner, self.scope, self._layer, self._arguments = layer, scope, layer, arguments
        self._failure = FailurePoint(error)
        counts = isinstance(layer, torch_private.BatchNorm) and layer.training and layer.track_running_stats
        self._count: Tensor | None = torch_private.own_buffers(layer).get("num_batches_tracked") if counts else None

    def check(self, fault: Fault) -> None:
        if self._refusal is not None:
            raise NotApplicable(self._refusal)

    def ceiling(self, fault: Fault) -> Priority:
        return _ONLY_FINDING

    @contextlib.contextmanager
    def rerun(self, attempt: Attempt) -> Iterator[Call]:
        interception.intercept_ops(True)  # for the rest of the model's call, since a fault seldom strikes one layer
        with applied(attempt.plans, self, self._run) as call:
            yield call

    def _run(self) -> Any:
        layer, (args, kwargs), count = self._layer, self._arguments, self._count
        own = [buffer for buffer in torch_private.own_buffers(layer).values() if buffer is not None]
        restored = Restored(tensors=own if isinstance(layer, torch_private.Norm) else [])
        if is_builtin(layer) and all(map(is_ours, (*torch_private.hooks(layer), *torch_private.hooks(None)))):
            restored.objects.add(id(torch.default_generator))  # only the failed operation itself draws
        failed, check = None if count is None else count.clone(), SideEffectCheck(restored, [self._failure])
        try:
            if count is not None:  # batch norm has counted the batch, and then failed before its statistics moved
                count.data.sub_(1)
            return check.run(partial(torch_private.call_eagerly, layer, *args, **kwargs))
        except BaseException as error:
            if check.has_ended:
                self._refusal = "its hooks have run"
            if count is not None and failed is not None:
                count.data.copy_(failed)
            if isinstance(error, Rehearsed):
                raise NotApplicable("the layer holds compiled code") from None
            raise
