"""What the plans of `recompute` and `host_memory` share."""

from __future__ import annotations

import contextlib
import math
import threading
import time
import weakref
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.nn import Module

from cudnn_guard import torch_private
from cudnn_guard.allocator import fallback
from cudnn_guard.diagnosis.errors import FaultKind
from cudnn_guard.engine import cache
from cudnn_guard.engine.best_effort import unseen
from cudnn_guard.engine.fault import Fault
from cudnn_guard.engine.plan import Call, Plan
from cudnn_guard.engine.scope import Scope
from cudnn_guard.engine.target import Attempt, Target
from cudnn_guard.levels.module import ModelTarget
from cudnn_guard.levels.step import StepTarget
from cudnn_guard.memory import budget as budgets
from cudnn_guard.memory import eviction, fragmentation, kernels, limits, rates, reclaim, reserve, watch
from cudnn_guard.memory.budget import Budget
from cudnn_guard.memory.forward_pass import ForwardPass, Setting
from cudnn_guard.memory.idle import GeneratedCode, IdleTensorMode
from cudnn_guard.memory.planner import Limit, Policy
from cudnn_guard.memory.slowdown import describe_size
from cudnn_guard.memory.watch import MemoryPressureMode
from cudnn_guard.reporting.log import log
from cudnn_guard.state import device_memory
from cudnn_guard.state.errors import NotApplicable
from cudnn_guard.state.module_index import index_of, unwrapped

_MORE_ROOM = 0.1
_STATE_AND_GRADS = 4  # times the weights, with those
_EVERYTHING = 2.0**50  # bytes
_REMIND_EVERY = 600.0  # seconds
_PASSES_TO_SETTLE = 30  # where inputs keep growing


class LaterCalls(Target):
    """A model whose call has ended, or the code of a guard that has no model. It only takes plans for later calls."""

    rerun_action = "Went on"

    def __init__(self, scope: Scope, model: Module | None, device: torch.device) -> None:
        self.scope, self._model, self.device = scope, model, device
        self.owner, self.key = (scope.site, "no model") if model is None else (model, None)

    def rerun(self, attempt: Attempt) -> contextlib.AbstractContextManager[Call]:
        raise NotApplicable("nothing has failed")

    def models(self) -> list[Module]:
        return [] if self._model is None else [self._model]

    def gpu(self) -> torch.device | None:
        return self.device if self.device.type == "cuda" else None


