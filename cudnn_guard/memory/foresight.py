"""Host memory that stands by where the guard could not recover afterwards: a block's loss, an optimizer's first step.

A pool that nothing overflows into changes nothing, and is given back.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch.nn import Module
from torch.optim import SGD, Optimizer

from cudnn_guard.diagnosis.errors import FaultKind
from cudnn_guard.engine import retry
from cudnn_guard.engine.best_effort import best_effort
from cudnn_guard.engine.fault import Fault
from cudnn_guard.engine.handlers import shrinks_its_batch
from cudnn_guard.engine.plan import Call
from cudnn_guard.engine.scope import Scope
from cudnn_guard.engine.settings import Settings
from cudnn_guard.engine.target import Attempt, Target
from cudnn_guard.environment import health, host_memory
from cudnn_guard.memory import budget as budgets
from cudnn_guard.memory import overflow, watch
from cudnn_guard.memory.budget import Budget
from cudnn_guard.memory.plan import loss_bytes
from cudnn_guard.memory.watch import Watch
from cudnn_guard.reporting.log import log
from cudnn_guard.state import device_memory, tensors
from cudnn_guard.state.errors import NotApplicable
from cudnn_guard.state.model_call import ModelCall
from cudnn_guard.state.weak import WeakIdDict

_MESSAGE = "CUDA out of memory. What did not fit went to the host memory that stood by."
_LEAST = 16 * device_memory.MIB  # a smaller need is not worth asking the allocator
_GAPS = "inactive_split_bytes.all.current"

_stepped: WeakIdDict[bool] = WeakIdDict()  # optimizers
_said: set[str] = set()


class _Standby:
    """The holder of a pool that no plan has asked for."""


_for_one_pass, _set_aside = _Standby(), _Standby()


class _Overflowed(Target):
    """The model that ran last, or else the guard, when a pool that stood by turns out to be in use."""

    rerun_action = "Went on"

    def __init__(self, scope: Scope, device: torch.device) -> None:
        self.scope, self._device, self._model = scope, device, scope.latest_model()
        self.owner = scope.site if self._model is None else self._model

    def rerun(self, attempt: Attempt) -> contextlib.AbstractContextManager[Call]:
        raise NotApplicable("nothing has failed")

    def models(self) -> list[Module]:
        return [] if self._model is None else [self._model]

    def gpu(self) -> torch.device:
        return self._device


def set_aside(settings: Settings) -> None:
    """For the option `host_memory`. This starts CUDA, and lasts as long as the process does."""
    if not (settings.host_memory and settings.allows("host_memory") and torch.cuda.is_available()):
        return
    device = torch.device("cuda", torch.cuda.current_device())
    if (pool := overflow.pools.get(device)) and pool.holders.get(_set_aside):
        return
    reason = overflow.why_impossible(device)
    if not reason and settings.host_memory > (host_memory.available() or math.inf):
        reason = "the host has not that much free"
    if not reason and not overflow.pool_on(device, _set_aside).grow(settings.host_memory, settings.host_memory):
        reason = "the host could not pin it"
    if reason and reason not in _said:
        _said.add(reason)
        log("WARNING", f"cudnn_guard could not set host memory aside: {reason}.")


def after_model(call: ModelCall, output: Any, scope: Scope) -> None:
    if overflow.pools:  # the first inference at a size may also be the last, with no later review
        review(scope, is_over=not call.records_graph, wait=not (call.records_graph or call.warmed_up))
    if not call.warmed_up and not scope.repeatable_steps() and (needs := loss_bytes(output)):
        _stand_by(needs[0][1], [size for size, _ in needs], scope, _for_one_pass)


def before_update(optimizer: Optimizer, scope: Scope) -> None:
    """Its state comes with the first step, which cannot be taken back."""
    if _stepped.get(optimizer):
        return
    _stepped.put(optimizer, True)
    weights = [p for group in optimizer.param_groups for p in group["params"] if p.requires_grad and p.is_cuda]
    if weights and all(map(tensors.is_plain, weights)):
        copies = 1 if isinstance(optimizer, SGD) or optimizer.state else 3  # two moments, and temporaries
        copies += all(weight.grad is None for weight in weights)  # a closure will make them
        _stand_by(weights[0].device, [weight.nbytes for weight in weights] * copies, scope, optimizer)


def last_resort(roots: Sequence[Any], scope: Scope) -> contextlib.AbstractContextManager[object]:
    """Around a backward pass that no level could finish, if the GPU is over half full."""
    device = next((root.device for root in roots if isinstance(root, torch.Tensor) and root.is_cuda), None)
    if device and best_effort("providing host memory", _is_half_full, device) and _may_use(device, scope):
        grow = partial(overflow.grow, device, _for_one_pass, scope.settings.host_memory)
        return Watch(Budget(watched=False), scope.settings, grow).watching(watch.is_possible(None))
    return contextlib.nullcontext()


def review(scope: Scope, optimizer: Optimizer | None = None, is_over: bool = True, wait: bool = False) -> None:
    """Report a pool that stood by and was used, and have the model need it less. Give back one that was not."""
    if scope.retrying is not None or scope.dry_run or health.is_capturing():
        return
    for pool in list(overflow.pools.values()):
        holders = [ref() for ref, _ in list(pool.holders.entries.values())]
        is_last_look = bool(pool.holders.get(optimizer) or (is_over and pool.holders.get(_for_one_pass)))
        if not pool.was_used(wait or is_last_look):
            pool.holders.entries.pop(id(optimizer), None)
        elif any(isinstance(each, (_Standby, Optimizer)) for each in holders) and scope.settings.allows("host_memory"):
            _adopt(pool, _Overflowed(scope, pool.device))
    if is_over:
        overflow.let_go(_for_one_pass)
    overflow.close_unneeded()


def _adopt(pool: overflow.Pool, target: _Overflowed) -> None:
    plans = (budget.plan() for model in target.models() for budget in budgets.all_of(model) if budget.plan)
    is_news, pool.is_reported = not pool.is_reported, True
    if pool.told.get(target.owner) or any(pool.holders.get(plan) for plan in plans if plan):
        return
    if not (is_news or any(model.training for model in target.models())):
        return
    pool.told.put(target.owner, True)
    fault = Fault(torch.cuda.OutOfMemoryError(_MESSAGE), FaultKind.MEMORY, target.scope.audience(), [])
    fault.overflowed = True
    for model in target.models():
        fault.blame(model, model)
    if plan := retry.adopt(fault, target, quietly=not is_news):
        pool.holders.put(plan, True)


def _stand_by(device: torch.device, sizes: list[int], scope: Scope, holder: object) -> None:
    need, limit = sum(sizes), scope.settings.host_memory
    if device.type != "cuda" or need < _LEAST or scope.dry_run or limit is not None:
        return
    room = (device_memory.room_on(device) or 0) - torch.cuda.memory_stats(device).get(_GAPS, 0)
    if room < 1.1 * need and _may_use(device, scope):
        pool = overflow.pool_on(device, holder)
        missing = min(need, int(1.2 * need) - max(room, 0) + 2 * max(sizes)) - (pool.size - pool.allocated())
        if missing > 0:
            pool.grow(max(missing, *sizes), limit)


def _is_half_full(device: torch.device) -> bool:
    return (device_memory.room_on(device) or 0) < torch.cuda.memory_allocated(device)


def _may_use(device: torch.device, scope: Scope) -> bool:
    allowed = scope.settings.allows("host_memory") and not overflow.why_impossible(device)
    return allowed and not shrinks_its_batch()
