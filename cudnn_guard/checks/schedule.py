"""Which calls are compared with a reference, and which passes of a model are intercepted for that.

1. A layer's first call is compared, in each phase, type and layout, whatever that costs.
2. Each further size is compared once, while the budget allows. One that was left out waits for its next call.
3. After any fault of cuDNN's, everything is new again, and each layer is compared on its own.
4. For the rest of the run, calls are compared again in turn, a few in each pass that the budget pays for.
"""

from __future__ import annotations

import time
from collections.abc import Hashable
from dataclasses import dataclass, field
from functools import partial

import torch
from torch import Tensor

from cudnn_guard import torch_private
from cudnn_guard.checks import compiled
from cudnn_guard.diagnosis.tables.statuses import NON_FINITE_VALUES
from cudnn_guard.engine.fault import Fault
from cudnn_guard.ops import layout
from cudnn_guard.ops.call import Call
from cudnn_guard.ops.operation import Op
from cudnn_guard.state.model_call import ModelCall
from cudnn_guard.state.weak import WeakIdDict, put_bounded

SHARE = 0.01  # of the time, for signatures beyond a layer's first
RECHECK_SHARE = 0.007  # of the time that those leave; the rest of the 1% is for the guard's other work
ALLOWANCE = 0.1  # seconds that each model may spend ahead of that
TRIES = 4  # at a signature whose values decide nothing, or whose backward pass does not come
INTERCEPTION_SECONDS = 100e-6  # for each call
MAX_ENTRIES = 2**14
_FIRST_SPOT_CHECK = 8  # calls; then twice as many each time, since the turns also see new signatures
_PASSES_BETWEEN = 16  # two turns, unless they are slow
_SLOW = 15.0  # seconds; no more than their share is saved up for one turn
_LEAST_TURN = 0.01  # seconds of comparing


@dataclass
class ShapeState:
    """What is known of a model's passes with one signature of its inputs."""

    passes: int = 0  # that were intercepted
    unfinished: bool = False  # the latest left a call undecided, or made other calls than the pass before
    risky: bool = False  # it makes a call that matches a known bug
    phases: set[str] = field(default_factory=set)  # in which it has made calls
    records_graph: bool = False
    is_weightless: bool = False

    @property
    def is_open(self) -> bool:
        awaits_backward = self.records_graph and self.phases == {"forward"} and self.passes < TRIES
        return self.unfinished or awaits_backward


class Turn:
    """Which calls of a model are next to be compared again, and when. All models queue for one share of the time."""

    def __init__(self) -> None:
        self._since = time.monotonic()
        self._due_at, self._passes = self._since + _LEAST_TURN / SHARE, 0
        self.calls = self._done = 0  # of the latest pass: how many it has made, and the place of the last one compared
        self._first, self._left = 0, 0.0  # where the latest turn has begun, and the seconds that it has left

    def begins(self) -> bool:
        """Count a pass, and say whether it takes the next turn."""
        self._passes += 1
        now = time.monotonic()
        if now < self._due_at + (_SLOW if self._passes < _PASSES_BETWEEN else 0):
            return False
        saved = (now - self._free_from()) * RECHECK_SHARE
        self._left = max(saved, _LEAST_TURN + 2 * self.calls * INTERCEPTION_SECONDS)
        self._done = self._done if self._done < self.calls else 0
        self._first, self.calls, self._passes = self._done + 1, 0, 0
        self.spend(10 * INTERCEPTION_SECONDS)
        return True

    def takes_next(self) -> bool:
        """Count a call, and say whether it is compared."""
        self.calls += 1
        self.spend(INTERCEPTION_SECONDS)
        if takes := self.calls > self._done and (self._left > 0 or self.calls == self._first):
            self._done = self.calls
        return takes

    def spend(self, seconds: float) -> None:
        self._left -= seconds
        self._due_at = _process.queue_end = self._free_from() + seconds / RECHECK_SHARE

    def _free_from(self) -> float:
        return max(_process.queue_end, self._since, time.monotonic() - _SLOW)


