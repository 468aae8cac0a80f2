"""When a model's operations can do without shields.

Most faults depend only on shapes and types, so they strike the first backward pass, or that of a larger input. After
that, the rare fault is left to the slower remedies, which cost nothing until they are needed.
"""

from __future__ import annotations

import weakref
from dataclasses import dataclass, field

from torch import Tensor

from cudnn_guard.recovery import ranks
from cudnn_guard.recovery.memory import ByOwner
from cudnn_guard.recovery.model_call import ModelCall

# Where no slower remedy is known to fit, shields stay on for so many calls, and then cost more than they are worth.
PATIENCE = 50


@dataclass
class Trust:
    size: int = -1  # of the largest input that has passed
    shielded: int = 0
    strangers: list[weakref.ref[Tensor]] = field(default_factory=list)  # leaves of its graphs that it does not own

    def meet(self, leaves: list[Tensor]) -> None:
        self.strangers = [ref for ref in self.strangers if ref() is not None] + list(map(weakref.ref, leaves))


_trusts: ByOwner[dict[object, Trust]] = ByOwner()


def trust_in(call: ModelCall) -> Trust:
    known = _trusts.setdefault(call.module, dict)
    return known.get(call.modes) or known.setdefault(call.modes, Trust())


def is_proven(call: ModelCall) -> bool:
    trust = trust_in(call)
    if call.size <= trust.size:
        return True
    trust.shielded += 1
    # With other ranks, a shield is often the only remedy that keeps this one in step.
    if trust.shielded >= PATIENCE and not call.inventory.sharded and not ranks.has_peers():
        trust.size = call.size
    return False
