"""A module's call in slices, as one node of the graph.

Each slice's graph is dropped at once and made again in backward, but for the last one's where there is room. The
gradients of all slices reach a parameter as one sum, so accumulation, hooks and DDP's reducer see what they would see
of the whole batch.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from cudnn_guard import torch_private
from cudnn_guard.ops import reruns
from cudnn_guard.recovery import graphs, ladder, trees
from cudnn_guard.recovery.announcement import Outcome
from cudnn_guard.recovery.fault import Fault
from cudnn_guard.recovery.inventory import inventory_of
from cudnn_guard.recovery.ladder import Remedy
from cudnn_guard.recovery.model_call import Arguments, Conditions
from cudnn_guard.recovery.randomness import RandomState
from cudnn_guard.recovery.scope import Echo, Scope, inside_model, is_quiet
from cudnn_guard.recovery.snapshot import Snapshot
from cudnn_guard.slicing import cuts, leeway, sizing
from cudnn_guard.slicing.probe import Layout
from cudnn_guard.slicing.statistics import Statistics
from cudnn_guard.slicing.totals import Totals

Gradients = Sequence[Tensor | None]
Graph = tuple[list[Tensor], list[Tensor]]  # a slice's inputs and outputs

_NOT_REPEATED = (
    "The GPU ran out of memory, so cudnn_guard ran the model in slices, which are computed again in backward. But the "
    "model now gives another output: a hook or a setting has changed since the forward pass. Use a smaller batch."
)
REDRAWN = "For one step, backward used other slices than forward, so its gradient is an approximation."


class SlicedCall:
    def __init__(
        self, module: Module, run: Callable[..., Any], layout: Layout, count: int, scope: Scope, size: sizing.Sizing
    ) -> None:
        self._module, self._run, self._layout = module, run, layout
        self._slices = cuts.divide(layout.batch, count)
        self._home, self._quiet = Echo(scope), is_quiet()
        self._inventory = inventory_of(module)
        self._snapshot = Snapshot(self._inventory)
        self._conditions = Conditions(self._inventory)
        self._randoms = {0: RandomState.capture()}  # by a slice's first row
        self._size = size
        self._reading: leeway.Reading | None = None  # at the end of forward
        self._may_keep = scope.retrying is None and not scope.probing and "release_memory" in scope.settings.remedies
        self._sample: trees.Sample | None = None  # of the first slice; checking it synchronises, so it is seldom taken

    def forward(self, arguments: Arguments, rehearse: bool) -> Any:
        """With `rehearse`, the first slice also runs backward, so that a size that will not fit fails here."""
        ladder.dispensable.clear()  # an earlier call's graph has the room that these slices need
        layout, statistics = self._layout, Statistics([self._inventory])
        inputs = trees.tensors(arguments)
        self._skeleton = trees.copy_tree(arguments, lambda _: torch.empty(0, device="meta"))
        self._input_spans = list(cuts.spans(arguments, layout.inputs))
        whole: Any = None
        leaves: dict[int, Tensor] = {}
        learns: list[bool] = []
        for rows in self._slices:
            if rows.start:
                self._snapshot.restore(counters_too=True)
            output, found, flags = self._forward_slice(arguments, rows, rehearse)
            whole = cuts.insert(whole, output, layout.outputs, rows, layout.batch)
            del output
            leaves.update(found)
            learns += flags
            statistics.add(len(rows))
        statistics.write()
        if not any(learns):
            return whole
        self._output_spans = list(cuts.spans(whole, layout.outputs))
        self._learns = self._whole_flags(learns)
        self._weights = [id(parameter) for parameter in self._module.parameters()]
        joined = iter(_Node.apply(self, trees.tensors(whole), *inputs, *leaves.values()))  # type: ignore[no-untyped-call]
        return trees.map_tensors(lambda _: next(joined), whole)

    def _forward_slice(
        self, arguments: Arguments, rows: range, rehearse: bool
    ) -> tuple[Any, dict[int, Tensor], list[bool]]:
        part, own = self._part(arguments, rows, attached=False)
        output = self._call(part, rows, self._quiet)
        outputs = trees.tensors(output)
        leaves = graphs.leaves_of(outputs)
        if rehearse and leaves and not rows.start:
            self._sample = trees.Sample(outputs[0])
            sizing.rehearse_backward(outputs, list(leaves.values()), self._layout.batch / len(rows), summed=True)
        if leaves and rows == self._slices[-1]:
            self._reading = leeway.read_for((*outputs, *leaves.values()))
            if self._may_keep and not rehearse and self._reading and self._size.leeway.allows(self._reading):
                ladder.dispensable[self] = own, outputs
        for tensor in own:
            leaves.pop(id(tensor), None)
        return trees.map_tensors(Tensor.detach, output), leaves, [tensor.requires_grad for tensor in outputs]

    def _whole_flags(self, flags: list[bool]) -> list[bool]:
        """Which tensors of the whole output have a graph, from those of the slices' outputs in their order."""
        whole, given = [False] * len(self._output_spans), iter(flags)
        for rows in self._slices:
            for index, span in enumerate(self._output_spans):
                if span.is_in(rows):
                    whole[index] |= next(given)
        return whole

    def _part(self, arguments: Arguments, rows: range, attached: bool) -> tuple[Arguments, list[Tensor]]:
        part = cuts.select(arguments, self._layout.inputs, rows, self._layout.batch)
        part = trees.map_tensors(partial(_alias, attached=attached), part)
        return part, trees.tensors(part)

    def _call(self, part: Arguments, rows: range, quiet: bool) -> Any:
        if rows.start not in self._randoms:
            # Python's and NumPy's numbers are drawn once for a batch, or the probe would have failed.
            first = self._randoms[0]
            self._randoms[rows.start] = replace(RandomState.capture(), python=first.python, numpy=first.numpy)
        self._randoms[rows.start].restore()  # in forward too: only then does cuDNN seed an RNN's dropout anew
        with inside_model(quiet):
            return self._run(*part[0], **part[1])

    def backward(self, saved: Sequence[Tensor], grads: Gradients) -> Gradients:
        if self._weights != [id(parameter) for parameter in self._module.parameters()]:
            raise RuntimeError("cudnn_guard ran this model in slices, and its parameters were replaced before backward")
        if self._reading is not None:
            self._size.leeway.learn(self._reading)
            self._reading = None
        scope = self._home.scope()
        run = partial(self._backward, saved, grads, scope)
        try:
            return run(reruns.Way(), len(self._slices))
        except Exception as error:
            if (fault := Fault.of(error, scope, saved)) is None:
                raise
        fault.operation = replace(fault.operation, phase="backward")
        return ladder.recover(fault, scope, self._remedies(fault, run))

    def _remedies(self, fault: Fault, run: Callable[..., Gradients]) -> Iterator[Remedy[Gradients]]:
        layout, count = self._layout, len(self._slices)
        same = partial(run, count=count)
        yield from reruns.remedies(fault, "Ran the slices' backward again", same, [], self._inventory.compiled, None)
        most = layout.most_slices(fault.scope.settings.min_batch)
        while fault.kind != "cudnn" and count < most:
            count = min(sizing.more_than(count), most)
            action = f"Ran backward in {sizing.describe(layout.batch, count)}, as the model will from now on."
            outcome = Outcome("split_batch", action, [*layout.caveats, REDRAWN] if layout.caveats else [])
            yield Remedy(outcome, partial(run, reruns.Way(), count), partial(setattr, self._size, "count", count))
        fault.exhausted.add("slices")

    def _backward(
        self, saved: Sequence[Tensor], grads: Gradients, scope: Scope, way: reruns.Way, count: int
    ) -> Gradients:
        inputs = iter(saved)
        arguments = trees.copy_tree(self._skeleton, lambda _: next(inputs))
        totals = Totals(saved, self._input_spans, self._layout.batch)
        with (
            self._conditions.revisiting(),
            reruns.taking(way, scope),
            torch_private.gradient_hooks_muted(totals.leaves),
        ):
            kept: Graph | None = ladder.dispensable.pop(self, None)
            # That graph is attached to no input, and may lack shields.
            if torch.is_grad_enabled() or scope.careful or count != len(self._slices):
                kept = None
            # The last goes first even if it was not kept, so that the sums' rounding does not depend on the room.
            for rows in reversed(cuts.divide(self._layout.batch, count)):
                self._add(kept or self._recompute(arguments, rows, scope.careful), rows, grads, totals)
                kept = None
        return totals.values

    def _recompute(self, arguments: Arguments, rows: range, careful: bool) -> Graph:
        self._snapshot.restore(counters_too=True)
        attached = torch.is_grad_enabled()
        with self._conditions.forward():
            part, own = self._part(arguments, rows, attached)
            outputs = trees.tensors(self._call(part, rows, self._quiet and not careful))
            if self._sample and rows == self._slices[0] and not self._sample.matches(outputs[0]):
                raise RuntimeError(_NOT_REPEATED)
        return own, outputs

    def _add(self, graph: Graph, rows: range, grads: Gradients, totals: Totals) -> None:
        own, outputs = graph
        incoming = [(span, grad) for span, grad in zip(self._output_spans, grads, strict=True) if span.is_in(rows)]
        pairs = [
            (output, span.of(grad, rows, self._layout.batch))
            for output, (span, grad) in zip(outputs, incoming, strict=True)
            # An output that is the same for all rows counts once.
            if grad is not None and output.requires_grad and (span != cuts.Span() or not rows.start)
        ]
        totals.add(pairs, own, rows, create_graph=torch.is_grad_enabled())

    def constants(self, outputs: list[Tensor]) -> list[Tensor]:
        return [output for output, learns in zip(outputs, self._learns, strict=True) if not learns]


class _Node(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: SlicedCall, outputs: list[Tensor], *inputs: Tensor) -> tuple[Tensor, ...]:
        ctx.call = call
        ctx.save_for_backward(*(tensor.clone() if tensor.is_inference() else tensor for tensor in inputs))
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(*call.constants(outputs))
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> Any:
        return None, None, *ctx.call.backward(ctx.saved_tensors, grads)


def _alias(tensor: Tensor, attached: bool) -> Tensor:
    if not tensor.requires_grad:
        return tensor
    return tensor.view_as(tensor) if attached else tensor.detach().requires_grad_()


torch_private.hide_from_dynamo(_Node.backward.__code__, callees_too=True)