@dataclass
class CheckedPass:
    """One intercepted pass of a model."""

    shape: ShapeState
    granted: bool = False  # whether it may spend time on new signatures
    turn: Turn | None = None  # if it compares calls again


class History:
    """What has been compared in one model, or outside models in one guard."""

    def __init__(self) -> None:
        self.caught: set[str] = set()  # the kinds of operation that have been wrong; the budget does not bind them
        self.wrong: dict[int, str] = {}  # the signatures that have been, with their messages
        self.passed: dict[int, object] = {}  # those that have ever been right, with the first such pass
        self.is_watched = False  # whether each new input is intercepted, budget or not
        self.latest: CheckedPass | None = None  # of the latest pass, if that was intercepted
        self.turns: dict[Hashable, Turn] = {}  # by the modes of a pass
        self._allowance, self._since = ALLOWANCE, time.monotonic()
        self._cost = 0.0  # of the latest pass that was granted time
        self._outside, self._is_outside_due = Turn(), False
        self.start_over()

    def start_over(self) -> None:
        self.era = _era()
        self.shapes: dict[Hashable, ShapeState] = {}
        self.modes: set[Hashable] = set()
        self.layers: dict[int, int] = {}  # by hash: the tries that are left
        self.signatures: dict[int, int] = {}

    def has_time(self) -> bool:
        """For a pass that costs as much as the last one. All models draw on one share, each from its first call on."""
        paid_at = max(_process.paid_at, self._since)
        return self._allowance > self._cost or time.monotonic() >= paid_at + self._cost / SHARE

    def begin_spending(self) -> None:
        self._cost = 0.0

    def spend(self, seconds: float) -> None:
        own = min(seconds, self._allowance)
        self._allowance, self._cost = self._allowance - own, self._cost + seconds
        if seconds > own:
            _process.paid_at = max(_process.paid_at, self._since) + (seconds - own) / SHARE
            _process.queue_end = max(_process.queue_end, _process.paid_at)

    def turn_outside_models(self) -> Turn | None:
        """Such calls have no passes, so as many calls count as one as there are signatures."""
        if not self._is_outside_due or self._outside.calls >= max(len(self.layers), len(self.signatures)):
            self._is_outside_due = self._outside.begins()
        return self._outside if self._is_outside_due else None

    def note_fault(self, kind: str, signature: int, message: str) -> None:
        self.caught.add(kind)
        self.is_watched = True
        if message != NON_FINITE_VALUES:  # which depend on the values, and are always seen
            put_bounded(self.wrong, signature, message, MAX_ENTRIES)


@dataclass
class _Process:
    """What all models share."""

    paid_at: float = 0.0  # when the time spent on new signatures is no more than its share
    queue_end: float = 0.0  # the same for comparing again
    restarts: int = 0


IDLE = CheckedPass(ShapeState())  # of a pass that is intercepted for another reason, and has nothing to compare

_histories: WeakIdDict[History] = WeakIdDict()
_passes: WeakIdDict[CheckedPass] = WeakIdDict()  # by model call
_process = _Process()


def start_over() -> None:
    """As on another installation."""
    _process.restarts += 1
    for history in map(history_of, _histories.owners()):
        history.passed, history.wrong = {}, {}


def history_of(owner: object) -> History:
    history = _histories.setdefault(owner, History)
    if history.era != _era():
        history.start_over()
    return history


