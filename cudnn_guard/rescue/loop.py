"""The position of the training loop from step to step, and the checkpoints that are taken in between."""

from __future__ import annotations

import time
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch.nn import Module
from torch.optim import Optimizer

from cudnn_guard.environment.health import is_capturing
from cudnn_guard.reporting.log import log
from cudnn_guard.rescue import resumption, shards
from cudnn_guard.rescue.fileformat import Contents
from cudnn_guard.rescue.interval import CheckpointInterval
from cudnn_guard.rescue.objects import StatefulObjects, identity
from cudnn_guard.rescue.pending import PendingCheckpoint
from cudnn_guard.rescue.writer import AsyncWriter

Mode = tuple[bool, bool]  # of a forward pass: `module.training`, and whether gradients are on

_LONG_STEP = 10.0  # seconds; such a step, a whole epoch perhaps, is worth a checkpoint the moment it ends

_UNFINISHED = "It was taken before the next step began, so what the loop had yet to do after step {} is left out."


class _ForwardCall(NamedTuple):
    """A module's identity, and the mode in which it was called."""

    module: int
    training: bool
    grad: bool


class LoopTracker:
    """The position of one run of the training loop, from the start or from one `restore()`."""

    def __init__(
        self, objects: StatefulObjects, writer: AsyncWriter, every: int | None, resumed: Contents | None = None
    ) -> None:
        self.steps: int = resumed["steps"] if resumed else 0
        self.in_step = False
        self.started = False
        self.training_modes: set[Mode] = set(resumed["training_modes"]) if resumed else {(True, True)}
        self.caveats: list[str] = []  # reasons why the number of steps may not be the loop's
        self.stepped: set[int] = set()  # the optimizers that have stepped since the last training forward
        self._objects = objects
        self._writer = writer
        self._interval = CheckpointInterval(every)
        self._pending: PendingCheckpoint | None = None
        self._postponed = False  # a checkpoint was due and could not be taken
        self._began = 0.0
        self._sharded = False

        # What happens between `restore()` and the first step shows what the loop does at its top: which objects it
        # advances, and which modules it calls without training them (a teacher, a GAN's generator).
        first, second = objects.fingerprints(), objects.fingerprints()
        self._fingerprints = {name: value for name, value in first.items() if second[name] == value}  # no clocks
        self._early: set[str] | None = set(resumed["early"]) if resumed else None
        self._leading_calls: set[_ForwardCall] | None = None  # the untrained calls that led up to the latest step
        self._calls: set[_ForwardCall] = set()  # those since
        self._expected = (resumed["random"], resumed["next_step"]) if resumed and resumed["next_step"] else None

        self._epochs: dict[str, int] = {}  # the schedulers' at the start of the latest step
        self._epochs_at_end: dict[str, int] = {}
        self._schedules_in_step: bool | None = None
        self._validating = False
        self._unsettled = False  # validation has drawn random numbers, or run in training mode
        self._maybe_logging: tuple[Contents, bool] | None = None  # a checkpoint that may have come too soon

    def before_call(self) -> None:
        """A decorated call begins, which may turn out to be the next step."""
        if self._pending and not self._pending.taken:
            self._take(self._pending, current=True)

    def before_untrained_forward(self, module: Module, decorated: bool) -> None:
        """A module runs between two steps without being trained."""
        call = _ForwardCall(id(module), module.training, torch.is_grad_enabled())
        leads_step = self._leading_calls is None or call in self._leading_calls
        if leads_step:
            self._calls.add(call)
        pending = self._pending
        if pending is None:
            return
        if leads_step:
            if call.training and not pending.current:  # it is about to change its running statistics
                self._take(pending, current=True)
            return
        self._validating = True
        if not self._unsettled:
            self._unsettled = call.training or not resumption.same_random(pending.random, resumption.current_random())
            if not pending.taken:
                self._take(pending, current=False)
            elif self._unsettled:
                self._publish(pending)
        if not decorated:
            self._include_validation(pending)

    def after_untrained_guard(self) -> None:
        """A guard ends without having trained anything."""
        if self._pending and self._validating:
            self._include_validation(self._pending)
        elif self._pending and not any(call.training for call in self._calls):
            self._pending.current = False
        self._validating = False

    def begin(self, updated: bool = False) -> None:
        """A step has begun. `updated`: that was seen only at its optimizer's step, too late for a copy."""
        self.in_step = True
        self._began = time.monotonic()
        self._leading_calls, self._calls = self._calls, set()
        pending, self._pending = self._pending, None
        self._epochs = self._objects.epochs()
        if not self.started:
            self.started = True
            self._start(updated)
        if pending is None:
            return
        self._writer.pending = None
        if not pending.current:
            if updated or is_capturing():
                self._postponed = True
                return
            pending.take(self.stepped, self._interval)
        next_step = resumption.describe_step_start(updated, self._stable_fingerprints())
        checkpoint = pending.as_checkpoint(True, **self._metadata(), next_step=next_step)
        self._writer.keep(checkpoint, pending.write)
        if self._epochs == self._epochs_at_end and not (self._early or self._schedules_in_step):
            self._maybe_logging = checkpoint.contents, pending.write

    def continue_step(self) -> None:
        """One more training forward in a `with` block's step."""
        if not self._maybe_logging or self._objects.epochs() == self._epochs:
            return
        (contents, write), self._maybe_logging = self._maybe_logging, None
        scalers = self._objects.of_type(torch.amp.GradScaler)
        # The scheduler has stepped only now. Unless a scaler skipped an update, the forward that seemed to begin this
        # step was the last one's logging.
        if all(scaler.state_dict() == contents["objects"][name] for name, scaler in scalers.items()):
            if self._start_checkpoint(write) and self._pending:
                self._pending.random = contents["next_step"]["random"]
            self._calls = self._leading_calls or set()
            self.begin()

    def note_update(self, optimizer: Optimizer) -> None:
        self.stepped.add(identity(optimizer))
        self._maybe_logging = None

    def finish(self, count: int, copy: bool) -> None:
        """The step has ended, with `count - 1` skipped ones before it."""
        self.steps += count
        self._writer.steps = self.steps
        self._epochs_at_end = self._objects.epochs()
        if self._schedules_in_step is None:  # the first step has no earlier one's logging before it
            self._schedules_in_step = count == 1 and self._epochs_at_end != self._epochs
        self.in_step = self._validating = self._unsettled = False
        self._maybe_logging = None
        due, write = self._interval.plan(self.steps) if copy else (False, False)
        if (
            (due or self._postponed)
            and self._start_checkpoint(write)
            and self._pending
            and time.monotonic() - self._began > _LONG_STEP
        ):
            self._unsettled = True
            self._take(self._pending, current=False)
            self._pending.taken = self._unsettled = False

    def copy_now(self) -> None:
        """Finish the pending checkpoint at once, for a loop whose next step cannot be seen to begin."""
        pending, self._pending = self._pending, None
        if pending:
            pending.take(self.stepped, self._interval)
            self._writer.keep(pending.as_checkpoint(True, **self._metadata(), next_step=None), pending.write)

    def add_caveat(self, caveat: str) -> None:
        if caveat not in self.caveats:
            self.caveats.append(caveat)
            log("WARNING", f"Rescue may not resume this run exactly. {caveat}")

    def _include_validation(self, pending: PendingCheckpoint) -> None:
        """What has run so far was validation, and belongs to the last step."""
        pending.current = False
        pending.random = resumption.current_random()

    def _start(self, updated: bool) -> None:
        self._sharded = any(shards.is_sharded(parameter) for _, parameter in self._objects.parameters())
        fingerprints = self._stable_fingerprints()
        if self._early is None:
            self._early = self._advanced_at_top(fingerprints)
        if self._expected and self._expected[1]["updated"] == updated:
            for difference in resumption.align_step_start(*self._expected, fingerprints):
                log("WARNING", f"Rescue: the run may not resume exactly at step {self.steps}. {difference}")

    def _stable_fingerprints(self) -> dict[str, str]:
        return {name: value for name, value in self._objects.fingerprints().items() if name in self._fingerprints}

    def _advanced_at_top(self, fingerprints: dict[str, str]) -> set[str]:
        named = self._objects.named()
        early = {
            name
            for name, item in named.items()
            if not isinstance(item, (Module, Optimizer))
            and (isinstance(item, Iterable) or fingerprints.get(name) != self._fingerprints.get(name))
        }
        scheduled = [getattr(named[name], "optimizer", None) for name in early]
        return early | {name for name, item in self._objects.of_type(Optimizer).items() if item in scheduled}

    def _start_checkpoint(self, write: bool) -> bool:
        self._postponed = True
        # FSDP2 keeps the gradients that it accumulates out of reach.
        if is_capturing() or (self._sharded and not self.stepped and self._objects.optimizers()):
            return False
        buffers = self._writer.free_buffers()
        if buffers is not None:
            self._postponed = False
            self._pending = PendingCheckpoint(self.steps, write, self._objects, self._early or (), buffers)
        return buffers is not None

    def _take(self, pending: PendingCheckpoint, current: bool) -> None:
        if not is_capturing():
            self._writer.pending = None
            pending.take(self.stepped, self._interval)
            pending.current = current
            self._publish(pending)

    def _publish(self, pending: PendingCheckpoint) -> None:
        """Give the writer the pending checkpoint, in case the next step never begins."""
        epochs = self._objects.epochs()
        advanced = {name for name in epochs if epochs[name] != self._epochs.get(name)}
        waiting = self._objects.updated_after_step() - advanced - (self._early or set())
        notes = self._metadata(_UNFINISHED.format(self.steps))
        self._writer.pending = pending.as_checkpoint(not (waiting or self._unsettled), **notes, next_step=None)

    def _metadata(self, *caveats: str) -> dict[str, Any]:
        return {"caveats": [*self.caveats, *caveats], "training_modes": sorted(self.training_modes)}
