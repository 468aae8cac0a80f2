"""A module's call in micro-batches, as one node of the graph.

Each micro-batch's graph is dropped at once and made again in backward, but for the last one's where there is room. The
gradients of all reach a parameter as one sum, so accumulation, hooks and DDP's reducer see what they would see of the
whole batch.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.nn import Module
from torch.overrides import TorchFunctionMode

from cudnn_guard import torch_private
from cudnn_guard.diagnosis.errors import FaultKind
from cudnn_guard.engine import escalation, retry
from cudnn_guard.engine.fault import Fault
from cudnn_guard.engine.in_model import run_in_model
from cudnn_guard.engine.plan import Call, Plan, applied
from cudnn_guard.engine.scope import SavedScope, Scope
from cudnn_guard.engine.target import Attempt, Target
from cudnn_guard.levels.module import dry_run_backward
from cudnn_guard.microbatch import batch_dims, counts, headroom, mutated_args, probe_run
from cudnn_guard.microbatch.grad_sums import GradSums
from cudnn_guard.microbatch.probe import SplitSpec
from cudnn_guard.microbatch.running_stats import RunningStats
from cudnn_guard.microbatch.verification import Verifier
from cudnn_guard.state import device_memory, graphs, tensors, trees
from cudnn_guard.state.checksums import Sample
from cudnn_guard.state.errors import NotApplicable
from cudnn_guard.state.module_index import index_of
from cudnn_guard.state.rng import RandomState
from cudnn_guard.state.rollback import Rollback
from cudnn_guard.state.trees import Arguments
from cudnn_guard.torch_private import interception

Gradients = Sequence[Tensor | None]
Graph = tuple[list[Tensor], list[Tensor]]  # a micro-batch's inputs and outputs

_SLACK = 0.1  # of the memory in use, since gaps in torch's cache differ from pass to pass
_NOT_REPEATED = (
    "CUDA out of memory, and micro-batches cannot cure it: backward runs their forward pass again, which has given "
    "other values this time. The program may have changed a setting in between."
)


class Owner(Protocol):
    """The plan that a call in micro-batches belongs to."""

    count: int
    headroom: headroom.Headroom


class MicroBatchCall:
    """One call of a module, from its forward pass to its backward pass."""

    def __init__(
        self, module: Module, run: Callable[..., Any], spec: SplitSpec, count: int, scope: Scope, owner: Owner
    ) -> None:
        self.module, self._run, self.spec, self.owner = module, run, spec, owner
        self.parts = batch_dims.divide(spec.batch, count)
        self._saved_scope, self._guards_ops = SavedScope(scope), interception.ops_are_intercepted()
        self.rollback = Rollback.of(index_of(module, fresh=True))
        self._randoms = {0: RandomState.capture()}  # by a micro-batch's first row
        self._stats: headroom.AllocatorStats | None = None  # at the end of forward
        self._may_keep = scope.retrying is None and not scope.dry_run and scope.settings.allows("release_memory")
        self._samples: dict[range, Sample] = {}
        self._numbers: list[float] | None = None  # that the first micro-batch has computed with
        self.is_repeatable, self._was_alone = True, not self.rollback.other_thread()

    def forward(self, arguments: Arguments, first_use: bool) -> Any:
        """Run the micro-batches. At the `first_use` one also runs backward, so that too large a size fails here."""
        mutated_args.check_apart(arguments, self.spec.mutated, self.rollback.snapshot)
        return mutated_args.write_back(arguments, self.spec.mutated, self._forward(arguments, first_use))

    def _forward(self, arguments: Arguments, first_use: bool) -> Any:
        device_memory.dispensable.entries.clear()  # an earlier call's graph has the room that these need
        torch.clear_autocast_cache()  # its casts are nodes of an earlier call's graph
        spec, statistics = self.spec, RunningStats([self.rollback.snapshot.index])
        inputs = trees.tensors(arguments)
        self._skeleton = trees.copy_tree(arguments, lambda _: torch.empty(0, device="meta"))
        self._input_spans = list(batch_dims.spans(arguments, spec.inputs))
        verifier = Verifier(self.module, spec, self.rollback)
        whole: Any = None
        leaves: dict[int, Tensor] = {}
        learns: list[bool] = []
        for rows in self.parts:
            output, found, flags = self._forward_part(arguments, rows, first_use, verifier)
            verifier.see_output(output)
            whole = batch_dims.insert(whole, output, spec.outputs, rows, spec.batch)
            del output
            leaves.update(found)
            learns += flags
            statistics.add(len(rows))
        statistics.write()
        verifier.conclude(whole, len(self.parts), partial(self._prepare, arguments))
        self._stats = self._stats and headroom.read(self._stats.device)  # what that has allocated is not the loss's
        if not any(learns):
            return whole
        self._output_spans = list(batch_dims.spans(whole, spec.outputs))
        self._learns = self._whole_flags(learns)
        joined = iter(_Function.apply(self, trees.tensors(whole), *inputs, *leaves.values()))  # type: ignore[no-untyped-call]
        return trees.map_tensors(lambda _: next(joined), whole)

    def _forward_part(
        self, arguments: Arguments, rows: range, first_use: bool, verifier: Verifier
    ) -> tuple[Any, dict[int, Tensor], list[bool]]:
        part, own = self._select(arguments, rows, attached=False)
        first_node = probe_run.next_node_number(self.module)
        self._rewind(rows.start)
        with self._numbers_noted() if not rows.start else contextlib.nullcontext(self._numbers) as self._numbers:
            output = verifier.run(partial(self._call, part), len(rows))
        outputs = trees.tensors(output)
        if not rows.start:
            verifier.see_graph(graphs.explore(graphs.edges(outputs)), first_node)
        if leaves := graphs.leaves_of(outputs):
            self._samples.update({rows: Sample(outputs[0])} if tensors.is_plain(outputs[0]) else {})
            if first_use and not rows.start:
                self._try_backward(outputs, list(leaves.values()), len(rows))
            if rows == self.parts[-1]:
                self._stats = headroom.read_for((*outputs, *leaves.values()))
                if self._may_keep and not first_use and self._stats and self.owner.headroom.allows(self._stats):
                    device_memory.dispensable.put(self, (own, outputs))
        for tensor in own:
            leaves.pop(id(tensor), None)
        return trees.map_tensors(Tensor.detach, output), leaves, [tensor.requires_grad for tensor in outputs]

    def _try_backward(self, outputs: list[Tensor], leaves: list[Tensor], rows: int) -> None:
        """Under batch norm or dropout, backward cannot go on in smaller micro-batches. So it must fit with ease."""
        spec, device = self.spec, leaves[0].device
        is_final = spec.caveats and len(self.parts) < spec.most(self._saved_scope.scope().settings.min_batch)
        size = int(_SLACK * device_memory.stats_of(device).allocated) if is_final else 0
        slack = torch.empty(size, dtype=torch.uint8, device=device)
        dry_run_backward(outputs, leaves, spec.batch / rows, summed=True)
        del slack

    def _prepare(self, arguments: Arguments, rows: Sequence[int]) -> Call:
        part = batch_dims.select(arguments, self.spec.inputs, rows, self.spec.batch)
        self._rewind(0)
        return lambda: trees.map_tensors(Tensor.detach, self._call(part))

    def _whole_flags(self, flags: list[bool]) -> list[bool]:
        """Which tensors of the whole output have a graph, from those of the micro-batches' outputs in their order."""
        whole, given = [False] * len(self._output_spans), iter(flags)
        for rows in self.parts:
            for index, span in enumerate(self._output_spans):
                if span.is_in(rows):
                    whole[index] |= next(given)
        return whole

    def _select(self, arguments: Arguments, rows: range, attached: bool) -> tuple[Arguments, list[Tensor]]:
        part = batch_dims.select(arguments, self.spec.inputs, rows, self.spec.batch)
        part = trees.map_tensors(partial(_alias, attached=attached), part)
        return part, trees.tensors(part)

    def _rewind(self, first_row: int) -> None:
        if other := self.rollback.restore(random=False):  # then it changes nothing, unless that thread is a new one
            if self._was_alone and (any(self.rollback.snapshot.changes()) or self.spec.draws):
                self.is_repeatable = False
                raise torch.cuda.OutOfMemoryError(f"CUDA out of memory, and {other}.")
            return
        if first_row not in self._randoms:
            # Python's and NumPy's numbers are drawn once for a batch, or the probe would have failed.
            first = self._randoms[0]
            self._randoms[first_row] = replace(
                RandomState.capture(python=False), python=first.python, numpy=first.numpy
            )
        self._randoms[first_row].restore()  # in forward too: only then does cuDNN seed an RNN's dropout anew

    def _call(self, part: Arguments, guards_ops: bool = False) -> Any:
        part = mutated_args.with_copies(part, self.spec.mutated)
        return run_in_model(self._run, part, guards_ops=self._guards_ops or guards_ops)

    @contextlib.contextmanager
    def _numbers_noted(self) -> Iterator[list[float]]:
        """A small change to a setting may hide in the output's rounding, but not in these."""
        mode = _Numbers()
        with mode if torch.is_grad_enabled() and not self.spec.is_compiled else contextlib.nullcontext():
            yield mode.values

    def backward(self, saved: Sequence[Tensor], grads: Gradients) -> Gradients:
        if self._stats is not None:
            self.owner.headroom.learn(self._stats)
            self._stats = None
        target = MicroBatchBackward(self, saved, grads, self._saved_scope.scope())
        try:
            return target.run(len(self.parts))
        except Exception as error:
            if (fault := escalation.examine(error, target.scope, saved)) is None:
                raise
        fault.locate("backward", self.module, training=True)
        sums: Gradients = retry.recover(fault, target)
        return sums

    def sum_gradients(self, saved: Sequence[Tensor], grads: Gradients, scope: Scope, count: int) -> Gradients:
        inputs = iter(saved)
        arguments = trees.copy_tree(self._skeleton, lambda _: next(inputs))
        sums = GradSums(saved, self._input_spans, self.spec.batch)
        with self.rollback.revisiting(arguments), torch_private.gradient_hooks_muted(sums.leaves):
            kept: Graph | None = device_memory.dispensable.get(self)
            device_memory.dispensable.entries.pop(id(self), None)
            # That graph is attached to no input, and its operations may not be guarded.
            if torch.is_grad_enabled() or scope.guards_all_ops or count != len(self.parts):
                kept = None
            # The last goes first even if it was not kept, so that the sums' rounding does not depend on the room.
            for rows in reversed(batch_dims.divide(self.spec.batch, count)):
                self._add(kept or self._recompute(arguments, rows, scope), rows, grads, sums)
                kept = None
        return sums.values

    def _recompute(self, arguments: Arguments, rows: range, scope: Scope) -> Graph:
        attached = torch.is_grad_enabled()
        with self.rollback.forward_modes():
            part, own = self._select(arguments, rows, attached)
            self._rewind(rows.start)
            with self._numbers_noted() as numbers:
                outputs = trees.tensors(self._call(part, scope.guards_all_ops))
            sample, rounding = self._samples.get(rows), tensors.rounding(outputs[:1])
            differs = not rows.start and not self.spec.is_in_doubt and numbers != self._numbers
            if differs or (sample is not None and not sample.matches(outputs[0], rounding)):
                self.is_repeatable = False
                raise torch.cuda.OutOfMemoryError(_NOT_REPEATED)
        return own, outputs

    def _add(self, graph: Graph, rows: range, grads: Gradients, sums: GradSums) -> None:
        own, outputs = graph
        incoming = [(span, grad) for span, grad in zip(self._output_spans, grads, strict=True) if span.is_in(rows)]
        pairs = [
            (output, span.of(grad, rows, self.spec.batch))
            for output, (span, grad) in zip(outputs, incoming, strict=True)
            # An output that is the same for all rows counts once.
            if grad is not None and output.requires_grad and (span != batch_dims.Span() or not rows.start)
        ]
        sums.add(pairs, own, rows, create_graph=torch.is_grad_enabled())

    def constants(self, outputs: list[Tensor]) -> list[Tensor]:
        return [output for output, learns in zip(outputs, self._learns, strict=True) if not learns]


