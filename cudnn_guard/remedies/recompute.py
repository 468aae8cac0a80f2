"""Keep fewer activations, and compute them again in backward."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from cudnn_guard.engine.fault import Fault
from cudnn_guard.engine.target import Target
from cudnn_guard.memory.plan import MemoryPlan
from cudnn_guard.state.model_call import rnn_dropout_caveats

_ACTION = "backward recomputes as many activations as it must."


@dataclass
class Recompute(MemoryPlan):
    """The earliest saved tensors are replayed from their operations. Those that cannot be may go to the host."""

    remedy = "recompute"
    recomputes = True

    def __str__(self) -> str:
        return "recomputing"


def plans(fault: Fault, target: Target) -> Iterator[Recompute]:
    if fault.overflowed:
        plan = Recompute(cost=1.25, action=f"From now on, {_ACTION}")
    else:
        caveats = rnn_dropout_caveats(target.models())
        plan = Recompute(cost=1.25, action=f"{target.rerun_action}, and from now on {_ACTION}", caveats=caveats)
    if fault.training and plan.is_worth_trying(fault, target):
        yield plan
