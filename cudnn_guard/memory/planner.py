"""Choosing what leaves the GPU, by the time that is lost for each byte that is saved.

| Price of a byte | What gives way |
|---|---|
| That of its recipe: the kernels, and Python's time where the GPU waits for Python | A saved tensor is recomputed |
| Little, for as many bytes as the bus moves while the pass runs | A saved tensor waits on the host |
| One crossing of the bus, since both ways run at once | The optimizer's state, and what this phase does not use |
| Two crossings | More saved tensors wait on the host |

Weights come last, when a pass overflows although all that has given way.
"""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from itertools import product
from typing import NamedTuple

from cudnn_guard.memory.rates import Rates

# Python's work, in calls of a tiny operation. The last three are paid in each direction.
_PLAIN_OP, _WATCHED_OP, _REPLAYED_OP, _DROPPED_TENSOR, _COPIED_TENSOR = 3.0, 6.0, 8.0, 14.0, 16.0
_BACKWARD = 2  # times its forward pass
_BUSY_BUS = 0.75  # the share of a pass in which copies can run
_HIDDEN_PRICE, _STATE_PRICE, _EXPOSED_PRICE = 0.15, 1.2, 2.0  # crossings
_NEAR = 1.3  # prices within this factor count as one
# Every combination of these is tried.
_HOST_WEIGHTS = (0.0, 0.25, 1.0)
_HORIZONS = (0.45, 0.6, 0.8, 1.0)  # shares of the pass that are recorded
_COPY_TIMES = (0.6, 1.2, 2.0)  # of a plain forward pass; recording makes it longer


class Cost(NamedTuple):
    """Of making a tensor again from those that are saved."""

    milliseconds: float  # on the GPU
    ops: Sequence[tuple[Hashable, int]]  # with the bytes of their results
    held: int  # the bytes that nothing else would keep


class Candidate(NamedTuple):
    """A saved tensor that could be recomputed."""

    free_at: int  # the bytes that the pass had saved when the program let go of it
    nbytes: int
    cost: Cost


@dataclass
class Profile:
    """What a watched pass has saved and done."""

    size: int = 1  # of its input
    total: int = 0  # bytes saved
    ops: int = 0
    milliseconds: float = 0.0  # of the GPU, as estimated
    typical: float = 0.0  # the bytes of a saved tensor, weighted by its size
    candidates: list[Candidate] = field(default_factory=list)


class Limit(NamedTuple):
    """Of the first bytes that a pass saves, only so many may be on the GPU."""

    saved: float
    resident: float


@dataclass(frozen=True)
class Policy:
    """What one pass gives up ahead of need. Within each kind, the earliest tensors go."""

    recompute: float = 0.0  # bytes
    offload: float = 0.0
    price: float = math.inf  # the highest that is paid for recomputing
    dearest: float = math.inf  # the bytes that may cost nearly as much
    ops: dict[Hashable, float] | None = None  # those to record, from a result of so many bytes; None for all
    host_weight: float = 0.25  # how much of Python's time counts
    wants_room: float = 0.0  # the bytes for which the optimizer's state would be cheaper

    def is_near_the_price(self, price: float) -> bool:
        return price * _NEAR**2 > self.price

    def scaled(self, by: float) -> Policy:
        """For an input of another size. Every tensor keeps its price."""
        ops = self.ops and {op: least * min(by, by**2) for op, least in self.ops.items()}
        amounts = {name: getattr(self, name) * by for name in ("recompute", "offload", "dearest", "host_weight")}
        return replace(self, ops=ops, **amounts)


def price_of(cost: Cost, nbytes: int, rates: Rates, host_weight: float) -> float:
    """In milliseconds for each byte that is freed. The tensor is also read twice, for its checksums."""
    python = 2 * _calls_for(cost) / rates.calls
    return (cost.milliseconds + 2 * nbytes / rates.memory + host_weight * python) / (nbytes - cost.held)


def price_of_offloading(rates: Rates) -> float:
    return _EXPOSED_PRICE / rates.bus


def least_worth_copying(rates: Rates) -> float:
    """The bytes that cross the bus in the time that Python needs to send them."""
    return _COPIED_TENSOR / rates.calls * rates.bus


def must_be_absent(limits: Iterable[Limit], saved: float, slope: float = 1.0) -> float:
    """The bytes, when so many are saved. Each byte short of a limit's place lets `slope` bytes more stay."""
    most = 0.0
    for place, resident in limits:
        absent = place - resident - (slope * (place - saved) if place > saved else 0.0)
        most = absent if absent > most else most
    return most


