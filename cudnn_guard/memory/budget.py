"""How much of what a model saves must leave the GPU. It is learnt from the passes that run short."""

from __future__ import annotations

import math
import time
import weakref
from dataclasses import dataclass, field

import torch

from cudnn_guard.memory.saved import Schedule
from cudnn_guard.memory.slowdown import Meter
from cudnn_guard.memory.verification import Trust
from cudnn_guard.state.weak import WeakIdDict

_MARGIN = 0.03  # of what is saved, against fragmentation
_CALM_PASSES = 2  # in a row; an optimizer takes its state after the first
_MAX_MARGINS = 4
_LARGE_INPUTS_ENDED = 60.0  # seconds
_LEAST_SEGMENT_SHARE = 0.1


@dataclass
class Amounts:
    """Bytes of saved tensors, by where they go."""

    recompute: float = 0.0
    offload: float = 0.0


@dataclass
class Way:
    """One way of making room, as the watched passes have learnt it."""

    offloads_first: bool = False
    amounts: Amounts = field(default_factory=Amounts)
    segment_share: float = 1 / 3  # of the room, for the tensors that are replayed together
    schedule: Schedule = field(default_factory=Schedule)
    milliseconds: float | None = None  # of a pass


@dataclass(eq=False)
class Budget:
    """What is known of one model in one combination of modes.

    A watched pass makes room whenever an operation fails for lack of it, and tries that operation again. Later passes
    do as much ahead, and need no watch. Where both recomputing and offloading are needed, both orders are timed.
    """

    size: int = 0  # of the largest input
    total: int = 0  # the bytes saved at that size
    way: Way = field(default_factory=Way)
    chunked: set[object] = field(default_factory=set)  # convolutions, by their shapes
    trust: Trust = field(default_factory=Trust)
    op_count: int = 0  # of a whole pass
    overwrites: bool = False  # whether a pass has written to what a recipe held
    has_offloaded: bool = False
    meter: Meter = field(default_factory=Meter)  # of the latest pass that was measured
    plan: weakref.ref[object] | None = None  # that ran the latest pass
    room: int | None = None  # on the GPU, before a pass, when the way was learnt
    passes: int = 0
    watched: bool = True  # whether the latest pass is
    ran_short: bool = False  # whether the latest pass has
    overflows: bool = False  # whether the latest watched pass has overflowed
    reads_the_host: bool = False  # whether a product or a convolution in it had an operand there
    has_used_the_reserve: bool = False  # in the latest pass
    is_settled: bool = False  # nothing is left to learn or to time
    is_spent: bool = False  # watched passes have needed nothing
    told_at: float | None = None  # when the user last heard how slow it is
    _rival: Way | None = None
    _calm: int = 0
    _latest_size: int = 0
    _large_at: float = 0.0
    _retries: int | None = None
    _margins: int = 0

    @property
    def needs_mode(self) -> bool:
        """Only the dispatch mode runs chunks and copies operands, and sees how long what has overflowed takes."""
        return self.watched or bool(self.chunked) or self.reads_the_host or (self.overflows and not self.is_settled)

    def begin(self, size: int, device: torch.device | None, measures: bool) -> Amounts:
        """What the next pass does ahead."""
        self._look_back(device)
        if size >= self.size:
            self._calm *= size == self.size
            self.size, self._large_at = size, time.monotonic()
        self.watched, self._latest_size, self.passes = self._calm < _CALM_PASSES, size, self.passes + 1
        self.reads_the_host &= not self.watched
        self.has_used_the_reserve = False
        self.ran_short, self.overflows = False, self.overflows and not self.watched
        if measures and (self.watched or not self.is_settled):
            self.meter = Meter(device)
        else:
            self.meter.stop()
        less, amounts = self.total * (1 - size / self.size) if self.size else 0.0, self.way.amounts
        return Amounts(amounts.recompute - max(0, less - amounts.offload), amounts.offload - less)

    def watch(self, from_scratch: bool = False) -> None:
        self._calm, self._latest_size, self.is_spent, self.watched = 0, 0, False, True
        if from_scratch:
            self.way, self.chunked, self._rival, self._margins = Way(), set(), None, 0
            self.ran_short = self.is_settled = False

    @property
    def is_on_trial(self) -> bool:
        """Whether the other order is being timed. Its failure says nothing against the plan."""
        return self._rival is not None and self.way.offloads_first and not self.is_settled

    def end_trial(self) -> None:
        if self.is_on_trial and self._rival is not None:
            self.way = self._rival

    @property
    def is_at_its_largest(self) -> bool:
        return self._latest_size >= self.size

    def note_overflow(self) -> None:
        """A pass that was thought to fit has not."""
        if not (self.watched or self.overflows):
            self.watch()

    def shrink_segments(self) -> None:
        if self.way.segment_share > _LEAST_SEGMENT_SHARE:
            self.way.segment_share *= 0.7
            self.ran_short = True

    def _look_back(self, device: torch.device | None) -> None:
        if self.ran_short:
            self._calm, self._retries = 0, None
            self._add_margin()
        elif self.watched and self._latest_size:
            self._calm, self._retries = self._calm + 1, None
            representative = self.is_at_its_largest or time.monotonic() > self._large_at + _LARGE_INPUTS_ENDED
            needless = self.way.amounts == Amounts() and not (self.overflows or self.chunked)
            self.is_spent = self._calm >= _CALM_PASSES and representative and needless
        elif not self.watched and not self.is_settled:
            self._choose_way()
        elif not self.watched and device is not None and self._margins < _MAX_MARGINS and not self.way.amounts.offload:
            # A pass that fits only after the allocator has flushed its cache is slow.
            before, self._retries = self._retries, torch.cuda.memory_stats(device).get("num_alloc_retries", 0)
            if before is not None and self._retries != before:
                self._add_margin()
            self._margins += before is not None and self._retries == before

    def _choose_way(self) -> None:
        way, rival = self.way, self._rival
        way.milliseconds = self.meter.milliseconds() if self._latest_size == self.size else None
        if rival is None and way.milliseconds and way.amounts.offload and way.amounts.recompute:
            self.way, self._rival = Way(offloads_first=True), way
            self.watch()
            return
        if rival and rival is not way and (rival.milliseconds or 0) <= (way.milliseconds or math.inf):
            self.way = rival  # one more pass measures it for the report
        else:
            self.is_settled = True

    def _add_margin(self) -> None:
        amounts = self.way.amounts
        if self._margins < _MAX_MARGINS and (amounts.offload or amounts.recompute):
            self._margins += 1
            amounts.offload += _MARGIN * self.total * bool(amounts.offload)
            amounts.recompute += _MARGIN * self.total * (not amounts.offload)


_budgets: WeakIdDict[dict[object, Budget]] = WeakIdDict()


def of(owner: object, modes: object) -> Budget:
    """The owner is a model, or the site of a guard whose code has none."""
    known = _budgets.setdefault(owner, dict)
    return known.get(modes) or known.setdefault(modes, Budget())


def all_of(owner: object) -> list[Budget]:
    return list((_budgets.get(owner) or {}).values())
