"""Running a whole model or step again, to find the operation that failed, or else to avoid cuDNN."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import TypeVar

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


@dataclass(frozen=True)
class Way:
    careful: bool = False  # shield every operation
    off: str | None = None  # "attention", "rnn" or "all"


@dataclass(frozen=True)
class Avoidance:
    """A remembered `Way.off`."""

    off: str
    outcome: Outcome


@contextlib.contextmanager
def taking(way: Way, scope: Scope) -> Iterator[None]:
    before = scope.careful, scope.rnn_off
    scope.careful, scope.rnn_off = scope.careful or way.careful, scope.rnn_off or way.off == "rnn"
    try:
        with contextlib.ExitStack() as stack:
            if way.off == "all":
                stack.enter_context(flags.layers_off)
            if way.off in ("all", "attention"):
                stack.enter_context(flags.attention_off)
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
    in_op = fault.operation.kind is not None
    suspect = next((name for name, pattern in _SUSPECTS.items() if pattern.search(fault.message)), None)
    if "again" not in fault.exhausted and (ladder.wants_memory(fault) or (fault.kind != "memory" and not in_op)):
        if fault.kind == "cudnn" and (compiled or fault.in_compiled_code):
            kernels.guard_convolutions()
        outcome = Outcome("release_memory", f"{did}, with cached memory released.", list(caveats))
        yield Remedy(outcome, partial(run, Way(careful=fault.kind != "memory")), also_finds=fault.kind != "memory")
        fault.exhausted.add("again")
    if any("masks of this attention" in reason for reason in fault.reasons):
        caveats = [*caveats, "Another attention backend draws other dropout masks than cuDNN would have."]
    suspect = suspect or (fault.operation.kind if fault.operation.kind in _LOSSES else None)
    for off in (suspect, "all") if avoid else ():
        if off and avoid and fault.kind == "cudnn" and off not in fault.exhausted:
            outcome = Outcome("disable_cudnn", f"{did} {_LOSSES[off]}, and will from now on.", list(caveats))
            yield Remedy(outcome, partial(run, Way(off=off)), partial(avoid, Avoidance(off, outcome)))
            fault.exhausted.add(off)
