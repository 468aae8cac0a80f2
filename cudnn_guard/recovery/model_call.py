"""One call of an outermost module, with what it takes to make that call again."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.nn import Module

from cudnn_guard.recovery import finite, ranks, trees
from cudnn_guard.recovery.fault import Refusal, Spoilt
from cudnn_guard.recovery.inventory import Inventory, alive, inventory_of
from cudnn_guard.recovery.randomness import RandomState
from cudnn_guard.recovery.snapshot import Snapshot

T = TypeVar("T")
Arguments = tuple[tuple[Any, ...], dict[str, Any]]
Signature = tuple[object, ...]

_AUTOCAST_DEVICES = ("cuda", "cpu")


def current_modes(training: bool) -> tuple[bool, ...]:
    return training, torch.is_grad_enabled(), *map(torch.is_autocast_enabled, _AUTOCAST_DEVICES)


def signature(inputs: Iterable[Tensor], modes: tuple[bool, ...]) -> Signature:
    """What decides how much memory a call needs."""
    return (modes, *[(trees.shape(tensor), tensor.dtype) for tensor in inputs])


class Conditions:
    """What a forward pass depends on that may be different by the time of its backward pass."""

    __slots__ = ("_autocast", "_inventory", "_modes")

    def __init__(self, inventory: Inventory) -> None:
        self._inventory, self._modes = inventory, inventory.modes()
        self._autocast = [(d, torch.get_autocast_dtype(d)) for d in _AUTOCAST_DEVICES if torch.is_autocast_enabled(d)]

    @contextlib.contextmanager
    def revisiting(self) -> Iterator[None]:
        """Put the modules in the modes that they had, and afterwards everything as it is now."""
        with contextlib.ExitStack() as stack:
            for module, mode in zip(alive(self._inventory.modal), self._modes, strict=False):
                if module.training != mode:
                    module.training = mode
                    stack.callback(setattr, module, "training", not mode)
            stack.callback(RandomState.capture().restore)
            snapshot = Snapshot(self._inventory)
            try:
                yield
            except BaseException:
                snapshot.restore()
                raise
            snapshot.restore(counters_too=True)

    @contextlib.contextmanager
    def forward(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack, torch.enable_grad():
            wanted = dict(self._autocast)
            for device in _AUTOCAST_DEVICES:
                if device in wanted or torch.is_autocast_enabled(device):
                    stack.enter_context(torch.autocast(device, wanted.get(device), enabled=device in wanted))
            yield


class ModelCall:
    obstacle: str | None = None  # why it cannot be made again
    ddp: ranks.Ddp | None = None
    proven = False  # whether its operations do without shields
    off: Any = None  # what of cuDNN it runs without
    conditions: Conditions | None = None  # taken if a graph is recorded
    alone = True  # whether it issued no collective; known once it has returned
    snapshot: Snapshot | None = None
    sample: trees.Sample | None = None  # of its output

    def __init__(
        self, module: Module, run: Callable[..., Any], eager: Callable[..., Any], arguments: Arguments
    ) -> None:
        self.module, self.run, self.eager, self.arguments = module, run, eager, arguments
        self.inventory = inventory_of(module)
        inputs = self.inputs()
        self.marks = trees.Marks(inputs)
        self.modes = current_modes(module.training)
        self.signature = signature(inputs, self.modes)
        self.size = sum(map(Tensor.numel, inputs))
        self._keys = {id(value): list(value) for value in arguments[0] if type(value) is dict}
        self.collectives = ranks.count_collectives()
        self.random = RandomState.capture()
        try:
            self.snapshot = None if self.inventory.lazy else Snapshot(self.inventory)
        except Exception as problem:  # such as no memory at all
            self.obstacle = f"the model's state could not be copied before the call ({type(problem).__name__})"
        if self.inventory.lazy:
            self.obstacle = "this call has given a lazy module its weights"
        if torch.is_grad_enabled():
            self.conditions = Conditions(self.inventory)

    def inputs(self) -> list[Tensor]:
        return trees.argument_tensors(*self.arguments)

    def finish(self) -> None:
        """The call has returned, and its batch is the user's again."""
        self.alone = ranks.none_since(self.collectives)
        if self._keys:
            args, keys = self.arguments[0], self._keys
            given = ({k: v[k] for k in keys[id(v)] if k in v} if id(v) in keys else v for v in args)
            self.arguments, self._keys = (tuple(given), self.arguments[1]), {}

    def check_repeatable(self) -> Snapshot:
        """Raise a `Refusal` unless a second call would start from where the first one did."""
        if self.obstacle or self.snapshot is None:
            raise Refusal(self.obstacle)
        if self.inventory.sharded:
            raise Refusal("the model is sharded or wrapped for several ranks, and its forward cannot run on one alone")
        if not self.alone:
            raise Refusal(ranks.OUT_OF_STEP)
        if reason := self.snapshot.why_incomplete(self.module):
            raise Refusal(reason)
        for value in self.arguments[0]:  # a forward may leave its results in the batch
            for key in set(value) - set(self._keys[id(value)]) if id(value) in self._keys else ():
                del value[key]
        inputs = self.inputs()
        if len(inputs) != len(self.marks) or not self.marks.are_among(inputs):
            raise Refusal("the model's inputs have been changed in place")
        return self.snapshot

    def again(self, run: Callable[[Arguments], T]) -> T:
        """Roll back and run. Changes that cannot be seen afterwards show when the second run makes them too."""
        self.check_repeatable().restore()
        self.random.restore()
        arguments = trees.with_versions(self.arguments)
        inputs = trees.tensors(arguments)
        marks, weights = trees.Marks(inputs), finite.Fingerprint(self.module.parameters())
        result = run(arguments)
        if arguments is not self.arguments and not marks.are_among(inputs):
            raise Spoilt("the model changes its inputs in place, so the failed attempt may have changed them")
        if not weights.is_current():
            raise Spoilt("the model's forward changes weights, so the failed attempt may have changed them")
        return result


def rnn_dropout_caveats(models: Iterable[Module]) -> list[str]:
    layers = (layer for model in models for layer in model.modules() if isinstance(layer, torch.nn.RNNBase))
    if any(rnn.training and rnn.dropout and rnn.num_layers > 1 and next(rnn.parameters()).is_cuda for rnn in layers):
        return ["cuDNN's RNN dropout cannot be rewound, so the second run draws other masks."]
    return []
