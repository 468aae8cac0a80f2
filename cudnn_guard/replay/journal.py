"""What a decorated call has done so far: enough to take it back, and to tell whether a second call does the same."""

from __future__ import annotations

import copy
from collections.abc import Iterator, Sequence
from typing import Any, Protocol

from torch import Tensor
from torch.nn import Module

from cudnn_guard import torch_private
from cudnn_guard.recovery import finite, ranks, trees
from cudnn_guard.recovery.fault import Refusal, Spoilt
from cudnn_guard.recovery.inventory import Inventory, alive
from cudnn_guard.recovery.model_call import Arguments, ModelCall
from cudnn_guard.recovery.randomness import RandomState
from cudnn_guard.recovery.snapshot import Snapshot
from cudnn_guard.replay.backward import Backward
from cudnn_guard.replay.gradients import GradientLog
from cudnn_guard.replay.sightings import Sighting

_MAX_CALLS = 256
_MAY_HAVE_UPDATED = "a backward pass has ended, and the weights may have been updated since"
_OTHER_DATA = "the second call gave the model other inputs than the first: it fetches its own batch or changes it"


class Stateful(Protocol):
    def state_dict(self) -> Any: ...
    def load_state_dict(self, state: Any, /) -> Any: ...


class Journal:
    obstacle: str | None = None  # why the function cannot be called again
    ddp: ranks.Ddp | None = None  # the DDP whose forward has returned
    _completed = 0  # backward passes
    _weights: finite.Fingerprint | None = None  # as they were at the first completed backward pass, or at the rollback
    _expected: Sequence[Sighting] = ()
    _expected_backwards = 0
    _hidden_leaves = False
    _reducing = False

    def __init__(
        self, arguments: Arguments, state: Sequence[Stateful], goes_on: bool, bystanders: Inventory | None
    ) -> None:
        """`goes_on`: the function may do more after a backward pass, so it pays to note the weights then."""
        self._arguments, self._goes_on = arguments, goes_on
        self.went_on = False
        self._marks = trees.Marks(trees.argument_tensors(*arguments))
        self._states = [(each, copy.deepcopy(each.state_dict())) for each in state]
        self._random = RandomState.capture()
        self._collectives = ranks.count_collectives()
        self.sightings: list[Sighting] = []
        self.snapshots: dict[int, tuple[Module, Snapshot]] = {}
        self.gradients = GradientLog()
        self._leaves: list[Tensor] = []
        self._bystanders = Snapshot(bystanders) if bystanders and not bystanders.lazy else None
        self._versions = [(weight, trees.version(weight)) for weight in self._other_weights()]
        if not (torch_private.CAN_INTERCEPT_MODULES and torch_private.SEES_OPTIMIZERS):
            self.obstacle = "this torch does not let the guard watch its models and optimizers"

    def block(self, reason: str) -> None:
        if self.obstacle is None:
            self.obstacle = reason
            self.sightings, self._expected, self.snapshots, self._states = [], (), {}, []
            if len(self.gradients) >= self._expected_backwards:  # nothing is left to leave out
                self.gradients, self._expected_backwards = GradientLog(), 0

    @property
    def has_caught_up(self) -> bool:
        """Whether the second call has come as far as the first."""
        return len(self.sightings) >= len(self._expected) or self.obstacle is not None

    def see_model(self, call: ModelCall) -> None:
        self.went_on |= self._completed > 0
        if self.obstacle:
            return
        if len(self.sightings) < len(self._expected):
            self._compare(self._expected[len(self.sightings)], call)
        if call.snapshot is None or call.inventory.sharded or len(self.sightings) >= _MAX_CALLS:
            sharded = "its model is sharded or wrapped for several ranks" if call.inventory.sharded else None
            self.block(call.obstacle or sharded or f"it has made more than {_MAX_CALLS} model calls")
            return
        self.sightings.append(Sighting(call, self.sightings[-1] if self.sightings else None))
        self.snapshots.setdefault(id(call.module), (call.module, call.snapshot))

    def enter_ddp(self, ddp: Module) -> bool:
        """Whether to go past the wrapper, which has done its part in the failed call."""
        if self._expected and self.ddp is not None and self.ddp.wrapper is ddp and not self.has_caught_up:
            return True
        self._check_collectives()
        if self.ddp is not None or self._completed:
            self.block("it calls a DDP model more than once")
        return False

    def leave_ddp(self, ddp: ranks.Ddp | None) -> None:
        self._collectives = ranks.count_collectives()
        if obstacle := (ddp.obstacle if ddp else "the fault came inside DDP's forward"):
            self.block(obstacle)
        self.ddp = ddp

    def before_backward(self, backward: Backward, copy: bool) -> None:
        self.went_on |= self._completed > 0
        self._check_collectives()
        if self.obstacle and len(self.gradients) >= self._expected_backwards:
            return
        if len(self.gradients) < self._expected_backwards:
            self._check_weights()
        backward.ddp = backward.ddp or self.ddp
        backward.left_out = self.gradients.begin(backward.ledger, copy)
        self._leaves = backward.ledger.leaves
        self._reducing = self.ddp is not None and self.ddp.reduces
        if reason := backward.why_out_of_step():
            self.block(reason)

    def backward_failed(self, backward: Backward) -> None:
        graph = backward.graph
        self._hidden_leaves |= graph.has_reentrant_checkpoint
        if backward.ledger.overlooks(graph.leaves.values()):
            self.block("a gradient outside its models may or may not have been added to")
        elif any(map(torch_private.acts_on_accumulation, graph.leaves.values())):
            self.block("a hook acts on each gradient as it is finished, and may have updated weights")

    def after_backward(self) -> None:
        self._completed += 1
        resumed = self.ddp if self._reducing and self._expected_backwards else None
        if resumed and not torch_private.has_finished_reduction(resumed.wrapper):
            raise Refusal("DDP did not finish reducing the gradients")
        if not self._goes_on:
            self.block(_MAY_HAVE_UPDATED)
        elif self.ddp is not None:
            self.block("its backward pass has ended, and with it DDP's part in this step")
        elif self._completed == 1 and not self.obstacle:
            self._weights = finite.Fingerprint(self._all_weights())

    def has_updated(self) -> bool:
        return bool(self._completed and self._weights and not self._weights.is_current())

    def check(self) -> None:
        """Raise a `Refusal` unless `roll_back` would restore all that the guard can see."""
        if not self._reducing:
            self._check_collectives()
        if self._completed and not (self._weights and self._weights.is_current()):
            self.block(_MAY_HAVE_UPDATED)
        if not self._marks.are_among(trees.argument_tensors(*self._arguments)):
            self.block("it has changed its arguments in place")
        if any(trees.version(weight) != version for weight, version in self._versions):
            self.block("it has updated weights")
        if reason := self._bystanders and self._bystanders.why_incomplete(None):
            self.block(str(reason))
        for module, snapshot in list(self.snapshots.values()):
            if reason := snapshot.why_incomplete(module):
                self.block(reason)
        if not all(sighting.is_intact() for sighting in self.sightings):
            self.block("the inputs of its model are gone or changed, so those of a second call cannot be checked")
        if self.obstacle:
            raise Refusal(f"the function cannot be called again: {self.obstacle}")

    def roll_back(self) -> None:
        self.check()
        self._expected_backwards = max(self._expected_backwards, len(self.gradients))
        try:
            self.gradients.roll_back(self._all_weights(), self._reducing, self._hidden_leaves)
        except Refusal as refusal:
            self.block(str(refusal))
            self.check()
        self.restore_state()
        self._random.restore()
        self._expected, self.sightings, self._completed = self.furthest(), [], 0
        self._collectives = ranks.count_collectives()
        self._weights = finite.Fingerprint(self._all_weights())

    def restore_state(self) -> None:
        for _, snapshot in reversed(self.snapshots.values()):
            snapshot.restore()
        if self._bystanders:
            self._bystanders.restore()
        for each, state in self._states:
            each.load_state_dict(copy.deepcopy(state))

    def furthest(self) -> Sequence[Sighting]:
        """The model calls of the attempt that came the furthest."""
        return max(self._expected, self.sightings, key=len)

    def models(self) -> list[Module]:
        return [module for module, _ in self.snapshots.values()]

    def _all_weights(self) -> Iterator[Tensor]:
        yield from self._leaves
        yield from self._other_weights()
        yield from (parameter for module in self.models() for parameter in module.parameters())

    def _other_weights(self) -> list[Tensor]:
        owners = alive(self._bystanders.inventory.weighted) if self._bystanders else ()
        return [
            weight for owner in owners for weight in torch_private.own_parameters(owner).values() if weight is not None
        ]

    def _compare(self, expected: Sighting, call: ModelCall) -> None:
        self._check_weights()
        _, first = self.snapshots.get(id(call.module), (None, None))
        if not self.sightings and first and call.snapshot and not first.agrees_with(call.snapshot):
            raise Spoilt("it changes buffers before it calls the model, and has done so twice now")
        if not expected.matches(call):
            raise Spoilt(_OTHER_DATA)

    def _check_weights(self) -> None:
        if self._weights is not None and not self._weights.is_current():
            raise Spoilt("it changes weights before the point where it failed, and has done so twice now")

    def _check_collectives(self) -> None:
        if self.obstacle is None and not ranks.none_since(self._collectives):
            self.block(ranks.OUT_OF_STEP)
