"""One backward pass under guard."""

from __future__ import annotations

import contextlib
import math
import weakref
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from cudnn_guard import torch_private
from cudnn_guard.ops import reruns, shields
from cudnn_guard.recovery import graphs, ladder, ranks
from cudnn_guard.recovery.fault import Fault, Refusal
from cudnn_guard.recovery.graphs import Region
from cudnn_guard.recovery.ladder import Remedy
from cudnn_guard.recovery.model_call import ModelCall
from cudnn_guard.recovery.scope import Scope
from cudnn_guard.replay import redo, trust
from cudnn_guard.replay.awaiting import Ticket, output_edges
from cudnn_guard.replay.ledger import Ledger

_MAX_EXAMINED_CALLS = 4


@dataclass
class Request:
    """The arguments of the autograd engine."""

    roots: Sequence[Any]
    grads: Sequence[Tensor | None]
    keep_graph: bool
    create_graph: bool
    inputs: Sequence[Any]
    more: tuple[Any, ...]
    options: dict[str, Any]

    @property
    def accumulates(self) -> bool:
        """True for `backward`, false for `autograd.grad`."""
        return bool(self.options.get("accumulate_grad"))


class Backward:
    def __init__(self, engine: Callable[..., Any], request: Request, scope: Scope) -> None:
        self._engine, self.request, self._scope = engine, request, scope
        self._calls = {ticket: call for ref, call in list(scope.calls.items()) if (ticket := ref()) is not None}
        self._latest: Ticket | None = None
        self._graph: Region | None = None
        self._unproven = [(ticket, call) for ticket, call in self._calls.items() if not call.proven]
        self._off = next((call.off for call in self._calls.values() if call.off), None)
        self.ddp: ranks.Ddp | None = next((call.ddp for call in self._calls.values() if call.ddp), None)
        self.ledger = Ledger(self._leaves())
        self.left_out: set[int] = set()  # leaves that an earlier attempt has finished

    @property
    def graph(self) -> Region:
        if self._graph is None:
            self._graph = graphs.explore(graphs.edges(self.request.roots))
        return self._graph

    def run(self) -> Any:
        scope, steps = self._scope, self._scope.steps
        earned, passed = self._earned(), False
        if self._graph is not None:
            shields.shield_attention(self._graph.nodes, scope)
        try:
            for step in steps:
                step.before_backward(self)
            for ticket in self._calls:
                ticket.on_arrival = self._arrive
            result, passed = self._guarded(), True
        finally:
            self.ledger.close(keep_marks=any(not passed or step.looks_back for step in steps))
            self._arrive(None)
            for ticket in self._calls:
                ticket.on_arrival = None
            self._calls.clear()
        for known, size in earned:
            known.size = max(known.size, size)
        for step in steps:
            step.after_backward(self)
        return result

    def _guarded(self) -> Any:
        scope = self._scope
        with reruns.taking(reruns.Way(off=self._off), scope) if self._off else contextlib.nullcontext():
            try:
                with scope.running_backward():
                    return self._run_engine()
            except Exception as error:
                call = self._calls.get(self._latest) if self._latest else None
                if (fault := Fault.of(error, scope, call.inputs() if call else ())) is None:
                    raise
            fault.locate("backward", call.module if call else None)
            for step in scope.steps:
                step.backward_failed(self)
            return ladder.recover(fault, scope, self._remedies(fault, call))

    def _run_engine(self) -> Any:
        request, inputs = self.request, self.request.inputs
        if self.left_out and request.accumulates:
            inputs = tuple(leaf for leaf in inputs or self.graph.leaves.values() if id(leaf) not in self.left_out)
            if not inputs:
                return ()
        arguments = (request.roots, request.grads, request.keep_graph, request.create_graph, inputs)
        return self._engine(*arguments, *request.more, **request.options)

    def _remedies(self, fault: Fault, call: ModelCall | None) -> Iterator[Remedy[None]]:
        request = self.request
        if call is None or self._latest is None:
            raise Refusal("backward failed outside any model, and cannot be finished in place")
        if not request.accumulates or request.create_graph or request.inputs or self.left_out:
            raise Refusal("only a plain `backward()` can be finished in place")
        if reason := self.why_out_of_step(call):
            raise Refusal(reason)
        again = redo.Redo(self._latest, call, self.ledger, self.ddp, request.keep_graph)
        yield from again.remedies(fault, self._scope, graphs.edges(request.roots), self.graph)

    def why_out_of_step(self, call: ModelCall | None = None) -> str | None:
        if call is not None and (call.inventory.sharded or not call.alone):
            return "the model's passes hold collectives, so running them again would put this rank out of step"
        if self.ddp is None:
            unknown = "the gradients may be on their way to other ranks, through a wrapper that is not DDP"
            return unknown if ranks.has_peers() else None
        return self.ddp.obstacle

    def _arrive(self, ticket: Ticket | None) -> None:
        """Only the call that backward is in can be done again, so the one before lets go of its tensors."""
        latest = self._latest
        if latest is not None and latest is not ticket:
            latest.grads.clear()
            self._scope.calls.pop(weakref.ref(latest), None)
            self._calls.pop(latest, None)
            latest.on_arrival = None
        self._latest = ticket

    def _leaves(self) -> list[Tensor]:
        calls = list(self._calls.values())
        found: list[Tensor] = []
        for inventory in {id(call.inventory): call.inventory for call in calls}.values():
            found += inventory.parameters()
        for call in calls:
            strangers = (ref() for ref in trust.trust_in(call).strangers)
            found += [t for t in (*call.inputs(), *strangers) if t is not None and t.requires_grad and t.is_leaf]
        if (
            self._unproven or not calls or any(step.habits.goes_on and not step.obstacle for step in self._scope.steps)
        ):  # reading the whole graph costs too much to do at every step
            known = set(map(id, found))
            others = [leaf for key, leaf in self.graph.leaves.items() if key not in known]
            for _, call in self._unproven if others else ():
                trust.trust_in(call).meet(others)
            found += others
        return found

    def _earned(self) -> list[tuple[trust.Trust, int]]:
        """The trust that success will earn: for the models whose faults a slower remedy could cure."""
        unproven, self._unproven = self._unproven, []
        replayable = self.ddp is None and any(step.obstacle is None for step in self._scope.steps)
        earned = []
        for ticket, call in unproven if len(unproven) <= _MAX_EXAMINED_CALLS else ():
            with contextlib.suppress(Refusal):
                if self.why_out_of_step(call) or not self.request.accumulates:
                    continue
                if not (replayable and output_edges(ticket, self.graph.nodes)):
                    redo.cut_at(ticket, call, graphs.edges(self.request.roots), self.graph)
                earned.append((trust.trust_in(call), call.size))
        return earned


def scaled_loss(request: Request) -> bool:
    """Whether the loss is multiplied by a large power of two, as a GradScaler does."""
    root = request.roots[0] if request.roots else None
    factor = torch_private.multiplier(root.grad_fn) if isinstance(root, Tensor) else None
    return (
        factor is not None
        and not factor.dim()
        and 1 < (scale := float(factor)) < math.inf
        and not int(scale) & (int(scale) - 1)
    )
