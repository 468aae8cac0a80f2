"""When a model's operations need not be intercepted any more.

Most faults depend only on shapes and types, so they strike the first pass, or that of a larger input. After that, the
rare fault in forward is left to a second run of its layer, which costs nothing until it is needed. Backward has no such
layer, and neither has `F.conv2d`. Their faults are left to a second run of the model only if that is likely to be
allowed. Otherwise those operations are still intercepted, but only to catch their errors.
"""

from __future__ import annotations

import weakref
from dataclasses import dataclass, field

from torch import Tensor
from torch.nn import Module

from cudnn_guard.state import ranks
from cudnn_guard.state.effects import forecast
from cudnn_guard.state.model_call import ModelCall
from cudnn_guard.state.module_index import alive
from cudnn_guard.state.weak import WeakIdDict

# Where backward runs outside any guard, the warm-up lasts so many calls, and then costs more than it saves.
PATIENCE = 50


@dataclass
class Warmup:
    """What a model has passed, in one combination of training, gradient and autocast modes."""

    size: int = -1  # of the largest input
    calls: int = 0  # before the warm-up was over
    has_op_plans: bool = False  # these are applied by interception, so it stays on
    repeatable: bool = True  # otherwise only its operations can be run again, so it stays on too
    calls_ops_itself: bool = False  # as with `F.conv2d` in its own code, where no layer can run again
    may_have_effects: bool | None = None  # by a guess, once one is needed
    is_resumable: bool = False  # whether a failed backward pass could have been finished, when that was last examined
    compiles: bool = False  # it holds compiled functions, which would be compiled again if it changed
    external_leaves: list[weakref.ref[Tensor]] = field(default_factory=list)  # of its graphs, and not its own

    def add_external_leaves(self, leaves: list[Tensor]) -> None:
        self.external_leaves = [ref for ref in self.external_leaves if ref() is not None] + list(
            map(weakref.ref, leaves)
        )


_warmups: WeakIdDict[dict[object, Warmup]] = WeakIdDict()


def of(call: ModelCall) -> Warmup:
    known = _warmups.setdefault(call.module, dict)
    return known.get(call.modes) or known.setdefault(call.modes, Warmup())


def begin(call: ModelCall) -> Warmup:
    """Decide how the call is guarded."""
    warmup = of(call)
    call.warmed_up = call.size <= warmup.size
    needs_ops = not call.warmed_up or not warmup.repeatable or warmup.compiles
    # Compiled code is guarded by the state of the dispatcher, and TorchScript loses the text of errors on the way.
    call.guards_ops = warmup.has_op_plans or (needs_ops and not call.index.compiled)
    if not call.warmed_up:
        warmup.calls += 1
        # With other ranks, the operation is often the only level that keeps this one in step.
        if warmup.calls >= PATIENCE and not call.index.sharded and not ranks.has_peers():
            warmup.size = call.size
    return warmup


def may_be_refused(call: ModelCall, known: Warmup) -> bool:
    """Whether the check is likely to stop a second run of the model."""
    if known.may_have_effects is None:
        known.may_have_effects = True  # also if the guess fails
        known.may_have_effects = forecast.may_have_side_effects(alive(call.index.modules))
    return known.may_have_effects or call.index.has_users_hooks


def note_op_plan(model: Module) -> None:
    for warmup in (_warmups.get(model) or {}).values():
        warmup.has_op_plans = True
