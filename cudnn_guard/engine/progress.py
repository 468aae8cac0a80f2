"""How far this process has come, and how long its steps take with and without remedies."""

from __future__ import annotations

import contextlib
import statistics
import time
import weakref
from collections import deque

import torch
from torch.nn import Module
from torch.optim import Optimizer

from cudnn_guard import torch_private
from cudnn_guard.reporting.summary import Costs

_TIMED = 25  # of the latest steps


class Progress:
    """The optimizer steps that guards have seen. Only the first optimizer's are timed, as a GAN has two."""

    steps = 0
    has_gaps = False  # whether the program has run on without a guard, and so may have made steps unseen
    last_update = 0  # the number of the first autograd node after it
    earlier_peak = 0  # of the steps before any incident
    has_trained_in_eval_mode: bool | None = None
    _has_had_incident = _is_disturbed = False
    _recovering = _recovering_in_step = 0.0  # seconds
    _slowed = 0  # steps

    def __init__(self) -> None:
        self.remedies: set[str] = set()  # in the last step; a model that has ended since has taken its plans with it
        self._timed: weakref.ref[Optimizer] | None = None
        self._step_began = 0.0
        self._plain, self._remedied = deque[float](maxlen=_TIMED), deque[float](maxlen=_TIMED)

    def count_step(self, optimizer: Optimizer, model: Module | None) -> bool:
        """Returns whether it is the optimizer that is timed."""
        self.steps, self.last_update = self.steps + 1, torch_private.next_node_number()
        if not self.steps & (self.steps - 1):  # reading the allocator's figures takes too long for every step
            self.has_trained_in_eval_mode = model is not None and not model.training
            if torch.cuda.is_initialized() and not self._has_had_incident:
                with contextlib.suppress(RuntimeError):  # a pluggable allocator has none
                    self.earlier_peak = torch.cuda.max_memory_allocated()
        timed, now = self._timed and self._timed(), time.monotonic()
        if timed is None:
            self._timed = weakref.ref(optimizer)
            self._plain.clear()
        elif timed is not optimizer:
            return False
        elif self._is_disturbed:
            usual = statistics.median(self._plain) if self._plain else float("inf")
            self._recovering += max(0.0, now - self._step_began - usual - self._recovering_in_step)
        else:
            self._slowed += bool(self.remedies)
            (self._remedied if self.remedies else self._plain).append(now - self._step_began)
        self._step_began, self._is_disturbed, self._recovering_in_step = now, False, 0.0
        return True

    def step(self, is_training: bool) -> int | None:
        return self.steps or (0 if is_training and not self.has_gaps else None)

    def count_incident(self, seconds: float) -> None:
        self._has_had_incident = self._is_disturbed = True
        self._recovering += seconds
        self._recovering_in_step += seconds

    def costs(self) -> Costs:
        plain, remedied = (statistics.median(each) if each else None for each in (self._plain, self._remedied))
        return Costs(self.steps, self._recovering, self._slowed, plain, remedied)


current = Progress()
