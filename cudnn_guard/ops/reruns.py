"""Running a whole model or step again, to find the operation that failed, or else to avoid cuDNN."""

from __future__ import annotations

import contextlib
import re
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import TypeVar

from torch.nn import Module

from cudnn_guard.ops import kernels
from cudnn_guard.recovery import flags, ladder
from cudnn_guard.recovery.announcement import Outcome
from cudnn_guard.recovery.fault import Fault
from cudnn_guard.recovery.ladder import Remedy
from cudnn_guard.recovery.scope import Scope

T = TypeVar("T")

_SUSPECTS = {"attention": re.compile(r"mha_graph|SDPA|Frontend error"), "rnn": re.compile(r"cudnn.rnn", re.IGNORECASE)}
_LOSSES = {
    "attention": "with another attention backend",
    "rnn": "without cuDNN for its RNNs, which get several times slower",
    "all": "without cuDNN anywhere, which can be ten times slower",
}


Off = str | weakref.ref[Module]  # "attention", "rnn", "all", or one module


@dataclass(frozen=True)
class Way:
    careful: bool = False  # shield every operation
    off: Off | None = None


@dataclass(frozen=True)
class Avoidance:
    """A remembered `Way.off`."""

    off: Off
    outcome: Outcome


@contextlib.contextmanager
def taking(way: Way, scope: Scope) -> Iterator[None]:
    before = scope.careful, scope.rnn_off
    scope.careful, scope.rnn_off = scope.careful or way.careful, scope.rnn_off or way.off == "rnn"
    try:
        with contextlib.ExitStack() as stack:
            if way.off in ("all", "attention"):
                stack.enter_context(flags.cudnn_off() if way.off == "all" else flags.attention_off)
            elif isinstance(way.off, weakref.ref) and (module := way.off()) is not None:
                stack.enter_context(flags.off_inside(module))
            yield
    finally:
        scope.careful, scope.rnn_off = before


def remedies(
    fault: Fault,
    did: str,
    run: Callable[[Way], T],
    caveats: list[str],
    compiled: bool,
    avoid: Callable[[Avoidance], object] | None,
) -> Iterator[Remedy[T]]:
    """`did` is such as "Ran the model again". What an inner place has tried in this way is not tried again."""
    for_memory, searching = ladder.wants_memory(fault), fault.kind != "memory" and fault.operation.kind is None
    if "again" not in fault.exhausted and (for_memory or searching):
        if fault.kind == "cudnn" and (compiled or fault.in_compiled_code):
            kernels.guard_convolutions()
        action = f"{did}, with cached memory released." if for_memory else f"{did}."
        outcome = Outcome("release_memory", action, list(caveats), by_chance=not for_memory)
        yield Remedy(outcome, partial(run, Way(careful=searching)), also_finds=searching)
        fault.exhausted.add("again")
    if any("masks of this attention" in reason for reason in fault.reasons):
        caveats = [*caveats, "Another attention backend draws other dropout masks than cuDNN would have."]
    for off in (_suspect(fault, compiled), "all"):
        if off and avoid and fault.kind == "cudnn" and off not in fault.exhausted:
            loss = _LOSSES[off] if isinstance(off, str) else "without cuDNN in this module's forward"
            outcome = Outcome("disable_cudnn", f"{did} {loss}, and will from now on.", list(caveats))
            yield Remedy(outcome, partial(run, Way(off=off)), partial(avoid, Avoidance(off, outcome)))
            fault.exhausted.add(off)


def _suspect(fault: Fault, compiled: bool) -> Off | None:
    """The narrowest part that may do without cuDNN."""
    if fault.operation.kind in _LOSSES:
        return fault.operation.kind
    named = next((name for name, pattern in _SUSPECTS.items() if pattern.search(fault.message)), None)
    return named or (None if compiled or fault.operation.kind else fault.module)