def choose(profile: Profile, limits: list[Limit], rates: Rates, may_offload: bool, largest: float = math.inf) -> Policy:
    """The policy with the shortest step, as estimated. No recipe of it makes more than `largest` bytes."""
    small = [each for each in profile.candidates if sum(size for _, size in each.cost.ops[:2]) <= largest]
    profile = replace(profile, candidates=small)
    options = (
        _cheapest_first(profile, sorted(limits), rates, weight, horizon, copy_time)
        for weight, horizon, copy_time in product(_HOST_WEIGHTS, _HORIZONS, _COPY_TIMES if may_offload else [None])
    )
    return min(options, key=lambda option: option[0])[1]


def _cheapest_first(
    profile: Profile, limits: list[Limit], rates: Rates, host_weight: float, horizon: float, copy_time: float | None
) -> tuple[float, Policy]:
    """A policy with the milliseconds of its step. With no time for copies, there is no host memory."""
    total, may_offload = max(profile.total, 1), copy_time is not None
    hidden = (copy_time or 0.0) * max(profile.milliseconds, profile.ops * _PLAIN_OP / rates.calls) * rates.bus
    within = (each for each in profile.candidates if each.free_at <= horizon * total)
    left = sorted(((price_of(c.cost, c.nbytes, rates, host_weight), c) for c in within), key=lambda pair: pair[0])
    chosen: list[tuple[float, Candidate]] = []
    recompute = offload = exposed = 0.0
    for limit in limits:
        missing = limit.saved - limit.resident - recompute - offload
        unseen = max(0.0, hidden * min(1.0, limit.saved / total) - offload)
        offered, left = left, []
        for price, each in offered:
            if price * rates.bus > _HIDDEN_PRICE and missing > 0:
                offload, missing, unseen = offload + min(unseen, missing), missing - min(unseen, missing), 0.0
            if missing <= 0 or each.free_at > limit.saved or (may_offload and price > price_of_offloading(rates)):
                left.append((price, each))
            else:
                chosen.append((price, each))
                recompute, missing = recompute + each.nbytes - each.cost.held, missing - each.nbytes + each.cost.held
        offload, exposed = offload + max(0.0, missing), exposed + max(0.0, missing - unseen)

    ops: dict[Hashable, float] = {}
    for op, nbytes in (op for _, each in chosen for op in each.cost.ops):
        ops[op] = min(ops.get(op, math.inf), nbytes / _NEAR)
    highest = _NEAR * max((price for price, _ in chosen), default=0.0)
    policy = Policy(recompute, offload * may_offload, highest, host_weight=host_weight)
    milliseconds, is_bound_by_python = _estimate(profile, [each for _, each in chosen], offload, rates)
    dear = (c for _, c in chosen if price_of(c.cost, c.nbytes, rates, 0) * rates.bus > _STATE_PRICE)
    return milliseconds + exposed / rates.bus * (1 if may_offload else 1e6), replace(
        policy,
        dearest=sum(each.nbytes - each.cost.held for price, each in chosen if policy.is_near_the_price(price)),
        ops=ops if may_offload else None,  # or else only a recipe can make up for an error of this estimate
        wants_room=(may_offload and not is_bound_by_python) * (exposed + sum(each.nbytes for each in dear)),
    )


def _estimate(profile: Profile, dropped: list[Candidate], offload: float, rates: Rates) -> tuple[float, bool]:
    """The milliseconds of a step, and whether the GPU waits for Python in its forward pass."""
    gone = max((each.free_at for each in dropped), default=0), offload + sum(each.nbytes for each in dropped)
    watched = min(1.0, max(gone) / max(profile.total, 1)) * profile.ops * _WATCHED_OP
    copies = offload / max(least_worth_copying(rates), profile.typical, 1.0) * _COPIED_TENSOR
    plain, added = profile.ops * _PLAIN_OP, copies + sum(_calls_for(each.cost) for each in dropped)
    sums = sum(each.nbytes for each in dropped) / rates.memory
    replays = sum(each.cost.milliseconds for each in dropped)
    bus = offload / rates.bus / _BUSY_BUS
    forward = (plain + watched + added) / rates.calls, profile.milliseconds + sums, bus
    backward = (plain + added) / rates.calls, _BACKWARD * profile.milliseconds + sums + replays, bus
    # They run side by side, but each waits for the others now and then.
    milliseconds = sum(sum(time**4 for time in phase) ** (1 / 4) for phase in (forward, backward))
    milliseconds += offload * _HIDDEN_PRICE / rates.bus
    return milliseconds, forward[0] > forward[1] + bus / 2


def _calls_for(cost: Cost) -> float:
    return _REPLAYED_OP * len(cost.ops) + _DROPPED_TENSOR