@dataclass
class MemoryPlan(Plan[Target]):
    """Passes with as little of their saved tensors recomputed, or kept on the host, as makes them fit."""

    saves_memory = per_model = adoptable = True
    recomputes: ClassVar[bool]

    _latest_pass: ForwardPass | None = field(default=None, compare=False, init=False)  # of code with no model

    def is_worth_trying(self, fault: Fault, target: Target) -> bool:
        """Not where such a plan has failed already, with a watch that did all it could."""
        if fault.kind is not FaultKind.MEMORY or not isinstance(target, (ModelTarget, StepTarget, LaterCalls)):
            return False
        if fault.overflowed and isinstance(target, StepTarget):  # its models are asked next
            return False
        models = target.models()
        if all(index_of(model).compiled for model in models) and (models or not isinstance(target, LaterCalls)):
            return False
        known = next((plan for plan in cache.in_force(target) if isinstance(plan, MemoryPlan)), None)
        if known is None or self.recomputes > known.recomputes:
            return True
        watched = any(each.watched for model in models for each in budgets.all_of(model))
        return type(known) is type(self) and not fault.overflowed and (not watched or isinstance(target, StepTarget))

    def suits(self, target: object) -> bool:
        return isinstance(target, (ModelTarget, LaterCalls))

    def replaces(self, other: Plan[Any]) -> bool:
        return other.saves_memory and other.per_model

    def wrap(self, call: Call, target: Target) -> Call:
        return partial(self._forward, call, target) if isinstance(target, ModelTarget) else call

    def relaxed(self, target: Target) -> list[None]:
        """No trial is needed, since a watched pass cannot fail where this plan would do."""
        budget, room = _budget_of(target), device_memory.room_on(target.gpu())
        more = room is None or budget.room is None or room > budget.room * (1 + _MORE_ROOM)
        budget.room = room if more else budget.room
        if room is None or budget.overflows or (more and budget.chunked):
            budget.watch(from_scratch=room is None)
            budget.chunked = set() if more else budget.chunked
        return [None] if more and (not watch.is_possible(target) or (budget.has_large_ops and not budget.needs)) else []

    def is_needed(self, target: Target) -> bool:
        """In any of the model's modes."""
        found = [_budget_of(target), *budgets.all_of(target.owner)]
        return not (watch.is_possible(target) and all(each.is_spent for each in found))

    def begin_without_a_model(self, target: LaterCalls) -> None:
        """The next pass may begin after backward or after the update, so one that has saved nothing begins again."""
        budget, earlier = _budget_of(target), self._latest_pass
        if earlier is not None and not earlier.saves and earlier.thread == threading.get_ident():
            earlier.begin(target.scope, self._watch(budget, target, True), _kernels_for(budget, target))
        else:
            self._latest_pass = self._begin(budget, target, target.device, 1, True)

    def _forward(self, forward: Call, target: ModelTarget) -> Any:
        call, scope, budget = target.call, target.scope, _budget_of(target)
        weight = next(call.module.parameters(), None)
        devices = [each.device for each in (*call.inputs(), *([] if weight is None else [weight]))]
        device = next((each for each in devices if each.type == "cuda"), torch.device("cpu"))
        saves = call.records_graph and not call.index.compiled and not torch_private.saves_are_hooked()
        saving = self._begin(budget, target, device, call.size, saves)
        self._remind(budget, call.module)
        mode = None if saving else self._watch(budget, target, call.records_graph)
        # Only in its own thread does a guard get to end a pass that outlasts the model.
        goes_on = not scope.in_other_thread and torch_private.CAN_READ_SAVED_TENSOR_HOOKS and watch.is_possible(None)
        try:
            with (
                budget.meter.running(),
                contextlib.nullcontext() if call.records_graph else evicting(target),
                mode.watching() if mode else contextlib.nullcontext(),
            ):
                output = forward()
        except BaseException:
            goes_on = False
            raise
        finally:
            if saving and not goes_on:
                saving.end()
        if saving:
            saving.settle()
        return output

    def _begin(
        self, budget: Budget, target: Target, device: torch.device, size: int, saves: bool
    ) -> ForwardPass | None:
        scope = target.scope
        if budget.plan is None or budget.plan() is not self:
            budget.watch(from_scratch=budget.is_spent)
            budget.plan, budget.room = weakref.ref(self), device_memory.room_on(target.gpu())
        fragmentation.avoid(self, target.gpu())
        limit = 0 if limits.is_searching() or fallback.why_pointless(device) else scope.settings.host_limit
        if budget.moves != reclaim.moves():
            budget.moves = reclaim.moves()
            budget.note_move(of_operands=reclaim.may_hold_operands())
        may_fit = budget.ran_short or not budget.overflows
        if budget.has_used_the_reserve and (gpu := target.gpu()):
            reserve.of(gpu).fill()  # now, while there is room
        budget.begin(size := max(size, 1), target.gpu(), measures=limit != 0)
        if saves and may_fit and budget.watched and fallback.on_host():
            reclaim.flush()
        saving = self._plan_pass(budget, target, device, size, limit) if saves else None
        budget.note_pass(saving)
        if saving:
            saving.begin(scope, self._watch(budget, target, True), _kernels_for(budget, target))
        return saving

    def _plan_pass(
        self, budget: Budget, target: Target, device: torch.device, size: int, limit: fallback.Limit
    ) -> ForwardPass | None:
        speeds, free = rates.of(device, limit), reclaim.room_on(device)
        room = _EVERYTHING if free is None else free
        policy, allowed = budget.plan_pass(room, speeds, may_offload=limit != 0)
        if not watch.is_possible(target):
            policy, allowed = Policy(offload=math.inf), [Limit(_EVERYTHING, 0)]
        weights = [weight for model in target.models() for weight in index_of(model).parameters()]
        if allowed and limit != 0 and room < budget.asked_at * (1 - 2 * _MORE_ROOM):
            budget.asked_at = room
            _ask_for_room(device, room, policy, weights)
        if not (allowed or budget.needs_mode or budget.chunked or budget.reads_the_host or budget.has_large_ops):
            return None
        grads = sum(each.nbytes for each in weights if each.requires_grad and each.is_leaf and each.grad is None)
        setting = Setting(size, room, grads, self.recomputes, limit, speeds)
        return ForwardPass(device, budget, policy, allowed, setting)

    def _watch(self, budget: Budget, target: Target, records_graph: bool) -> MemoryPressureMode | None:
        needs_help = records_graph and (budget.chunked or budget.reads_the_host)  # beneath autograd
        if not ((budget.needs_mode or needs_help) and watch.is_possible(target)):
            return None
        return mode_for(budget, target.scope)

    def _remind(self, budget: Budget, model: Module) -> None:
        now, knows = time.monotonic(), budget.is_settled or budget.passes > _PASSES_TO_SETTLE
        if knows and (budget.told_at is None or now > budget.told_at + _REMIND_EVERY):
            budget.told_at = now
            if budget.policy.offload or budget.is_slowed:
                name, how = type(unwrapped(model)).__name__, how_slow(budget, as_ratio=True)
                log("WARNING", f"cudnn_guard: {name} runs {how} With `host_memory=0` it would raise the error.")


