"""Running an outermost module: by what worked before, and up the ladder if it fails."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

from cudnn_guard.ops import reruns
from cudnn_guard.ops.reruns import Avoidance, Way
from cudnn_guard.recovery import announcement, ladder, ranks
from cudnn_guard.recovery.fault import Fault, Refusal
from cudnn_guard.recovery.ladder import Remedy
from cudnn_guard.recovery.memory import ByOwner
from cudnn_guard.recovery.model_call import Arguments, ModelCall, rnn_dropout_caveats
from cudnn_guard.recovery.scope import Scope, inside_model, is_quiet
from cudnn_guard.slicing import growth, search, sizing
from cudnn_guard.slicing.slicer import Slicer

T = TypeVar("T")
Forward = Callable[[Arguments], Any]

_avoidances: ByOwner[Avoidance] = ByOwner()


def run(call: ModelCall, scope: Scope) -> Any:
    try:
        if scope.slicer is None and not _avoidances.entries and not sizing.sizings.entries:
            return call.run(*call.arguments[0], **call.arguments[1])
        return _by_plan(call, scope)
    except Exception as error:
        if (fault := Fault.of(error, scope, call.inputs())) is None:
            raise
    fault.locate("forward", call.module)
    call.alone = ranks.none_since(call.collectives)
    return ladder.recover(fault, scope, remedies(fault, call, scope, partial(_again, call), in_backward=False))


def remedies(
    fault: Fault, call: ModelCall, scope: Scope, again: Callable[[Forward], T], in_backward: bool
) -> Iterator[Remedy[T]]:
    """`again(forward)` rolls back, and runs the forward pass with whatever must follow it."""
    if fault.kind != "cudnn" and any(step.accumulates() for step in fault.scope.steps):
        return
    call.check_repeatable().note_counters(fault)
    passes = "forward and backward" if in_backward else "forward"

    def rerun(slicer: Slicer | None, way: Way) -> T:
        with reruns.taking(replace(way, off=way.off or call.off), scope):
            return again(partial(_forward, call, slicer, is_quiet() and not way.careful))

    def avoid(avoidance: Avoidance) -> None:
        call.off = _avoidances.put(call.module, avoidance).off

    size = sizing.in_force(call, scope.settings)
    as_before = partial(rerun, scope.slicer or (Slicer(size.count, scope, scope.settings) if size else None))
    caveats = rnn_dropout_caveats([call.module])
    yield from reruns.remedies(
        fault, f"Ran the model's {passes} again", as_before, caveats, call.inventory.compiled, avoid
    )
    if scope.slicer is None and "slices" not in fault.exhausted:  # otherwise an outer place is counting the slices
        did = f"Ran the {passes} of"
        yield from search.remedies(fault, scope, [call], did, lambda slicer: rerun(slicer, Way()), in_backward)


def _again(call: ModelCall, forward: Forward) -> Any:
    call.alone = ranks.none_since(call.collectives)
    return call.again(forward)


def _forward(call: ModelCall, slicer: Slicer | None, quiet: bool, arguments: Arguments) -> Any:
    with inside_model(quiet):
        return call.run(*arguments[0], **arguments[1]) if slicer is None else slicer.run(call, arguments)


def _by_plan(call: ModelCall, scope: Scope) -> Any:
    avoidance = _avoidances.get(call.module)
    if avoidance and avoidance.outcome.is_allowed(scope.settings):
        call.off = avoidance.off
        announcement.remind(avoidance.outcome, scope)
    with reruns.taking(Way(off=call.off), scope) if call.off else contextlib.nullcontext():
        if scope.slicer is not None:
            return _forward(call, None if call.inventory.sharded else scope.slicer, is_quiet(), call.arguments)
        size = sizing.in_force(call, scope.settings)
        if size and scope.retrying is None and size.may_grow(sizing.device_for(call.inputs())):
            growth.grow(call, scope, size)
        if size is None or size.outcome is None or size.count == 1:
            return _forward(call, None, is_quiet(), call.arguments)
        announcement.remind(size.outcome, scope)
        with contextlib.suppress(Refusal):
            return Slicer(size.count, scope, scope.settings, size.needs_rehearsal()).run(call, call.arguments)
        size.count = 1  # this batch does not behave as the probe's rows did
        try:
            return _again(call, partial(_forward, call, None, is_quiet()))
        except Refusal as refusal:
            raise RuntimeError(f"cudnn_guard can neither slice this batch nor run it whole again: {refusal}") from None
