"""More slices at each attempt, until they fit or none is left to cut."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Protocol, TypeVar

from torch.nn import Module

from cudnn_guard.recovery.announcement import Outcome
from cudnn_guard.recovery.fault import Fault, Refusal
from cudnn_guard.recovery.ladder import Remedy
from cudnn_guard.recovery.model_call import Signature
from cudnn_guard.recovery.scope import Scope
from cudnn_guard.slicing import sizing
from cudnn_guard.slicing.sliced import REDRAWN
from cudnn_guard.slicing.slicer import Slicer

T = TypeVar("T")

ADVICE = "If the logits or the loss hold most of the memory, `@cudnn_guard(accumulate=...)` cuts those too."
_COST = "That takes up to half as long again, until there is room for whole batches again."


class Called(Protocol):
    @property
    def module(self) -> Module: ...
    @property
    def signature(self) -> Signature: ...


def remedies(
    fault: Fault, scope: Scope, calls: Sequence[Called], did: str, run: Callable[[Slicer], T], in_backward: bool = False
) -> Iterator[Remedy[T]]:
    settings = fault.scope.settings
    if "split_batch" not in settings.remedies:
        raise Refusal("split_batch is not among the allowed remedies")
    # The loss has seen the whole batch's output already. Calling the function again keeps the two consistent.
    only_exact = in_backward and any(step.obstacle is None for step in scope.steps)
    count = min(sizing.count_for(call.module, call.signature) for call in calls)
    while True:
        count = sizing.more_than(count)
        slicer = Slicer(count, scope, settings, only_exact=only_exact)
        outcome = Outcome("split_batch", "", slicer.caveats)
        yield Remedy(outcome, partial(run, slicer), partial(_conclude, slicer, outcome, did, in_backward))
        if fault.stuck:
            return
        if not slicer.can_shrink or (fault.kind == "cudnn" and slicer.whole):
            break
    fault.exhausted.add("slices")
    if slicer.whole:
        fault.refuse(slicer.whole[0])
    if slicer.used:
        fault.refuse(f"it failed even with {slicer.describe()}, where min_batch is {settings.min_batch}")
    elif not slicer.whole:
        fault.refuse(f"the batch cannot be cut, where min_batch is {settings.min_batch}")
    if fault.kind == "memory":
        notes = (sizing.memory_holders(call.module for call in calls), ADVICE)
        fault.notes += [note for note in notes if ADVICE not in fault.notes]


def _conclude(slicer: Slicer, outcome: Outcome, did: str, in_backward: bool) -> None:
    if not slicer.used:  # the fault has passed by itself
        outcome.remedy, outcome.action = "release_memory", f"{did} the model again, with cached memory released."
        return
    outcome.action = f"{did} {slicer.describe()}. {_COST}"
    if in_backward and outcome.caveats:
        outcome.caveats.append(REDRAWN)
    for module, signature, device in slicer.seen.values():
        sizing.sizing_for(module, signature).settle(slicer.count, outcome, device)