def begin(call: ModelCall, compares: bool) -> bool:
    """Whether this pass of a model is to be intercepted. Now and then a known one is, since its calls may change."""
    history, inputs = history_of(call.module), call.inputs()
    modes = (call.modes, _flags(), _first_weight(call), *map(_form, inputs))
    key = (modes, call.signature)
    shape, history.latest = history.shapes.get(key), None
    turn = history.turns.get(call.modes) or history.turns.setdefault(call.modes, Turn())
    has_turn, risky = compares and turn.begins(), shape is not None and shape.risky
    calls = call.index.history.calls
    is_new = shape is None or shape.is_open or (calls >= _FIRST_SPOT_CHECK and calls.bit_count() == 1)
    granted = compares and (is_new or risky or has_turn) and (modes not in history.modes or history.has_time())
    if not (granted or risky or has_turn or (is_new and history.is_watched)) or compiled.is_scripted(call):
        return False
    history.modes.add(modes)
    if granted:
        history.begin_spending()
    if shape is None:
        shape = ShapeState(records_graph=call.records_graph, is_weightless=not call.index.weighted)
        put_bounded(history.shapes, key, shape, MAX_ENTRIES)
    shape.passes, shape.unfinished = shape.passes + 1, False
    history.latest = CheckedPass(shape, granted, turn if has_turn else None)
    _passes.put(call, history.latest)
    if call.index.compiled and not call.guards_ops:
        call.run = partial(compiled.run_intercepted, call.run)
    return True


def conditions(call: ModelCall) -> Hashable:
    """All but its modes and inputs that makes a pass a new one. Between a few calls of `begin`, only this is asked."""
    return _era(), _flags(), _first_weight(call)


def pass_of(call: ModelCall | None) -> CheckedPass | None:
    return None if call is None else _passes.get(call) or unscheduled(call.module)


def pass_in_backward(model: object, is_compiled: bool) -> CheckedPass | None:
    """For a node that no forward operation has marked. That of compiled code stands for the model's latest pass."""
    return (is_compiled and model is not None and history_of(model).latest) or unscheduled(model)


def unscheduled(model: object) -> CheckedPass | None:
    """For a pass that `begin` has passed over. None leaves the decision to each call, as after a fault."""
    return IDLE if model is not None and history_of(model).shapes else None


def signature(call: Call) -> int:
    """A hash of all that cuDNN chooses its kernel by."""
    return hash((call.names, _flags(), _describe(call.args), _describe(list(call.kwargs.values()))))


def form(op: Op, call: Call) -> Hashable:
    """What is left of a signature without the sizes of the data. A program has only so many."""
    options = _describe([call[name] for name in ("stride", "padding", "dilation", "groups", "is_causal", "training")])
    return options, _flags(), getattr(op.weight(call), "shape", None), *map(_form, call.tensors())


def count_try(table: dict[int, int], key: int, decided: bool) -> None:
    put_bounded(table, key, 0 if decided else max(0, table.get(key, TRIES) - 1), MAX_ENTRIES)


def _era() -> int:
    return Fault.cudnn_faults + _process.restarts


def _describe(value: object) -> Hashable:
    if isinstance(value, Tensor):
        return value.shape, value.stride(), value.dtype, value.device, layout.is_misaligned(value)
    if isinstance(value, (list, tuple)):
        return tuple(map(_describe, value))
    return bool(value) if isinstance(value, float) else value  # a momentum may change at every step


def _flags() -> Hashable:
    autocast = torch.is_autocast_enabled("cuda") and torch.get_autocast_dtype("cuda")
    return torch_private.cudnn_flags(), autocast, torch.is_autocast_enabled("cpu")


def _first_weight(call: ModelCall) -> Hashable:
    """It shows that the model has been moved or converted."""
    module = call.index.weighted[0]() if call.index.weighted else None
    weight = None if module is None else next(iter(torch_private.own_parameters(module).values()), None)
    return None if weight is None or call.index.lazy else _form(weight)


def _form(tensor: Tensor) -> Hashable:
    """Its type, its device, and how it lies in memory."""
    if tensor.is_nested or tensor.layout != torch.strided:
        return tensor.dtype, tensor.device
    strides = tensor.stride()
    order = tensor.is_contiguous() or (0 in strides, 1 in strides, layout.is_dense(tensor), *layout.order(tensor))
    return tensor.dtype, tensor.device, order, layout.is_misaligned(tensor)