class MicroBatchBackward(Target):
    """The backward pass of such a call. It changes nothing until it has succeeded."""

    rerun_action = "Ran the backward pass of the micro-batches again"
    key = "micro-batches"

    def __init__(self, call: MicroBatchCall, saved: Sequence[Tensor], grads: Gradients, scope: Scope) -> None:
        self.call, self.scope, self.owner = call, scope, call.module
        self.run = partial(call.sum_gradients, saved, grads, scope)

    def check(self, fault: Fault) -> None:
        if not self.call.is_repeatable:
            raise NotApplicable("the micro-batches' forward pass cannot be repeated")

    @contextlib.contextmanager
    def rerun(self, attempt: Attempt) -> Iterator[Call]:
        with (
            applied(attempt.plans, self, partial(self.run, len(self.call.parts))) as call,
            interception.intercepting_ops(self.scope.guards_all_ops or interception.ops_are_intercepted()),
        ):
            yield call

    def addresses(self, plan: Plan[Any]) -> list[Any]:
        return [(self.owner, (None, None))]  # the model's own


@dataclass
class SmallerMicroBatches(Plan[MicroBatchBackward]):
    """That backward pass in more micro-batches than the forward pass had."""

    remedy = "split_batch"
    lasting = False

    count: int

    @classmethod
    def propose(cls, fault: Fault, target: MicroBatchBackward) -> Iterator[SmallerMicroBatches]:
        spec, last = target.call.spec, fault.last(cls)
        count, most = last.count if last else len(target.call.parts), spec.most(fault.settings.min_batch)
        # Batch norm and dropout would not give what the loss has seen.
        if fault.kind is not FaultKind.CUDNN and count < most and not spec.caveats:
            count = min(counts.more_than(count), most)
            action = f"Ran backward in {counts.describe(spec.batch, count)}, as the model will from now on."
            yield cls(count, cost=1.1, action=action)

    def wrap(self, call: Call, target: MicroBatchBackward) -> Call:
        return partial(target.run, self.count)

    def conclude(self, target: MicroBatchBackward) -> None:
        target.call.owner.count = self.count


class _Numbers(TorchFunctionMode):
    """A function mode that notes the floats that torch's functions are given."""

    def __init__(self) -> None:
        super().__init__()
        self.values: list[float] = []

    def __torch_function__(self, function: Any, types: object, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        self.values += [each for each in (*args, *(kwargs or {}).values()) if type(each) is float and each == each]
        return function(*args, **(kwargs or {}))


class _Function(torch.autograd.Function):
    """The node of such a call in the graph."""

    @staticmethod
    def forward(ctx: Any, call: MicroBatchCall, outputs: list[Tensor], *inputs: Tensor) -> tuple[Tensor, ...]:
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


torch_private.hide_from_dynamo(_Function.backward.__code__, callees_too=True)
