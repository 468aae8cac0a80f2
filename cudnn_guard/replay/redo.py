"""Finishing a backward pass that failed inside a model, without the user's code.

The gradient that reached the model's output is known. So the model runs forward once more, and that gradient goes
through the new graph to the leaves that the failed pass had not finished. DDP's reducer stays in mid-flight, and gets
each parameter once.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from cudnn_guard import torch_private
from cudnn_guard.recovery import graphs, ranks, trees
from cudnn_guard.recovery.fault import Fault, Refusal
from cudnn_guard.recovery.graphs import Edge, Region
from cudnn_guard.recovery.ladder import Remedy
from cudnn_guard.recovery.model_call import ModelCall
from cudnn_guard.recovery.ranks import Ddp
from cudnn_guard.recovery.scope import Scope
from cudnn_guard.replay.awaiting import Ticket, output_edges
from cudnn_guard.replay.ledger import Ledger
from cudnn_guard.slicing import model

_COLLECTIVES = ("all_reduce", "all_gather", "reduce_scatter", "all_to_all", "broadcast", "distributed")


@dataclass
class Cut:
    """A graph in three parts: the loss, one model call, and what made that call's inputs."""

    outputs: dict[Edge, int]  # those that the loss uses
    loss: Region
    inside: Region
    upstream: Region


def cut_at(ticket: Ticket, call: ModelCall, roots: Sequence[Edge], graph: Region) -> Cut:
    """Raise a `Refusal` unless all that flows to the model and beyond passes through its outputs."""
    outputs = output_edges(ticket, graph.nodes)
    inputs = call.inputs()
    loss = graphs.explore(roots, outputs)
    inside = graphs.explore(loss.exits, set(graphs.edges(inputs)))
    upstream = graphs.explore(inside.exits)
    consumed = {edge for node in inside.nodes for edge in node.next_functions}
    if not loss.exits or loss.exits & consumed or loss.nodes & (inside.nodes | upstream.nodes):
        raise Refusal("the loss reaches into the model, or past it, by other ways than through its outputs")
    if loss.leaves.keys() & (inside.leaves.keys() | upstream.leaves.keys()):
        raise Refusal("the model's weights reach the loss in more than one way, as when it is called twice")
    if graph.has_reentrant_checkpoint:
        raise Refusal("reentrant checkpointing hides which gradients are finished")
    if any(map(torch_private.acts_on_accumulation, graph.leaves.values())):
        raise Refusal("a hook acts on each gradient as it is finished, and may have updated weights")
    if ranks.has_peers() and any(map(_communicates, inside.nodes)):
        raise Refusal("the backward pass holds collectives of its own")
    return Cut({edge: outputs[edge] for edge in loss.exits}, loss, inside, upstream)


class Redo:
    def __init__(self, ticket: Ticket, call: ModelCall, ledger: Ledger, ddp: Ddp | None, keep_graph: bool) -> None:
        self._ticket, self._call, self._ledger, self._ddp, self._keep_graph = ticket, call, ledger, ddp, keep_graph

    def remedies(self, fault: Fault, scope: Scope, roots: Sequence[Edge], graph: Region) -> Iterator[Remedy[None]]:
        self._cut = cut = cut_at(self._ticket, self._call, roots, graph)
        if self._ledger.overlooks(graph.leaves.values()):
            raise Refusal("a gradient outside the model may or may not have been added to")
        if (
            not set(cut.outputs.values()) <= self._ticket.grads.keys()
            or not cut.loss.leaves.keys() <= self._ledger.finished()
        ):
            raise Refusal("a part of the loss's gradient was lost with the failed pass")
        kept = self._call.snapshot.replaced().values() if self._call.snapshot else ()
        if any(t.retains_grad or torch_private.has_gradient_hooks(t) for tensors in kept for t in tensors):
            raise Refusal("a tensor that was kept from inside the model waits for its gradient")
        for remedy in model.remedies(fault, self._call, scope, partial(self._again, fault, scope), in_backward=True):
            if fault.kind == "memory" and not self._keep_graph:  # the user's `loss` holds the old activations
                for node in cut.inside.nodes:
                    torch_private.release_saved_tensors(node)
            yield remedy

    def _again(self, fault: Fault, scope: Scope, forward: model.Forward) -> None:
        call = self._call
        assert call.conditions is not None
        with scope.running_backward(), call.conditions.revisiting():  # not another backward pass of the user's
            with call.conditions.forward():
                outputs = trees.tensors(call.again(forward))
                flagged = fault.attempted is not None and fault.attempted.caveats
                if call.sample and outputs and not flagged and not call.sample.matches(outputs[0]):
                    raise Refusal("the model's second forward pass gave another output than the first")
            self._finish(outputs)

    def _finish(self, outputs: list[Tensor]) -> None:
        cut, grads = self._cut, self._ticket.grads
        if len(outputs) != self._ticket.count:
            raise Refusal("the model's second forward pass gave another kind of output")
        places = [place for place in cut.outputs.values() if grads[place] is not None]
        roots = [outputs[place] for place in places]
        reached = graphs.explore(graphs.edges(outputs[place] for place in cut.outputs.values()))
        leaves = {**cut.inside.leaves, **cut.upstream.leaves}
        if not leaves.keys() <= reached.leaves.keys():
            raise Refusal("the model's second forward pass did not use the weights that the first one did")
        finished = self._ledger.finished()
        if unfinished := [leaf for key, leaf in leaves.items() if key not in finished and leaf.requires_grad]:
            backward: Callable[..., None] = torch.autograd.backward
            backward(roots, [grads[place] for place in places], retain_graph=self._keep_graph, inputs=unfinished)
        if self._ddp is not None and not torch_private.has_finished_reduction(self._ddp.wrapper):
            raise Refusal("DDP did not finish reducing the gradients")


def _communicates(node: torch.autograd.graph.Node) -> bool:
    code = torch_private.python_backward(node)
    return code is not None and any(word in name for name in code.co_names for word in _COLLECTIVES)
