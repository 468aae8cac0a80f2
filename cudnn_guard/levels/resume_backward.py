"""Finishing a backward pass that failed inside a model, without the user's code.

The gradient that reached the model's output is known. So the model runs forward once more, and that gradient goes
through the new graph to the leaves that the failed pass had not finished. DDP's reducer stays in mid-flight, and gets
each parameter once.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from cudnn_guard import torch_private
from cudnn_guard.diagnosis.errors import FaultKind
from cudnn_guard.engine import cache
from cudnn_guard.engine.fault import Fault
from cudnn_guard.engine.plan import Call, Plan, Priority, applied_to_backward
from cudnn_guard.engine.scope import Scope
from cudnn_guard.engine.target import Attempt
from cudnn_guard.levels.module import ModelTarget
from cudnn_guard.state import graphs, ranks, tensors, trees
from cudnn_guard.state.backward_pass import BackwardPass
from cudnn_guard.state.checksums import Sample
from cudnn_guard.state.effects.check import Restored, SideEffectCheck
from cudnn_guard.state.errors import NotApplicable, SideEffect
from cudnn_guard.state.graphs import Edge, Region
from cudnn_guard.state.model_call import ModelCall
from cudnn_guard.state.output_grads import OutputGradHook, output_edges
from cudnn_guard.torch_private import interception

_DIFFERS = "the model's second forward pass gave another output than the first"
_REENTRANT = "reentrant checkpointing hides which gradients are finished"
_ONLY_EXACT: Priority = (True, 0.0)
_COLLECTIVES = ("all_reduce", "all_gather", "reduce_scatter", "all_to_all", "broadcast", "distributed")


@dataclass
class GraphParts:
    """A graph in three parts: the loss, one model call, and what made that call's inputs."""

    outputs: dict[Edge, int]  # those that the loss uses
    loss: Region
    inside: Region
    upstream: Region


def split_graph(hook: OutputGradHook, call: ModelCall, backward: BackwardPass) -> GraphParts:
    """Raise `NotApplicable` unless all that flows to the model and beyond passes through its outputs."""
    if reason := backward.why_out_of_step(call):
        raise NotApplicable(reason)
    graph = backward.graph
    outputs = output_edges(hook, graph.nodes)
    loss = graphs.explore(graphs.edges(backward.roots), outputs)
    inside = graphs.explore(loss.exits, set(graphs.edges(call.inputs())))
    upstream = graphs.explore(inside.exits)
    consumed = {edge for node in inside.nodes for edge in node.next_functions}
    if not loss.exits or loss.exits & consumed or loss.nodes & (inside.nodes | upstream.nodes):
        raise NotApplicable("the loss reaches into the model, or past it, by other ways than through its outputs")
    if loss.leaves.keys() & (inside.leaves.keys() | upstream.leaves.keys()):
        raise NotApplicable("the model's weights reach the loss in more than one way, as when it is called twice")
    if graph.has_reentrant_checkpoint:
        raise NotApplicable(_REENTRANT)
    if reason := backward.why_untracked():
        raise NotApplicable(reason)
    if ranks.has_peers() and any(map(_communicates, inside.nodes)):
        raise NotApplicable("the backward pass holds collectives of its own")
    return GraphParts({edge: outputs[edge] for edge in loss.exits}, loss, inside, upstream)


