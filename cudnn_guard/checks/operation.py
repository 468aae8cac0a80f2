"""The checks of one call of an operation: which are due, and making them around the call."""

from __future__ import annotations

import time
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch.utils.data import get_worker_info

from cudnn_guard import torch_private
from cudnn_guard.checks import comparison, finite, known_bugs, planning, schedule
from cudnn_guard.checks.references import REFERENCES
from cudnn_guard.checks.references.reference import Reference
from cudnn_guard.checks.schedule import CheckedPass, History
from cudnn_guard.diagnosis.tables.bugs import Bug
from cudnn_guard.diagnosis.tables.statuses import WRONG_VALUES
from cudnn_guard.engine.best_effort import best_effort
from cudnn_guard.engine.fault import WrongValues
from cudnn_guard.engine.scope import Scope
from cudnn_guard.environment import health
from cudnn_guard.ops.call import Call
from cudnn_guard.ops.operation import Op
from cudnn_guard.state import tensors
from cudnn_guard.state.weak import put_bounded


@dataclass
class OpCheck:
    """What is done around one call that goes to cuDNN."""

    op: Op
    call: Call
    history: History
    this_pass: CheckedPass | None
    layer: int  # a hash of the layer and of the call's form
    signature: int
    entry: int  # what the history knows the call by
    compares: bool = False
    looks_for_non_finite: bool = False
    is_timed: bool = False
    charge: Callable[[float], None] | None = None  # the budget that pays for the comparison, if one does
    bug: Bug | None = None  # a known one that gives wrong values, and that the call matches

    def run(self, run: Callable[[], Any]) -> Any:
        """Raises `WrongValues` for a result that is cuDNN's fault, with the arguments as they were before."""
        if self.bug is not None and known_bugs.must_not_run(self.op, self.call):
            raise WrongValues(f"{WRONG_VALUES} in calls like this one: {self.bug.what}")
        if self.is_timed:
            run = partial(planning.timed, self.op, self.call, self.signature, self.layer, run)
        reference = None
        if self.compares or self.looks_for_non_finite:
            reference = best_effort("checking a result", self._reference)
        result = run()
        if reference is not None and (message := self._judge(reference, result)) is not None:
            self.history.note_fault(self.op.kind, self.signature, message)
            reference.undo(self.call)
            is_known = message.startswith(WRONG_VALUES)
            raise WrongValues(f"{message}. In this release, {self.bug.what}" if self.bug and is_known else message)
        return result

    def _reference(self) -> Reference:
        with torch_private.unobserved():
            return REFERENCES[self.op.kind, self.op.phase](self.op, self.call)

    def _judge(self, reference: Reference, result: Any) -> str | None:
        history, outcome = self.history, best_effort("checking a result", self._verdict, reference, result)
        passed, fault = outcome or comparison.Outcome()
        if fault or not self.compares:
            return fault
        if not passed and self.signature in history.wrong:  # a check that has shown nothing does not clear it
            return history.wrong[self.signature]
        if passed and self.signature not in history.passed:
            put_bounded(history.passed, self.signature, self.this_pass or True, schedule.MAX_ENTRIES)
        for table, key in ((history.layers, self.layer), (history.signatures, self.entry)):
            schedule.count_try(table, key, passed or not reference.can_compare())
        if self.this_pass is not None and history.signatures.get(self.entry):
            self.this_pass.shape.unfinished = True
        return None

    def _verdict(self, reference: Reference, result: Any) -> comparison.Outcome:
        if self.charge and (given := self.call[self.op.input]).is_cuda:  # the program's own work is not the cost
            torch.cuda.current_stream(given.device).synchronize()
        is_known = self.history.passed.get(self.signature, self.this_pass) is not self.this_pass
        has_passed = is_known and self.compares and self.bug is None  # a known bug may read memory that changes
        start = time.monotonic()
        try:
            return comparison.judge(reference, self.call, result, self.compares, has_passed)
        finally:
            if self.charge:
                self.charge(time.monotonic() - start)


