"""One call of an outermost module, with what it takes to make that call again."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterable
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from cudnn_guard import torch_private
from cudnn_guard.state import ranks, tensors, trees
from cudnn_guard.state.arguments import ArgumentState
from cudnn_guard.state.checksums import Sample
from cudnn_guard.state.effects.check import SideEffectCheck
from cudnn_guard.state.effects.failure_point import FailurePoint
from cudnn_guard.state.errors import NotApplicable, Rehearsed, SideEffect
from cudnn_guard.state.history import Fingerprint, is_due
from cudnn_guard.state.module_index import ModuleIndex, alive, index_of
from cudnn_guard.state.rng import RandomState
from cudnn_guard.state.rollback import Rollback
from cudnn_guard.state.snapshot import SettledSnapshot, Snapshot, fingerprint
from cudnn_guard.state.tensors import WeakTensor
from cudnn_guard.state.trees import Arguments

Signature = tuple[object, ...]

_MAX_ITEM_BYTES = 8


def current_modes(training: bool) -> tuple[bool, ...]:
    return training, torch.is_grad_enabled(), torch.is_autocast_enabled("cuda"), torch.is_autocast_enabled("cpu")


def signature(inputs: Iterable[Tensor], modes: tuple[bool, ...]) -> Signature:
    """What decides how much memory a call needs."""
    return (modes, *[(tensors.shape(tensor), tensor.dtype) for tensor in inputs])


class ModelCall:
    """A module, its arguments, and the state that the call began with."""

    retry_blocker: str | None = None  # why it cannot be made again
    ddp: ranks.Ddp | None = None
    warmed_up = False  # whether this model has passed at this size before
    guards_ops = False  # whether its operations are intercepted
    watches_ops = False  # whether they are intercepted for their errors alone
    calls_ops_itself = False  # whether the program's own code has called one, and not a layer of torch's
    has_op_plans = False  # whether one of them has a remembered plan
    alone = True  # whether it issued no collective; known once it has returned
    is_examined = False  # whether the guard takes the time to learn from this call
    collectives: int | None = 0  # that this rank had issued ahead of it
    failures: tuple[FailurePoint, ...] = ()  # how far its failed runs have come
    sample: Sample | None = None  # of its output
    _before: Fingerprint | None = None

    def __init__(self, module: Module, run: Callable[..., Any], arguments: Arguments, index: ModuleIndex) -> None:
        self.module, self.run, self.arguments, self.index = module, run, arguments, index
        self.modes = current_modes(module.training)
        self.records_graph, self.state = self.modes[1], ArgumentState(arguments)
        self.layout, self.size = self.state.layout, self.state.size

    @cached_property
    def rollback(self) -> Rollback | None:
        """A settled call's is made only when it is needed. `prepare` sets that of any other."""
        return Rollback(SettledSnapshot(self.index, *self._settled_at), self.state, None)

    @cached_property
    def signature(self) -> Signature:
        return (self.modes, *[(tuple(shape), dtype) for shape, dtype, *_ in self.layout])

    @cached_property
    def eager(self) -> Callable[..., Any]:
        """`run`, past torch.compile."""
        return partial(torch_private.call_eagerly, self.module)

    def settle(self) -> None:
        """Begin it as a settled call."""
        history = self.index.history
        history.calls += 1
        self._settled_at = history.fingerprint or {}, torch_private.next_hook_id()
        if self.state.plain:  # whether they can be restored depends on the threads that run now
            self.rollback  # noqa: B018

    def prepare(self) -> None:
        """Begin it as any other call: save what a second run would start from."""
        history, thread = self.index.history, threading.get_ident()
        history.calls += 1
        self.is_examined, self.collectives, self.rollback = is_due(history.calls), ranks.count_collectives(), None
        if self.is_examined and history.calls > 1:
            self.index = index_of(self.module, fresh=True)
        if history.thread != thread:
            history.is_shared, history.thread = history.thread is not None, thread
        if not self.records_graph:
            history.note_size(self, self.size)
        if self.index.lazy:
            self.retry_blocker = "this call has given a lazy module its weights"
            return
        try:
            looks = history.wants_a_look(self.records_graph)
            random = RandomState.capture(history.python_random or self.is_examined or looks)
            self.rollback = Rollback(Snapshot(self.index), self.state, random)
            if self.records_graph:
                self.rollback.note_modes()
            known = history.fingerprint if history.is_stateless else None  # any change since then counts alike
            self._before = (known or fingerprint(self.index)) if looks else None
        except Exception as problem:  # such as no memory at all
            self.retry_blocker = f"the model's state could not be copied before the call ({type(problem).__name__})"

    def learn(self) -> None:
        """Tell the model's history what this call has changed."""
        index, random = self.index, self.rollback.random if self.rollback else None
        if random is not None and (self.is_examined or self._before is not None):
            index.history.python_random |= random.python_has_moved()
        if random is not None and self._before is not None:
            has_effects = not random.is_current() or ranks.has_peers() or any(n.training for n in alive(index.norms))
            index.history.note_look(self._before, fingerprint(index), has_effects)

    def let_go(self) -> None:
        """Until backward fails, hold large inputs weakly. The program may drop them, as it does one that is cast."""
        if self.size * _MAX_ITEM_BYTES > tensors.NEGLIGIBLE_BYTES:
            self.arguments = _map_arguments(_weakly, self.arguments)

    def has_lost_an_input(self) -> bool:
        given = (*self.arguments[0], *self.arguments[1].values())
        return any(type(value) is WeakTensor and value() is None for value in given)

    def take_back(self) -> None:
        if self.has_lost_an_input():
            self.retry_blocker = self.retry_blocker or "the program has dropped the model's input"
        self.arguments = _map_arguments(lambda value: value() if type(value) is WeakTensor else value, self.arguments)

    def inputs(self) -> list[Tensor]:
        return trees.argument_tensors(*self.arguments)

    def count_inputs(self, ndim: int) -> int:
        """How many tensors of so many dimensions it was given."""
        return sum(len(shape) == ndim for shape, *_ in self.layout)

    def note_collectives(self) -> None:
        """The forward pass has ended, in one way or the other."""
        self.alone = ranks.none_since(self.collectives)

    def check_repeatable(self) -> Rollback:
        """Raise `NotApplicable` unless a second call would start from where the first one did."""
        if self.retry_blocker or self.rollback is None:
            raise NotApplicable(self.retry_blocker)
        if self.index.sharded:
            raise NotApplicable(
                "the model is sharded or wrapped for several ranks, and its forward cannot run on one alone"
            )
        if not self.alone:
            raise NotApplicable(ranks.OUT_OF_STEP)
        self.rollback.check()
        return self.rollback

    def is_repeatable(self) -> bool:
        try:
            self.check_repeatable()
        except NotApplicable:
            return False
        return True

    def run_again(self, run: Callable[[], Any]) -> Any:
        """Roll back, and make the call under a check. If that fails too, the model is as the first failure left it."""
        rollback = self.check_repeatable()
        failed, check = rollback.now(self.arguments), SideEffectCheck(rollback.restored(), self.failures)
        failed.snapshot.drop_graphs(rollback.snapshot)
        try:
            rollback.restore()
            try:
                return check.run(run)
            except Rehearsed:
                rollback.restore()
            return run()
        except BaseException as error:
            self.retry_blocker = str(error) if isinstance(error, SideEffect) else self.retry_blocker
            self.failures += (FailurePoint(error),) if check.has_ended else ()
            rollback.restore()
            failed.restore(caches=False)
            raise


def rnn_dropout_caveats(models: Iterable[Module]) -> list[str]:
    layers = (layer for model in models for layer in model.modules() if isinstance(layer, torch.nn.RNNBase))
    if any(rnn.training and rnn.dropout and rnn.num_layers > 1 and next(rnn.parameters()).is_cuda for rnn in layers):
        return ["cuDNN's RNN dropout cannot be rewound, so the second run draws other masks."]
    return []


def _weakly(value: Any) -> Any:
    is_large = isinstance(value, Tensor) and tensors.size_in_bytes(value) > tensors.NEGLIGIBLE_BYTES
    return WeakTensor(value) if is_large and not (value.requires_grad and value.is_leaf) else value


def _map_arguments(function: Callable[[Any], Any], arguments: Arguments) -> Arguments:
    return tuple(map(function, arguments[0])), {name: function(value) for name, value in arguments[1].items()}
