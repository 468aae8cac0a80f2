"""Work on a part of the batch at a time: an operation in chunks, a model or a step in micro-batches."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch

from cudnn_guard import torch_private
from cudnn_guard.allocator import fallback
from cudnn_guard.diagnosis.errors import FaultKind
from cudnn_guard.engine import cache
from cudnn_guard.engine.fault import Fault, requested_bytes
from cudnn_guard.engine.plan import Call, Plan
from cudnn_guard.engine.target import Target
from cudnn_guard.levels.module import ModelTarget
from cudnn_guard.levels.operation import OpTarget
from cudnn_guard.levels.step import StepTarget
from cudnn_guard.memory import reclaim
from cudnn_guard.microbatch import accumulation, candidates, counts, specs
from cudnn_guard.microbatch.accumulation import Accumulated
from cudnn_guard.microbatch.function import MicroBatchBackward, SmallerMicroBatches
from cudnn_guard.microbatch.runner import MicroBatched, Tier, has_declined
from cudnn_guard.ops.call import Call as OpCall
from cudnn_guard.ops.pairwise import Pairwise
from cudnn_guard.state.model_call import rnn_dropout_caveats

ADVICE = "If the logits or the loss hold most of the memory, `@cudnn_guard(accumulate=...)` splits those too."
_CHUNKS_COST = 1.6  # for memory: they free a workspace only, so they come after what frees activations
_PAIRWISE_COST = 0.8  # chunks free nearly all that such an operation takes, so they come before any other plan
_MOST_LACK = 8.0  # beyond it, other tensors are more likely to have filled the GPU than the batch
_MOST_LACK_IN_THREADS = 3.0
_LAST_RESORT = 20.0  # for an error that may have nothing to do with size


@dataclass
class Chunked(Plan[OpTarget]):
    """One layer's operation, in one phase, in chunks of a given size."""

    remedy = "split_batch"

    size: int
    least: int = 0  # smaller calls run whole

    def wrap(self, call: Call, target: OpTarget) -> Call:
        """Each chunk runs as the plans beneath want it, which may be without cuDNN."""
        inner = call if isinstance(call, OpCall) else target.call
        return partial(target.op.in_chunks_of, inner, self.size, target.scope.settings.min_batch)

    def suits(self, target: object) -> bool:
        if not isinstance(target, OpTarget) or target.op.size(target.call) <= max(self.size, self.least - 1):
            return False
        return bool(self.caveats) or not target.op.caveats(target.call)  # it was found without dropout

    def relaxed(self, target: OpTarget) -> Iterable[None]:
        # A recomputation must save what the forward pass saved.
        return [] if target.is_checkpointed or target.op.chunks_needed(target.call) > 1 else [None]


@dataclass
class FindChunks(Plan[Target]):
    """The same call again, at a cost that lets the operations inside try chunks."""

    remedy = "split_batch"
    lasting = False
    covers_backward = True

    def context(self, target: Target) -> contextlib.AbstractContextManager[object]:
        return target.scope.changed(guards_all_ops=True)


def plans(fault: Fault, target: Target) -> Iterator[Plan[Any]]:
    if fault.silent:
        return
    if fault.overflowed:
        yield from _after_overflow(fault, target)
    elif isinstance(target, OpTarget):
        yield from _chunks(fault, target)
    elif isinstance(target, MicroBatchBackward):
        yield from SmallerMicroBatches.propose(fault, target)
    elif isinstance(target, (ModelTarget, StepTarget)):
        if isinstance(target, StepTarget):
            yield from _accumulation(fault, target)
        if fault.deferred:
            action, caveats = f"{target.rerun_action}.", rnn_dropout_caveats(target.models())
            yield FindChunks(cost=_CHUNKS_COST + 0.01, finds_op=True, action=action, caveats=caveats)
        if isinstance(target, ModelTarget) and specs.is_one_row(target.call.arguments):
            _give_up(fault, f"the model runs whole, since {specs.ONE_ROW}")
        elif target.models():
            yield from _micro_batches(fault, target)


