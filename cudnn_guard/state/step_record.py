"""What a decorated call has done so far: enough to take back its model calls and its backward passes."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from functools import cached_property

from torch import Tensor
from torch.nn import Module

from cudnn_guard import torch_private
from cudnn_guard.state import ranks, tensors, trees
from cudnn_guard.state.backward_pass import BackwardPass
from cudnn_guard.state.checksums import Checksum
from cudnn_guard.state.effects.check import Restored
from cudnn_guard.state.errors import NotApplicable
from cudnn_guard.state.grad_rollback import GradRollback
from cudnn_guard.state.model_call import ModelCall
from cudnn_guard.state.rng import RandomState
from cudnn_guard.state.rollback import Rollback
from cudnn_guard.state.threads import OtherThreads
from cudnn_guard.state.trees import Arguments
from cudnn_guard.state.user_state import Stateful, UserState
from cudnn_guard.torch_private import module_calls, patches

_MAY_HAVE_UPDATED = "a backward pass has ended, and the weights may have been updated since"
_CAN_WATCH = module_calls.CAN_INTERCEPT_MODULES and patches.SEES_OPTIMIZERS


class StepRecord:
    """The model calls, backward passes and collectives of one call of a decorated function."""

    retry_blocker = None if _CAN_WATCH else "this torch does not let the guard watch its models and optimizers"
    ddp: ranks.Ddp | None = None  # the DDP whose forward has returned
    went_on = False  # whether it ran a model or a backward pass after its first backward pass
    copies_gradients = False
    _completed = 0  # backward passes
    _weights: Checksum | None = None  # as they were at the first completed backward pass
    first_layout: tuple[object, ...] = ()  # of its first model call's inputs
    model_calls = 0
    expected_calls = 0  # as many as the attempt that came the furthest has made
    _expected_backwards = 0
    _hidden_leaves = False
    _reducing = False
    random: RandomState | None = None
    _state: UserState | None = None
    _leaves: Sequence[Tensor] = ()

    def __init__(self, arguments: Arguments, state: Sequence[Stateful], goes_on: bool) -> None:
        """`goes_on`: the function may do more after a backward pass, so it pays to note the weights then."""
        self._arguments, self._goes_on, self._collectives = arguments, goes_on, ranks.count_collectives()
        with torch_private.without_overrides():
            self._versions = tensors.Versions(trees.argument_tensors(*arguments))
        self.restored_models: dict[int, Restored] = {}  # by the model's id
        self.first_calls: dict[int, tuple[Module, Rollback]] = {}  # by the model's id
        if state:
            self._state = UserState(state)

    def save_generators(self, python: bool) -> None:
        """Save the random state. Without that, a second call may draw no random numbers."""
        with torch_private.without_overrides():
            self.random, self._threads = RandomState.capture(python), OtherThreads()

    @cached_property
    def gradients(self) -> GradRollback:
        return GradRollback()

    def block(self, reason: str) -> None:
        if self.retry_blocker is None:
            self.retry_blocker = reason
            self.expected_calls, self.first_calls, self._state = 0, {}, None
            if len(self.gradients) >= self._expected_backwards:  # nothing is left to leave out
                self.gradients, self._expected_backwards = GradRollback(), 0

    @property
    def has_caught_up(self) -> bool:
        """Whether the second call has made as many model calls as the first."""
        return self.model_calls >= self.expected_calls or self.retry_blocker is not None

    def see_model(self, call: ModelCall) -> None:
        self.went_on |= self._completed > 0
        if self.retry_blocker:
            return
        if call.rollback is None or call.index.sharded:
            self.block(call.retry_blocker or "its model is sharded or wrapped for several ranks")
            return
        self.model_calls += 1
        self.first_layout = self.first_layout or call.layout
        self.first_calls.setdefault(id(call.module), (call.module, call.rollback))

    def enter_ddp(self, ddp: Module) -> bool:
        """Whether to go past the wrapper, which has done its part in the failed call."""
        if self.ddp is not None and self.ddp.wrapper is ddp and not self.has_caught_up:
            return True
        self._check_collectives()
        if self.ddp is not None or self._completed:
            self.block("it calls a DDP model more than once")
        return False

    def leave_ddp(self, ddp: ranks.Ddp | None) -> None:
        self._collectives = ranks.count_collectives()
        if reason := (ddp.retry_blocker if ddp else "the fault came inside DDP's forward"):
            self.block(reason)
        self.ddp = ddp

    def before_backward(self, backward: BackwardPass) -> None:
        self.went_on |= self._completed > 0
        self._check_collectives()
        if self.retry_blocker and len(self.gradients) >= self._expected_backwards:
            return
        backward.ddp = backward.ddp or self.ddp
        backward.left_out = self.gradients.begin(backward.tracker, self.copies_gradients)
        self._leaves = backward.tracker.leaves
        self._reducing = self.ddp is not None and self.ddp.reduces
        if reason := backward.why_out_of_step():
            self.block(reason)

    def backward_failed(self, backward: BackwardPass) -> None:
        self._hidden_leaves |= backward.graph.has_reentrant_checkpoint
        if reason := backward.why_untracked():
            self.block(reason)

    def after_backward(self, backward: BackwardPass) -> None:
        self._completed += 1
        resumed = self.ddp if self._reducing and self._expected_backwards else None
        if resumed and not torch_private.has_finished_reduction(resumed.wrapper):
            raise NotApplicable("DDP did not finish reducing the gradients")
        if not self._goes_on:
            self.block(_MAY_HAVE_UPDATED)
        elif self.ddp is not None:
            self.block("its backward pass has ended, and with it DDP's part in this step")
        elif self._completed == 1 and not self.retry_blocker:
            self._weights = Checksum(self._all_weights())

    def has_updated(self) -> bool:
        return bool(self._completed and self._weights and not self._weights.is_current())

    def check(self) -> None:
        """Raise `NotApplicable` unless `roll_back` would restore all that the guard can see."""
        if not self._reducing:
            self._check_collectives()
        if self._completed and not (self._weights and self._weights.is_current()):
            self.block(_MAY_HAVE_UPDATED)
        if not self._versions.are_among(trees.argument_tensors(*self._arguments)):
            self.block("it has changed its arguments in place")
        for _, rollback in self.first_calls.values():
            try:
                rollback.check(arguments=False)
            except NotApplicable as refusal:
                self.block(str(refusal))
                break
        if self.retry_blocker:
            raise NotApplicable(f"the function cannot be called again: {self.retry_blocker}")

    @contextlib.contextmanager
    def rolled_back(self) -> Iterator[Restored]:
        """Roll back for a second call. If that fails too, the program is as the first failure left it."""
        self.check()
        failed = [rollback.now() for _, rollback in self.first_calls.values()]
        for rollback, (_, start) in zip(failed, self.first_calls.values(), strict=True):
            rollback.snapshot.drop_graphs(start.snapshot)
        random, state, gradients = RandomState.capture(), self._state and UserState(self._state.objects), self.gradients
        restored = self.roll_back()
        try:
            yield restored
        except BaseException:
            if not self.retry_blocker:  # or it has come further than the first, to where nothing can be taken back
                for rollback in failed:
                    rollback.restore(random=False)
                if self.random is not None and not self._threads.obstacle():
                    random.restore()
                if state is not None:
                    state.restore()
                gradients.put_back()
            raise

    def roll_back(self) -> Restored:
        """Returns what the function may change from its start. A model's state is that of its first call."""
        self.check()
        self._expected_backwards = max(self._expected_backwards, len(self.gradients))
        try:
            with torch_private.without_overrides():
                self.gradients.roll_back(self._all_weights(), self._reducing, self._hidden_leaves)
        except NotApplicable as refusal:
            self.block(str(refusal))
            self.check()
        for key, (_, rollback) in reversed(self.first_calls.items()):
            self.restored_models[key] = rollback.restored(random=False)
            rollback.restore(random=False)
        restored = self._state.restored() if self._state else Restored()
        if self._state is not None:
            self._state.restore()
        restored.why_not = self._threads.obstacle() if self.random is not None else None
        if self.random is not None and not restored.why_not:
            self.random.restore()
            restored.objects |= set(map(id, self.random.generators()))
        restored.gradients = tensors.storages(w.grad for w in self._all_weights() if w.is_leaf and w.grad is not None)
        self.expected_calls, self.model_calls = max(self.expected_calls, self.model_calls), 0
        self._completed, self._weights, self._collectives = 0, None, ranks.count_collectives()
        return restored

    def models(self) -> list[Module]:
        return [module for module, _ in self.first_calls.values()]

    def _all_weights(self) -> Iterator[Tensor]:
        yield from self._leaves
        yield from (parameter for module in self.models() for parameter in module.parameters())

    def _check_collectives(self) -> None:
        if self.retry_blocker is None and not ranks.none_since(self._collectives):
            self.block(ranks.OUT_OF_STEP)