@contextlib.contextmanager
def for_backward(scope: Scope, passes: list[ForwardPass]) -> Iterator[None]:
    """Goes around a backward pass, while graphs of these passes live."""
    with contextlib.ExitStack() as stack:
        latest = {id(each.budget): each for each in passes}.values()
        for each in latest:
            stack.enter_context(each.meter.running())
        watched = next((each for each in reversed(latest) if each.budget.needs_mode and each.has_had_modes), None)
        if watched is not None and not watch.is_active():
            stack.enter_context(mode_for(watched.budget, scope).watching())
        del passes[:], latest, watched  # so that they end with their graphs
        yield


def evicting(target: ModelTarget) -> contextlib.AbstractContextManager[None]:
    """Goes around a call that records no graph, or that is compiled."""
    call, scope = target.call, target.scope
    is_plain = scope.retrying is None and not (scope.dry_run or limits.is_searching())
    if is_plain and (limit := scope.settings.host_limit) != 0 and (call.index.compiled or watch.is_possible(target)):
        device = target.gpu() or torch.device("cpu")
        found = unseen("looking at the room on the GPU", eviction.for_call, call.module, call.size, device, limit)
        if found is not None:
            return (GeneratedCode if call.index.compiled else IdleTensorMode)(found).evicting()
    return contextlib.nullcontext()


def mode_for(budget: Budget, scope: Scope) -> MemoryPressureMode:
    return MemoryPressureMode(budget, may_chunk=scope.settings.allows("split_batch") or scope.settings.host_limit != 0)


def how_slow(budget: Budget, as_ratio: bool) -> str:
    measured, size = budget.meter.describe(as_ratio), describe_size(fallback.pinned())
    how = f", which takes {measured}" if measured else ", which is slow"
    return f"with up to {size} in host memory{how}; {size} more on the GPU would end that."


def _budget_of(target: Target) -> Budget:
    return budgets.of(target.owner, target.call.modes if isinstance(target, ModelTarget) else None)


def _ask_for_room(device: torch.device, room: float, policy: Policy, weights: list[Tensor]) -> None:
    """Looking for what could move takes a second, so only where much is to be gained."""
    explained = sum(each.nbytes * (_STATE_AND_GRADS if each.requires_grad else 1) for each in weights)
    has_others = reclaim.held_on(device) - explained > _MORE_ROOM * room
    for_state = policy.wants_room if min(policy.wants_room, explained / 2) > _MORE_ROOM * room else 0.0
    if has_others or for_state:
        reclaim.want_room(device, room + for_state, room + min(policy.recompute + policy.offload, _EVERYTHING))


def _kernels_for(budget: Budget, target: Target) -> contextlib.AbstractContextManager[None] | None:
    """They go on through the loss."""
    return (
        kernels.switched_on(budget) if (budget.watched or budget.has_large_ops) and watch.is_possible(target) else None
    )
