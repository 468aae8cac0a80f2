"""How much of what a model saves must leave the GPU. It is learnt from the passes that run short."""

from __future__ import annotations

import math
import time
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

import torch

from cudnn_guard.memory import planner
from cudnn_guard.memory.planner import Limit, Policy, Profile
from cudnn_guard.memory.rates import Rates
from cudnn_guard.memory.slowdown import Meter
from cudnn_guard.memory.verification import Trust
from cudnn_guard.state import device_memory
from cudnn_guard.state.weak import WeakIdDict

_MARGIN = 0.025  # of the room, against fragmentation
_MAX_MARGINS = 6
_UNTRIED = 0.1  # of what is saved, against an error that no watch would make up for
_LEAST_SPARE = 2  # saved tensors, until a pass has shown what it needs
_STEPS_OF_NEED = 40  # for each of which a policy is worked out once
_IDLE_PASSES = 32
_LARGE_INPUTS_ENDED = 60.0  # seconds
_LEAST_SEGMENT_SHARE = 0.1


class Need(NamedTuple):
    """The room that a pass needs at one place beside its saved tensors. It holds for any input and any free memory."""

    saved: float  # by then, in bytes for each unit of the input's size
    spare: float  # bytes


@dataclass(eq=False)
class Budget:
    """What is known of one model in one combination of modes.

    A watched pass makes room whenever an operation fails for lack of it, and tries that operation again. The planner
    turns what that took into a policy, which later passes follow with no watch.
    """

    size: int = 0  # of the largest input
    profile: Profile = field(default_factory=Profile)
    needs: list[Need] = field(default_factory=list)
    policy: Policy = field(default_factory=Policy)  # of the latest pass
    segment_share: float = 1 / 3  # of the room, for the tensors that are replayed together
    chunked: set[object] = field(default_factory=set)  # convolutions, by their shapes
    trust: Trust = field(default_factory=Trust)
    overwrites: bool = False  # whether a pass has written to what a recipe held
    grows: bool = False  # whether a backward pass has added to a pass's graph
    has_offloaded: bool = False
    has_recomputed: bool = False
    has_large_ops: bool = False  # whether a loss or another operation has run in chunks
    asked_at: float = math.inf  # the room on the GPU, when it last asked for more
    meter: Meter = field(default_factory=Meter)  # of the latest pass that was measured
    plan: weakref.ref[object] | None = None  # that ran the latest pass
    room: int | None = None  # on the GPU, before a pass, when the convolutions were tried
    moves: int = 0  # of lasting tensors, before the latest pass
    passes: int = 0
    watched: bool = True  # whether the latest pass is
    ran_short: bool = False  # whether the latest pass has
    overflows: bool = False  # whether the latest watched pass has overflowed
    is_slowed: bool = False  # whether it has used any tensor in host memory
    reads_the_host: bool = False  # whether a product or a convolution in it had an operand there
    has_used_the_reserve: bool = False  # in the latest pass
    is_settled: bool = False  # nothing is left to learn or to time
    is_spent: bool = False  # passes have needed nothing
    told_at: float | None = None  # when the user last heard how slow it is
    _calm: list[Callable[[], object]] = field(default_factory=list)  # weakly, the watched passes since one ran short
    _first: weakref.ref[object] | None = None
    _is_learning: bool = True
    _has_tried_a_policy: bool = False  # in a watched pass
    _policies: dict[int, Policy] = field(default_factory=dict)
    _latest_size: int = 0
    _large_at: float = 0.0
    _idle: int = 0  # passes in a row
    _retries: int | None = None
    _margins: int = 1

    @property
    def needs_mode(self) -> bool:
        """Only the dispatch mode makes room, and sees how long what has overflowed takes."""
        return self.watched or (self.is_slowed and not self.is_settled)

    @property
    def is_at_its_largest(self) -> bool:
        return self._latest_size >= self.size

    def begin(self, size: int, device: torch.device | None, measures: bool) -> None:
        self._look_back(device)
        if size > self.size:
            self.watch()
        if size >= self.size:
            self.size, self._large_at = size, time.monotonic()
        self.watched, self._latest_size, self.passes = self._is_learning, size, self.passes + 1
        self.reads_the_host &= not self.watched
        self.is_slowed &= not self.watched
        self.has_used_the_reserve = False
        self.ran_short, self.overflows = False, self.overflows and not self.watched
        if measures and (self.watched or not self.is_settled):
            self.meter = Meter(device)
        else:
            self.meter.stop()

    def note_pass(self, saving: object | None) -> None:
        """A watched pass has shown that it fits only when its graph has ended."""
        if saving is not None and self._first is None:
            self._first = weakref.ref(saving)
        if self.watched:
            self._calm = [*self._calm[:8], type(None) if saving is None else weakref.ref(saving)]

    def plan_pass(self, room: float, rates: Rates, may_offload: bool) -> tuple[Policy, list[Limit]]:
        """For the pass that has begun, on a GPU with so many bytes free."""
        size, profile, usable = self._latest_size, self.profile, room * (1 - _MARGIN * self._margins)
        at_the_end = Need(profile.total / profile.size, _LEAST_SPARE * profile.typical * size / profile.size)
        limits = [Limit(each.saved * size, usable - each.spare) for each in self.needs or [at_the_end]]
        scale, absent = size / profile.size, planner.must_be_absent(limits, math.inf)
        self._has_tried_a_policy |= absent > 0 and self.watched
        if absent > 0 and not self._has_tried_a_policy:
            limits = [Limit(each.saved, each.resident - _UNTRIED * profile.total * scale) for each in limits]
            absent = planner.must_be_absent(limits, math.inf)
        self.policy = Policy()
        if absent > 0 and profile.total and scale:
            key = min(_STEPS_OF_NEED, math.ceil(_STEPS_OF_NEED * absent / scale / profile.total))
            if key not in self._policies:
                more = key / _STEPS_OF_NEED * profile.total - absent / scale
                theirs = [Limit(each.saved / scale, each.resident / scale - more) for each in limits]
                largest = 2 * self.segment_share * room / scale if may_offload else math.inf
                self._policies[key] = planner.choose(profile, theirs, rates, may_offload, largest)
            self.policy = self._policies[key].scaled(scale)
        return self.policy, limits if absent > 0 else []

    def note_need(self, need: Need) -> None:
        """A pass has run short, and made room."""
        self.needs = [need, *(each for each in self.needs if each.saved > need.saved or each.spare > need.spare)]
        self.ran_short = True
        self._policies.clear()

    def note_profile(self, profile: Profile) -> None:
        if profile.size >= self.profile.size or not self.profile.total:
            self.profile = profile
            self._policies.clear()

    def watch(self, from_scratch: bool = False) -> None:
        self._calm, self._is_learning, self._idle, self.is_spent, self.watched = [], True, 0, False, True
        if from_scratch:
            self.needs, self.chunked, self._margins, self.segment_share = [], set(), 1, Budget.segment_share
            self.ran_short = self.is_settled = False

    def note_move(self, of_operands: bool) -> None:
        """Lasting tensors have moved. A need holds for any room, but what has helped a slow pass may have changed."""
        if of_operands or self.is_slowed or self.chunked:
            self.chunked = set()
            self.watch()

    def note_overflow(self) -> bool:
        """Returns whether the pass was thought to fit, so that a watch may find the cure."""
        if is_news := not (self.watched or self.overflows):
            self._margins = min(_MAX_MARGINS, self._margins + 1)
            self.watch()
        return is_news

    def shrink_segments(self) -> None:
        if self.segment_share > _LEAST_SEGMENT_SHARE:
            self.segment_share *= 0.7
            self.ran_short = True
            self._policies.clear()

    def _look_back(self, device: torch.device | None) -> None:
        self.trust.has_ended |= self._first is not None and self._first() is None
        if self.ran_short:
            self.watch()
        if self._is_learning:
            self._is_learning, self._retries = all(each() is not None for each in self._calm), None
        else:
            self.is_settled = True
            self._mind_retries(device)
        is_idle = not (self.policy.recompute or self.policy.offload or self.is_slowed or self.chunked)
        is_idle &= not (self.has_large_ops and self.is_at_its_largest)
        self._idle = self._idle + 1 if is_idle and not self._is_learning else 0
        is_typical = self.is_at_its_largest or time.monotonic() > self._large_at + _LARGE_INPUTS_ENDED
        self.is_spent = is_typical and self._idle > (_IDLE_PASSES if self.needs else 1)

    def _mind_retries(self, device: torch.device | None) -> None:
        """A pass that fits only after the allocator has flushed its cache is slow."""
        if device is not None and self.needs and self._margins < _MAX_MARGINS and not self.overflows:
            before, self._retries = self._retries, device_memory.stats_of(device).retries
            self._margins += before is not None and self._retries != before


_budgets: WeakIdDict[dict[object, Budget]] = WeakIdDict()


def of(owner: object, modes: object) -> Budget:
    """The owner is a model, or the site of a guard whose code has none."""
    known = _budgets.setdefault(owner, dict)
    return known.get(modes) or known.setdefault(modes, Budget())


def all_of(owner: object) -> list[Budget]:
    return list((_budgets.get(owner) or {}).values())