def _after_overflow(fault: Fault, target: Target) -> Iterator[Plan[Any]]:
    """The call has passed in host memory. Later ones get more micro-batches than it had, if those are exact."""
    if isinstance(target, StepTarget) and target.shape not in target.history.unsplittable:
        found = (plan for plan in _accumulation(fault, target) if not plan.may_be_inexact)
        yield from (replace(plan, is_optional=True) for plan in found)
    elif isinstance(target, ModelTarget) and not fault.training and _may_split(target):
        known = next((plan for plan in cache.in_force(target) if isinstance(plan, MicroBatched)), None)
        count = known.count if known else 1
        batch, _ = next(candidates.candidates(target.call.arguments), (1, None))
        if count < ((known and known.most) or batch // fault.settings.min_batch):
            yield MicroBatched(
                _next_count(count, fault, target), Tier.WHOLE, True, cost=Tier.WHOLE.cost(training=False)
            )


def _may_split(target: ModelTarget) -> bool:
    """Not one row, a model that returns its loss, or a step of `generate` with a cache."""
    call = target.call
    has_a_cache = "past_key_values" in call.arguments[1] and call.count_inputs(ndim=4) > 1
    is_futile = has_a_cache or specs.is_one_row(call.arguments) or _is_likely_futile(Tier.WHOLE, target)
    return not (call.index.sharded or has_declined(target) or is_futile)


def _next_count(count: int, fault: Fault, target: Target) -> int:
    """Past those that are known to be too few, each of which would cost a failed call, or one in host memory."""
    room = reclaim.room_on(target.gpu() or torch.device("cpu"))
    if room is None or room <= 0:
        return counts.more_than(count)
    if fault.overflowed:
        is_shared = isinstance(target, ModelTarget) and target.call.index.history.is_shared  # so the room is too
        most = _MOST_LACK_IN_THREADS if is_shared else _MOST_LACK
        lack = min(most, 1 + min(fault.missing, fallback.on_host()) / room)
    else:
        limit = fault.settings.host_limit
        lack = requested_bytes(fault.latest_text) / (room + (0 if limit == 0 else max(0, fallback.room(limit))))
    return counts.more_than(int(count * max(1.0, lack)))


def _chunks(fault: Fault, target: OpTarget) -> Iterator[Chunked]:
    op, call = target.op, target.call
    if target.is_checkpointed and torch_private.in_backward():  # a recomputation must save what the forward saved
        return
    needed, min_batch = op.chunks_needed(call), fault.settings.min_batch
    by_size = needed > 1 or fault.kind is FaultKind.SIZE
    cost = 1.05 if by_size else _CHUNKS_COST if fault.kind is FaultKind.MEMORY else _LAST_RESORT
    cost, least = (_PAIRWISE_COST, op.size(call)) if isinstance(op, Pairwise) else (cost, 0)
    for count in op.chunk_counts(call, min_batch, for_memory=fault.kind is FaultKind.MEMORY):
        action = f"Ran the operation {op.describe_chunks(call, count, min_batch)}, and will from now on."
        yield Chunked(-(-op.size(call) // count), least, cost=cost, action=action, caveats=op.caveats(call))
        # Smaller chunks cannot be told from a fault that has nothing to do with size, and take long.
        if fault.kind is FaultKind.CUDNN and count >= 4 * needed:
            return


def _micro_batches(fault: Fault, target: ModelTarget | StepTarget) -> Iterator[MicroBatched]:
    """More at each attempt, until they fit or none is left to split."""
    tried = [plan for plan in fault.attempts if isinstance(plan, MicroBatched)]
    known = next((plan for plan in cache.in_force(target) if isinstance(plan, MicroBatched)), None)
    for tier in Tier:
        last = next((plan for plan in reversed(tried) if plan.tier is tier), None)
        if last is None:
            wanted = (tier is Tier.WHOLE and known is None) or any(tier in plan.next_tiers for plan in tried)
            count = (
                (known.count if known and known.tier is tier else 1) if wanted or (known and known.tier is tier) else 0
            )
        else:
            count = last.count if last.is_worth_shrinking(fault) else 0
        if count:
            cost = _LAST_RESORT if fault.kind is FaultKind.CUDNN else tier.cost(bool(fault.training))
            cost = _LAST_RESORT if _is_likely_futile(tier, target) else cost
            yield MicroBatched(_next_count(count, fault, target), tier, cost=cost, may_be_inexact=tier is Tier.INEXACT)
        elif last is not None and not last.refused:
            _give_up(fault, last.why_in_vain(fault.settings.min_batch))


def _give_up(fault: Fault, reason: str) -> None:
    fault.refuse(reason)
    if fault.kind is FaultKind.MEMORY and fault.training and fault.report_context.form == "decorator":
        fault.note(ADVICE)


def _is_likely_futile(tier: Tier, target: Target) -> bool:
    """Probing takes seconds. A model with `labels=` returns its loss, and `generate` has new shapes for each token."""
    keywords = target.call.arguments[1] if isinstance(target, ModelTarget) else {}
    return keywords.get({Tier.WHOLE: "labels", Tier.PARTS: "past_key_values"}.get(tier, "")) is not None


def _accumulation(fault: Fault, step: StepTarget) -> Iterator[Accumulated]:
    if fault.kind is FaultKind.CUDNN or not accumulation.can_split(step):
        return
    known = next((plan for plan in cache.in_force(step) if isinstance(plan, Accumulated)), None)
    resumed = [plan for plan in cache.suspended(step) if isinstance(plan, Accumulated) and fault.overflowed]
    if resumed:  # it was left out for one call, and is still needed
        yield Accumulated(resumed[0].count, path=resumed[0].path, cost=0.9)
        return
    last = fault.last(Accumulated) or known
    if last is not None and last.refused:
        return
    count = counts.more_than(last.count if last else 1)
    if last is not None and len(accumulation.split(step, count)) <= len(accumulation.split(step, last.count)):
        fault.refuse(f"it failed even in {last}, where min_batch is {fault.settings.min_batch}")
        return
    yield Accumulated(count, cost=0.9, may_be_inexact=accumulation.may_be_inexact(step.models()))
