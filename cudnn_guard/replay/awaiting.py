"""Model calls whose backward pass is still to come, and the gradients that arrive at their outputs."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import Node
from torch.optim import Optimizer

from cudnn_guard import torch_private
from cudnn_guard.recovery import trees
from cudnn_guard.recovery.graphs import Edge
from cudnn_guard.recovery.model_call import ModelCall

_KEY = "cudnn_guard.output"
_MAX_OUTPUTS = 64
_MAX_AWAITING = 256

Awaiting = dict["weakref.ref[Ticket]", ModelCall]


class Ticket:
    """The graph owns it, and the guard keeps the call for as long as it lives. A graph that owned the call could
    never be freed, since the call leads to the model and the model may keep its output."""

    __slots__ = ("__weakref__", "count", "grads", "on_arrival")

    def __init__(self, count: int) -> None:
        self.count = count
        self.grads: dict[int, Tensor | None] = {}
        self.on_arrival: Callable[[Ticket], None] | None = None

    def arrive(self, index: int, number: int, grads: tuple[Tensor | None, ...]) -> None:
        if self.on_arrival is not None:
            self.on_arrival(self)
            self.grads[index] = grads[number]


def await_backward(call: ModelCall, output: Any, awaiting: Awaiting) -> None:
    outputs = trees.tensors(output)
    if len(outputs) > _MAX_OUTPUTS or any(map(torch_private.has_gradient_hooks, outputs)):
        call.obstacle = "the model has too many outputs, or puts gradient hooks on them"
        outputs = outputs[:1]
    ticket = Ticket(len(outputs))
    if outputs and type(outputs[0]) is Tensor and outputs[0].layout == torch.strided and not outputs[0].is_nested:
        call.sample = trees.Sample(outputs[0])
    for index, tensor in enumerate(outputs):
        node: Any = tensor.grad_fn
        if node is not None:
            node.metadata.setdefault(_KEY, []).append((ticket, tensor.output_nr, index))
            node.register_prehook(partial(ticket.arrive, index, tensor.output_nr))
    awaiting[weakref.ref(ticket, partial(_forget, awaiting))] = call
    if len(awaiting) > _MAX_AWAITING:
        _forget(awaiting, next(iter(awaiting)))


def note_update(optimizer: Optimizer, awaiting: Awaiting) -> None:
    updated = {id(parameter) for group in optimizer.param_groups for parameter in group["params"]}
    for call in list(awaiting.values()):
        if not updated.isdisjoint(map(id, call.inventory.parameters())):
            call.obstacle = "the model was updated between its forward and its backward pass"


def output_edges(ticket: Ticket, nodes: Iterable[Node]) -> dict[Edge, int]:
    """Those outputs of a ticket's call that are among the nodes, each with its place in the output."""
    entries: Iterable[tuple[Node, Any]] = ((node, node.metadata) for node in nodes)
    return {(node, nr): index for node, data in entries for owner, nr, index in data.get(_KEY, ()) if owner is ticket}


def _forget(awaiting: Awaiting, key: weakref.ref[Ticket]) -> None:
    awaiting.pop(key, None)
