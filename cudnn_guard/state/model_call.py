"""One call of an outermost module, with what it takes to make that call again."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from cudnn_guard.state import ranks, tensors, trees
from cudnn_guard.state.arguments import ArgumentState
from cudnn_guard.state.audit import Audit, Flag
from cudnn_guard.state.checksums import Fingerprint, Sample
from cudnn_guard.state.errors import NotApplicable, StateCorrupted
from cudnn_guard.state.module_index import index_of, is_due
from cudnn_guard.state.rollback import Rollback
from cudnn_guard.state.trees import Arguments

Signature = tuple[object, ...]

_MAX_DEEP_SIGNATURES = 16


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
    has_op_plans = False  # whether one of them has a remembered plan
    alone = True  # whether it issued no collective; known once it has returned
    rollback: Rollback | None = None
    sample: Sample | None = None  # of its output
    release_saves: Callable[[], object] = tuple  # those that a plan's own hooks hold

    def __init__(
        self, module: Module, run: Callable[..., Any], eager: Callable[..., Any], arguments: Arguments
    ) -> None:
        self.module, self.run, self.eager, self.arguments = module, run, eager, arguments
        self.index = index = index_of(module)
        self._leaves: Sequence[Any] | None = trees.argument_leaves(*arguments)
        inputs = self.inputs()
        self.modes = current_modes(module.training)
        self.records_graph = self.modes[1]
        self.signature = signature(inputs, self.modes)
        self.size = sum(map(Tensor.numel, inputs))
        self.collectives = ranks.count_collectives()
        seen = index.known.signatures
        deep = len(seen) < _MAX_DEEP_SIGNATURES and self.signature not in seen  # caches are filled for new shapes
        if deep:
            seen.add(self.signature)
        try:
            if index.lazy:
                self.retry_blocker = "this call has given a lazy module its weights"
            else:
                deep = deep or is_due(index.uses)
                self.rollback = Rollback(index, deep, ArgumentState(arguments, inputs), audited=True)
        except Exception as problem:  # such as no memory at all
            self.retry_blocker = f"the model's state could not be copied before the call ({type(problem).__name__})"

    def start(self) -> None:
        """Until now the arguments have stood still, and were read only once. A cache makes that costly."""
        self._leaves = None

    def leaves(self) -> Sequence[Any]:
        return trees.argument_leaves(*self.arguments) if self._leaves is None else self._leaves

    def inputs(self) -> list[Tensor]:
        return [leaf for leaf in self.leaves() if isinstance(leaf, Tensor)]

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

    @contextlib.contextmanager
    def again(self, flag: Flag) -> Iterator[None]:
        """Roll back, and audit the second run. If that fails too, the model is left as it was before the call."""
        rollback = self.check_repeatable()
        rollback.restore()
        weights = Fingerprint(self.module.parameters())
        try:
            with Audit([rollback], [self.module], self.inputs(), flag):
                yield
        except BaseException:
            with contextlib.suppress(NotApplicable, RuntimeError):
                rollback.restore()
            raise
        if not weights.is_current():
            raise StateCorrupted("the model's forward changes weights, so the failed attempt may have changed them")


def rnn_dropout_caveats(models: Iterable[Module]) -> list[str]:
    layers = (layer for model in models for layer in model.modules() if isinstance(layer, torch.nn.RNNBase))
    if any(rnn.training and rnn.dropout and rnn.num_layers > 1 and next(rnn.parameters()).is_cuda for rnn in layers):
        return ["cuDNN's RNN dropout cannot be rewound, so the second run draws other masks."]
    return []