def may_be_due(op: Op, scope: Scope, this_pass: CheckedPass | None) -> bool:
    return op.uses_cudnn and not scope.dry_run and (this_pass is not schedule.IDLE or finite.wants_op(op, scope))


def due(
    op: Op, call: Call, scope: Scope, owner: object, layer: Hashable, this_pass: CheckedPass | None
) -> OpCheck | None:
    """`owner` is the model, or the guard's site. `layer` tells the layer from the owner's others."""
    is_idle, this_pass = this_pass is schedule.IDLE, None if this_pass is schedule.IDLE else this_pass
    if this_pass is not None:
        this_pass.shape.phases.add(op.phase)
        this_pass.shape.risky |= op.skips_cudnn(call)
    if not _can_check(op, call) or health.is_capturing() or get_worker_info() is not None:
        return None
    history, signature = schedule.history_of(owner), schedule.signature(call)
    entry = hash((signature, op.kind, layer if history.era else None))
    check = OpCheck(op, call, history, this_pass, hash((layer, schedule.form(op, call))), signature, entry)
    # A recomputation repeats a call that has been seen, and must save what that saved.
    if op.phase == "backward" or not torch_private.in_backward():
        check.looks_for_non_finite = finite.wants_op(op, scope)
        if scope.settings.check_results and not is_idle:
            _look_for_known_bugs(check)
            _schedule(check)
    if planning.plans_by_shape(op, call):
        check.is_timed = planning.is_new(op, signature)
        history.is_watched |= check.is_timed or (op.kind == "attention" and scope.settings.check_results)
    return check if check.compares or check.looks_for_non_finite or check.is_timed else None


def _look_for_known_bugs(check: OpCheck) -> None:
    if check.this_pass is not None and check.this_pass.shape.is_weightless and check.call["philox_seed"] is not None:
        # No projection stands between attention and the layout of the loss's gradient.
        check.this_pass.shape.risky = True
    for bug in known_bugs.matches(check.op, check.call):
        check.history.is_watched = True
        if check.this_pass is not None:
            check.this_pass.shape.risky = True
        with torch_private.unobserved():
            if known_bugs.is_spared(bug, check.call):
                continue
        check.looks_for_non_finite = True
        if bug.silent == WRONG_VALUES:
            check.compares, check.bug = True, bug


def _schedule(check: OpCheck) -> None:
    history, this_pass = check.history, check.this_pass
    turn = history.turn_outside_models() if this_pass is None else this_pass.turn
    if turn is not None and turn.takes_next() and not check.compares:
        check.compares, check.charge = True, turn.spend
    elif turn is None and this_pass is not None and this_pass.granted and not this_pass.shape.risky:
        history.spend(schedule.INTERCEPTION_SECONDS)
    if not history.signatures.get(check.entry, True):  # it has passed, perhaps in another layer
        history.layers.setdefault(check.layer, 0)
        return
    if history.layers.get(check.layer, True) or check.op.kind in history.caught or check.compares:
        check.compares = True
    elif history.has_time() if this_pass is None else this_pass.granted:
        check.compares, check.charge = True, history.spend
        if this_pass is None:  # outside a model, each call is a pass of its own
            history.begin_spending()
    if this_pass is not None and (
        not check.compares or (this_pass.shape.passes > 1 and check.entry not in history.signatures)
    ):
        this_pass.shape.unfinished = True


def _can_check(op: Op, call: Call) -> bool:
    reference, given = REFERENCES.get((op.kind, op.phase)), call[op.input]
    if reference is None or not all(map(tensors.is_plain, call.tensors())):
        return False
    if op.kind == "attention":  # on a GPU, the operation itself is cuDNN's
        enabled = given.is_cuda or torch.backends.cuda.cudnn_sdp_enabled()
    else:
        enabled = torch.backends.cudnn.enabled
    fits = given.is_floating_point() and given.numel() and (given.is_cuda or given.is_cpu)
    return bool(enabled and fits) and reference.may_use_cudnn(call)
