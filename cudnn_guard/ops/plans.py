"""What worked for a layer, so that it does not have to fail again."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from torch import Tensor
from torch.nn import Parameter

from cudnn_guard.ops.call import Call
from cudnn_guard.ops.operation import Op
from cudnn_guard.recovery.announcement import Outcome
from cudnn_guard.recovery.memory import ByOwner, put_bounded
from cudnn_guard.recovery.scope import Scope


@dataclass
class Plan:
    outcome: Outcome
    above: int  # calls up to this size run as usual
    piece: int | None = None  # the size of a piece; None to run without cuDNN

    def run(self, op: Op, call: Call) -> Any:
        return op.in_pieces(call, -(-op.size(call) // self.piece)) if self.piece else op.without_cudnn(call)


plans: ByOwner[dict[tuple[object, ...], Plan]] = ByOwner()


def owner_of(op: Op, call: Call, scope: Scope) -> object:
    """A layer is known by its weight. One that has none, or computes it anew, is known by its model and shapes."""
    weight = op.weight(call)
    lasting = isinstance(weight, Parameter) or (isinstance(weight, Tensor) and weight.is_leaf and weight.requires_grad)
    return weight if lasting else scope.owner()


def may_concern(args: tuple[Any, ...]) -> bool:
    """A quick look, so that one layer's plan costs the others nothing. Most operations take their weight second."""
    return len(args) < 2 or type(args[1]) is not Parameter or id(args[1]) in plans.entries


def find(op: Op, call: Call, owner: object, scope: Scope) -> Plan | None:
    known = plans.get(owner)
    plan = known and known.get(_key(op, call, owner))
    if not plan or op.size(call) <= plan.above or not plan.outcome.is_allowed(scope.settings):
        return None
    if plan.piece and op.length(call) * plan.piece // op.size(call) < op.smallest_piece(scope.settings.min_batch):
        return None
    return plan


def failed_in_backward(owner: object) -> bool:
    return any(key[1] == "backward" for key in tuple(plans.get(owner) or ()))


def remember(op: Op, call: Call, owner: object, plan: Plan) -> None:
    put_bounded(plans.setdefault(owner, dict), _key(op, call, owner), plan)


def _key(op: Op, call: Call, owner: object) -> tuple[object, ...]:
    sample, weight = call[op.input], op.weight(call)
    if sample is None:
        return op.kind, op.phase
    layer = None if isinstance(owner, Tensor) else (weight.shape if isinstance(weight, Tensor) else sample.shape[1:2])
    return op.kind, op.phase, sample.dtype, sample.device, layer
