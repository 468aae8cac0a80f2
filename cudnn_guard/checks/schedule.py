"""Which calls are compared with a reference, and which passes of a model are intercepted for that.

1. A layer's first call is compared, in each phase and type, whatever that costs.
2. Each further signature is compared once, while the budget allows. One that was left out waits for its next call.
3. After any fault of cuDNN's, everything is new again, and each layer is compared on its own.
"""

from __future__ import annotations

import time
from collections.abc import Hashable
from dataclasses import dataclass, field

import torch
from torch import Tensor

from cudnn_guard import torch_private
from cudnn_guard.engine.fault import Fault
from cudnn_guard.ops.call import Call
from cudnn_guard.state.model_call import ModelCall
from cudnn_guard.state.module_index import is_due
from cudnn_guard.state.weak import WeakIdDict, put_bounded

SHARE = 0.01  # of the time, for signatures beyond a layer's first
ALLOWANCE = 0.1  # seconds that each model may spend ahead of that
TRIES = 4  # at a signature whose values decide nothing, or whose backward pass does not come
_FIRST_SPOT_CHECK = 8  # calls
_MAX_ENTRIES = 2**14


@dataclass
class Visit:
    """What is known of a model's passes with one signature of its inputs."""

    passes: int = 0  # that were intercepted
    granted: bool = False  # whether the latest one may spend time on comparisons
    unfinished: bool = False  # it left a call undecided, or made other calls than the pass before
    risky: bool = False  # it makes a call that matches a known bug
    phases: set[str] = field(default_factory=set)  # in which it has made calls
    records_graph: bool = False

    @property
    def is_open(self) -> bool:
        awaits_backward = self.records_graph and self.phases == {"forward"} and self.passes < TRIES
        return self.unfinished or awaits_backward


class History:
    """What has been compared in one model, or outside models in one guard."""

    def __init__(self) -> None:
        self.caught: set[str] = set()  # the kinds of operation that have been wrong; the budget does not bind them
        self.is_watched = False  # whether each new input is intercepted, budget or not
        self.calls = 0
        self._allowance, self._since = ALLOWANCE, time.monotonic()
        self._cost = 0.0  # of the latest pass that was granted time
        self.start_over()

    def start_over(self) -> None:
        self.era = _era()
        self.visits: dict[Hashable, Visit] = {}
        self.modes: set[Hashable] = set()
        self.layers: dict[int, int] = {}  # by hash: the tries that are left
        self.signatures: dict[int, int] = {}

    def has_time(self) -> bool:
        """For a pass that costs as much as the last one. All models draw on one share, each from its first call on."""
        return self._allowance > self._cost or time.monotonic() >= max(_paid_at, self._since) + self._cost / SHARE

    def begin_spending(self) -> None:
        self._cost = 0.0

    def spend(self, seconds: float) -> None:
        global _paid_at
        own = min(seconds, self._allowance)
        self._allowance, self._cost = self._allowance - own, self._cost + seconds
        if seconds > own:
            _paid_at = max(_paid_at, self._since) + (seconds - own) / SHARE


IDLE = Visit()  # of a pass that is intercepted for another reason, and has nothing to compare

_histories: WeakIdDict[History] = WeakIdDict()
_visits: WeakIdDict[Visit] = WeakIdDict()  # by model call
_paid_at = 0.0  # when the time spent so far is no more than its share
_restarts = 0


def start_over() -> None:
    """As after a fault."""
    global _restarts
    _restarts += 1


def history_of(owner: object) -> History:
    history = _histories.setdefault(owner, History)
    if history.era != _era():
        history.start_over()
    return history


def begin(call: ModelCall, compares: bool) -> bool:
    """Whether this pass of a model is to be intercepted. Now and then a known one is, since its calls may change."""
    history, inputs = history_of(call.module), call.inputs()
    modes = (call.modes, _flags(), _first_weight(call), *[(tensor.dtype, tensor.device) for tensor in inputs])
    key = (modes, call.signature, *[_is_contiguous(tensor) for tensor in inputs])
    visit = history.visits.get(key)
    history.calls += 1
    is_new = visit is None or visit.is_open
    risky = visit is not None and visit.risky
    if not (is_new or risky or (history.calls >= _FIRST_SPOT_CHECK and is_due(history.calls))):
        return False
    granted = compares and (modes not in history.modes or history.has_time())
    if not (granted or risky or history.is_watched):
        return False
    history.modes.add(modes)
    if granted:
        history.begin_spending()
    visit = visit or put_bounded(history.visits, key, Visit(records_graph=call.records_graph), _MAX_ENTRIES)
    visit.passes, visit.granted, visit.unfinished = visit.passes + 1, granted, False
    _visits.put(call, visit)
    return True


def conditions(call: ModelCall) -> Hashable:
    """All but its modes and inputs that makes a pass a new one. Between a few calls of `begin`, only this is asked."""
    return _era(), _flags(), _first_weight(call)


def visit_of(call: ModelCall | None) -> Visit | None:
    return None if call is None else _visits.get(call) or unscheduled(call.module)


def unscheduled(model: object) -> Visit | None:
    """For a pass that `begin` has passed over. None leaves the decision to each call, as after a fault."""
    return IDLE if model is not None and history_of(model).visits else None


def signature(call: Call) -> int:
    """A hash of all that cuDNN chooses its kernel by."""
    return hash((call.names, _flags(), _describe(call.args), _describe(list(call.kwargs.values()))))


def count_try(table: dict[int, int], key: int, decided: bool) -> None:
    put_bounded(table, key, 0 if decided else max(0, table.get(key, TRIES) - 1), _MAX_ENTRIES)


def _era() -> int:
    return Fault.cudnn_faults + _restarts


def _describe(value: object) -> Hashable:
    if isinstance(value, Tensor):
        return value.shape, value.stride(), value.dtype, value.device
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
    return None if weight is None or call.index.lazy else (weight.dtype, weight.device, _is_contiguous(weight))


def _is_contiguous(tensor: Tensor) -> bool:
    return tensor.layout == torch.strided and tensor.is_contiguous()