class BackwardTarget(ModelTarget):
    """A model's forward pass, followed by what is left of its backward pass."""

    rerun_action = "Ran the model's forward and backward again"
    _parts: GraphParts | None = None
    _is_repeatable = False  # whether a second forward pass has been shown to give what the first did

    def __init__(self, hook: OutputGradHook, call: ModelCall, backward: BackwardPass, scope: Scope) -> None:
        super().__init__(call, scope)
        self._hook, self._backward = hook, backward

    def check(self, fault: Fault) -> None:
        backward = self._backward
        self.call.check_repeatable()
        if backward.graph.has_reentrant_checkpoint:  # which a failed attempt may be the first to show
            raise NotApplicable(_REENTRANT)
        if self._parts is not None:
            return
        if not backward.is_plain:
            raise NotApplicable("only a plain `backward()` can be finished in place")
        parts = split_graph(self._hook, self.call, backward)
        arrived = set(parts.outputs.values()) <= self._hook.grads.keys()
        if not arrived or not parts.loss.leaves.keys() <= backward.tracker.finished():
            raise NotApplicable("a part of the loss's gradient was lost with the failed pass, or was too large to keep")
        kept = trees.tensors([value for _, _, value in self.call.check_repeatable().snapshot.changes()])
        if any(tensor.retains_grad or torch_private.has_gradient_hooks(tensor) for tensor in kept):
            raise NotApplicable("a tensor that was kept from inside the model waits for its gradient")
        self._parts = parts

    def ceiling(self, fault: Fault) -> Priority | None:
        """The loss has seen this forward pass, so no plan may change it."""
        return min(super().ceiling(fault) or _ONLY_EXACT, _ONLY_EXACT)

    @contextlib.contextmanager
    def rerun(self, attempt: Attempt) -> Iterator[Call]:
        assert self._parts is not None
        attempt.check_exact()
        if attempt.fault.kind is FaultKind.MEMORY and not self._backward.keep_graph:
            for node in self._parts.inside.nodes:  # the user's `loss` holds the old activations
                torch_private.release_saved_tensors(node)
        yield partial(self.scope.run_backward, partial(self._run, attempt, self._parts))  # the same pass to the user

    def _run(self, attempt: Attempt, parts: GraphParts) -> None:
        try:
            if not self._is_repeatable and not self.call.index.compiled:
                self._compare_with_first_run()
            outputs = self._forward_again(attempt.plans)
            if self.call.sample and not self.call.sample.matches(outputs[0], tensors.rounding(outputs[:1])):
                raise NotApplicable(_DIFFERS)
            used = {place: outputs[place] for place in parts.outputs.values()}
            del outputs  # such as the logits and the cache beside a loss
            with applied_to_backward(attempt.plans, self):
                SideEffectCheck(Restored()).run(partial(self._finish, used, parts))
        except SideEffect as refusal:
            self.call.retry_blocker = str(refusal)
            raise

    def _compare_with_first_run(self) -> None:
        """The same kernels give the same bits. Less would hide a setting that the program has changed since."""
        first, plans = self.call.sample, cache.in_force(self)
        with contextlib.ExitStack() as stack:
            if not any(plan.by_shape for plan in plans):  # only micro-batches change the kernels, and they need a graph
                stack.enter_context(torch.autograd.graph.saved_tensors_hooks(_nothing, _nothing))
            kept = [plan for plan in plans if plan.by_shape or not plan.saves_memory]
            # A dispatch mode changes some kernels, and others round differently each time.
            runs = (self._forward_again(kept, checked=not number)[0] for number in range(3))
            differs = first and not first.matches(next(runs), 0.0) and not first.matches(second := next(runs), 0.0)
            if differs and Sample(second).matches(next(runs), 0.0):
                self.call.retry_blocker = _DIFFERS
                raise NotApplicable(_DIFFERS)
        self._is_repeatable = True

    def _forward_again(self, plans: Sequence[Plan[Any]], checked: bool = True) -> list[Tensor]:
        """The outputs of one more forward pass, which leaves nothing else behind."""
        rollback = self.call.check_repeatable()

        def from_the_start() -> list[Tensor]:
            rollback.restore()
            return trees.tensors(self.forward_with(plans))

        with rollback.revisiting(self.call.arguments), rollback.forward_modes():
            check = SideEffectCheck(rollback.restored())
            outputs = check.run(from_the_start) if checked else from_the_start()
            if check.path.has_compiled_code:  # which has run eagerly
                del outputs
                outputs = from_the_start()
        if len(outputs) != self._hook.count:
            raise NotApplicable("the model's second forward pass gave another kind of output")
        return outputs

    def _finish(self, outputs: dict[int, Tensor], parts: GraphParts) -> None:
        backward, grads = self._backward, self._hook.grads
        places = [place for place in parts.outputs.values() if grads[place] is not None]
        reached = graphs.explore(graphs.edges(outputs.values()))
        leaves = {**parts.inside.leaves, **parts.upstream.leaves}
        if not leaves.keys() <= reached.leaves.keys():
            raise NotApplicable("the model's second forward pass did not use the weights that the first one did")
        finished = backward.tracker.finished()
        if unfinished := [leaf for key, leaf in leaves.items() if key not in finished and leaf.requires_grad]:
            roots, seeds = [outputs[place] for place in places], [grads[place] for place in places]
            # The hooks on the first outputs, such as Lightning Fabric's, have had their turn at these gradients.
            with interception.intercepting_ops(self.guards_ops), torch_private.gradient_hooks_muted(roots):
                torch.autograd.backward(roots, seeds, backward.keep_graph, inputs=unfinished)
        if backward.ddp is not None and not torch_private.has_finished_reduction(backward.ddp.wrapper):
            raise NotApplicable("DDP did not finish reducing the gradients")


def _communicates(node: torch.autograd.graph.Node) -> bool:
    code = torch_private.python_backward(node)
    return code is not None and any(word in name for name in code.co_names for word in _COLLECTIVES)


def _nothing(_: Any) -> Any:
    return None
