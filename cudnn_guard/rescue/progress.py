"""Follows the training loop from step to step, and has the state copied in between."""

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
from cudnn_guard.rescue.cadence import Cadence
from cudnn_guard.rescue.copies import Copies
from cudnn_guard.rescue.draft import Draft
from cudnn_guard.rescue.fileformat import Contents
from cudnn_guard.rescue.objects import Objects, identity

Mode = tuple[bool, bool]  # of a forward pass: `module.training`, and whether gradients are on

_LONG_STEP = 10.0  # seconds; such a step, a whole epoch perhaps, is worth a copy the moment it ends

_UNFINISHED = "It was taken before the next step began, so what the loop had yet to do after step {} is left out."


class _Call(NamedTuple):
    module: int
    training: bool
    grad: bool


class Progress:
    """The state of one run of the loop: from the start, or from one `restore()`."""

    def __init__(self, objects: Objects, copies: Copies, every: int | None, resumed: Contents | None = None) -> None:
        self.steps: int = resumed["steps"] if resumed else 0
        self.in_step = False
        self.started = False
        self.training_modes: set[Mode] = set(resumed["training_modes"]) if resumed else {(True, True)}
        self.caveats: list[str] = []  # reasons why the number of steps may not be the loop's
        self.spent: set[int] = set()  # the optimizers that have stepped since the last training forward
        self._objects = objects
        self._copies = copies
        self._cadence = Cadence(every)
        self._draft: Draft | None = None
        self._owed = False  # a copy was due and could not be taken
        self._began = 0.0
        self._sharded = False

        # What happens between `restore()` and the first step shows what the loop does at its top: which objects it
        # advances, and which modules it calls without training them (a teacher, a GAN's generator).
        first, second = objects.fingerprints(), objects.fingerprints()
        self._fingerprints = {name: value for name, value in first.items() if second[name] == value}  # no clocks
        self._early: set[str] | None = set(resumed["early"]) if resumed else None
        self._openers: set[_Call] | None = None
        self._calls: set[_Call] = set()
        self._expected = (resumed["random"], resumed["next_step"]) if resumed and resumed["next_step"] else None

        self._epochs: dict[str, int] = {}  # the schedulers' at the start of the latest step
        self._epochs_at_end: dict[str, int] = {}
        self._schedules_in_step: bool | None = None
        self._validating = False
        self._disturbed = False  # validation has drawn random numbers, or run in training mode
        self._maybe_logging: tuple[Contents, bool] | None = None  # a copy that may have come too soon

    def approach(self) -> None:
        """A decorated call begins, which may turn out to be the next step."""
        if self._draft and not self._draft.taken:
            self._take(self._draft, current=True)

    def pass_by(self, module: Module, decorated: bool) -> None:
        """A module runs between two steps without being trained."""
        call = _Call(id(module), module.training, torch.is_grad_enabled())
        opens_steps = self._openers is None or call in self._openers
        if opens_steps:
            self._calls.add(call)
        draft = self._draft
        if draft is None:
            return
        if opens_steps:
            if call.training and not draft.current:  # it is about to change its running statistics
                self._take(draft, current=True)
            return
        self._validating = True
        if not self._disturbed:
            self._disturbed = call.training or not resumption.same_random(draft.random, resumption.current_random())
            if not draft.taken:
                self._take(draft, current=False)
            elif self._disturbed:
                self._offer(draft)
        if not decorated:
            self._move_top(draft)

    def retreat(self) -> None:
        """A guard ends without having trained anything."""
        if self._draft and self._validating:
            self._move_top(self._draft)
        elif self._draft and not any(call.training for call in self._calls):
            self._draft.current = False
        self._validating = False

    def begin(self, updated: bool = False) -> None:
        """A step has begun. `updated`: that was seen only at its optimizer's step, too late for a copy."""
        self.in_step = True
        self._began = time.monotonic()
        self._openers, self._calls = self._calls, set()
        draft, self._draft = self._draft, None
        self._epochs = self._objects.epochs()
        if not self.started:
            self.started = True
            self._start(updated)
        if draft is None:
            return
        self._copies.draft = None
        if not draft.current:
            if updated or is_capturing():
                self._owed = True
                return
            draft.take(self.spent, self._cadence)
        next_step = resumption.landmark(updated, self._changeable())
        copy = draft.as_copy(True, **self._notes(), next_step=next_step)
        self._copies.keep(copy, draft.write)
        if self._epochs == self._epochs_at_end and not (self._early or self._schedules_in_step):
            self._maybe_logging = copy.contents, draft.write

    def go_on(self) -> None:
        """One more training forward in a `with` block's step."""
        if not self._maybe_logging or self._objects.epochs() == self._epochs:
            return
        (contents, write), self._maybe_logging = self._maybe_logging, None
        scalers = self._objects.of_type(torch.amp.GradScaler)
        # The scheduler has stepped only now. Unless a scaler skipped an update, the forward that seemed to begin this
        # step was the last one's logging.
        if all(scaler.state_dict() == contents["objects"][name] for name, scaler in scalers.items()):
            if self._open(write) and self._draft:
                self._draft.random = contents["next_step"]["random"]
            self._calls = self._openers or set()
            self.begin()

    def note_update(self, optimizer: Optimizer) -> None:
        self.spent.add(identity(optimizer))
        self._maybe_logging = None

    def finish(self, count: int, copy: bool) -> None:
        """The step has ended, with `count - 1` skipped ones before it."""
        self.steps += count
        self._epochs_at_end = self._objects.epochs()
        if self._schedules_in_step is None:  # the first step has no earlier one's logging before it
            self._schedules_in_step = count == 1 and self._epochs_at_end != self._epochs
        self.in_step = self._validating = self._disturbed = False
        self._maybe_logging = None
        due, write = self._cadence.plan(self.steps) if copy else (False, False)
        if (due or self._owed) and self._open(write) and self._draft and time.monotonic() - self._began > _LONG_STEP:
            self._disturbed = True
            self._take(self._draft, current=False)
            self._draft.taken = self._disturbed = False

    def copy_now(self) -> None:
        """For a loop whose next step cannot be seen to begin."""
        draft, self._draft = self._draft, None
        if draft:
            draft.take(self.spent, self._cadence)
            self._copies.keep(draft.as_copy(True, **self._notes(), next_step=None), draft.write)

    def doubt(self, caveat: str) -> None:
        if caveat not in self.caveats:
            self.caveats.append(caveat)
            log("WARNING", f"Rescue may not resume this run exactly. {caveat}")

    def _move_top(self, draft: Draft) -> None:
        """What has run so far was validation, and belongs to the last step."""
        draft.current = False
        draft.random = resumption.current_random()

    def _start(self, updated: bool) -> None:
        self._sharded = any(shards.is_sharded(parameter) for _, parameter in self._objects.parameters())
        fingerprints = self._changeable()
        if self._early is None:
            self._early = self._advanced_at_top(fingerprints)
        if self._expected and self._expected[1]["updated"] == updated:
            for difference in resumption.rejoin(*self._expected, fingerprints):
                log("WARNING", f"Rescue: the run may not resume exactly at step {self.steps}. {difference}")

    def _changeable(self) -> dict[str, str]:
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

    def _open(self, write: bool) -> bool:
        self._owed = True
        # FSDP2 keeps the gradients that it accumulates out of reach.
        if is_capturing() or (self._sharded and not self.spent and self._objects.optimizers()):
            return False
        buffers = self._copies.free_buffers()
        if buffers is not None:
            self._owed = False
            self._draft = Draft(self.steps, write, self._objects, self._early or (), buffers)
        return buffers is not None

    def _take(self, draft: Draft, current: bool) -> None:
        if not is_capturing():
            self._copies.draft = None
            draft.take(self.spent, self._cadence)
            draft.current = current
            self._offer(draft)

    def _offer(self, draft: Draft) -> None:
        """Make the draft available in case the next step never begins."""
        epochs = self._objects.epochs()
        stepped = {name for name in epochs if epochs[name] != self._epochs.get(name)}
        waiting = self._objects.followers() - stepped - (self._early or set())
        notes = self._notes(_UNFINISHED.format(self.steps))
        self._copies.draft = draft.as_copy(not (waiting or self._disturbed), **notes, next_step=None)

    def _notes(self, *caveats: str) -> dict[str, Any]:
        return {"caveats": [*self.caveats, *caveats], "training_modes": sorted(self.training_modes)}
