"""Model calls whose backward pass is still to come, and the gradients that arrive at their outputs."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

from torch import Tensor
from torch.autograd.graph import Node
from torch.optim import Optimizer

from cudnn_guard import torch_private
from cudnn_guard.state import tensors, trees
from cudnn_guard.state.arguments import CHANGED
from cudnn_guard.state.checksums import Sample
from cudnn_guard.state.graphs import Edge
from cudnn_guard.state.model_call import ModelCall

_KEY = "cudnn_guard.output"
_MAX_OUTPUTS = 64
_MAX_PENDING = 256


class OutputGradHook:
    """A hook on the nodes of a call's outputs, which keeps the gradients that arrive there.

    The graph owns it, and the guard keeps the call for as long as it lives. A graph that owned the call could never
    be freed, since the call leads to the model and the model may keep its output.
    """

    __slots__ = ("__weakref__", "count", "grads", "on_arrival")

    def __init__(self, count: int) -> None:
        self.count = count
        self.grads: dict[int, Tensor | None] = {}
        self.on_arrival: Callable[[OutputGradHook, int], bool] | None = None  # says whether to keep so many bytes

    def arrive(self, index: int, number: int, grads: tuple[Tensor | None, ...]) -> None:
        if self.on_arrival is not None:
            kept = (grad for grad in (*self.grads.values(), grads[number]) if grad is not None)
            if self.on_arrival(self, sum(map(tensors.size_in_bytes, kept))):
                self.grads[index] = grads[number]


PendingCalls = dict[weakref.ref[OutputGradHook], ModelCall]


def await_backward(call: ModelCall, output: Any, pending: PendingCalls) -> None:
    """Keep a call that has recorded a graph for as long as that lives."""
    outputs, given = trees.tensors(output), {id(tensor) for tensor in call.inputs() if tensor.grad_fn is not None}
    if len(outputs) > _MAX_OUTPUTS:
        call.retry_blocker = "the model has too many outputs"
        outputs = outputs[:1]
    if given and call.state.versions.changed():  # an input that was changed in place leads to this call's nodes
        call.retry_blocker, call.arguments, call.rollback, given = call.retry_blocker or CHANGED, ((), {}), None, set()
        del call.state
    hook = OutputGradHook(len(outputs))
    if outputs and tensors.is_plain(outputs[0]):
        call.sample = Sample(outputs[0])
    for index, tensor in enumerate(outputs):
        node: Any = tensor.grad_fn
        if node is not None and id(tensor) not in given:  # the call holds its inputs, so they must not hold the hook
            node.metadata.setdefault(_KEY, []).append((hook, tensor.output_nr, index))
            torch_private.add_node_prehook(node, partial(hook.arrive, index, tensor.output_nr))
    call.let_go()
    pending[weakref.ref(hook, pending.pop)] = call
    if len(pending) > _MAX_PENDING:
        pending.pop(next(iter(pending)), None)


def note_update(optimizer: Optimizer, pending: PendingCalls) -> None:
    updated = {id(parameter) for group in optimizer.param_groups for parameter in group["params"]}
    for call in list(pending.values()):
        if not updated.isdisjoint(map(id, call.index.parameters())):
            call.retry_blocker = "the model was updated between its forward and its backward pass"


def output_edges(hook: OutputGradHook, nodes: Iterable[Node]) -> dict[Edge, int]:
    """Those outputs of a hook's call that are among the nodes, each with its place in the output."""
    entries: Iterable[tuple[Node, Any]] = ((node, node.metadata) for node in nodes)
    return {(node, nr): index for node, data in entries for owner, nr, index in data.get(_KEY, ()) if owner is hook}


def is_output(node: Any) -> bool:
    """Whether it is the node of a model's output."""
    return _KEY in node.metadata
