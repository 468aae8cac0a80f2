"""The numbers of micro-batches that are tried."""

from __future__ import annotations

import math
from dataclasses import dataclass, field, replace
from typing import Any

from cudnn_guard.engine.plan import Plan, TargetT

_LEAST_GROWTH = 0.5  # a smaller call may well fit whole
_SLACK = 1.05  # micro-batches seldom fit so tightly that this much more would not


@dataclass
class Counted(Plan[TargetT]):
    """A plan of so many micro-batches. Calls of other sizes get micro-batches that are about as large."""

    remedy = "split_batch"
    saves_memory = by_shape = adoptable = True

    count: int
    _resized: dict[int, Any] = field(default_factory=dict, compare=False, init=False)  # by their counts

    def __str__(self) -> str:
        return f"{self.count} micro-batches"

    def resized(self, growth: float) -> Plan[TargetT] | None:
        """An inexact plan is only for a call that has failed without it."""
        count = math.ceil(self.count * min(growth, max(1.0, growth / _SLACK)))
        if growth < _LEAST_GROWTH or count < 2 or self.priority[0] or self.refused:
            return None
        if count != self.count and count not in self._resized:
            self._resized[count] = replace(self, count=count, caveats=[])
        plan: Counted[TargetT] = self._resized.get(count, self)
        told = next(filter(None, (each.incident for each in (plan, self, *self._resized.values()))), None)
        plan.incident, plan.unreported = told, None if told else self.unreported
        return plan


def more_than(count: int) -> int:
    """2, 3, 4, 6, 8, 12, ...: the first number that fits gives at least two thirds of the largest size that would."""
    power = 1 << (count.bit_length() - 1)
    return 2 if count < 2 else power * 3 // 2 if count < power * 3 // 2 else power * 2


def fewer_than(count: int) -> int:
    fewer = 1
    while more_than(fewer) < count:
        fewer = more_than(fewer)
    return fewer


def describe(batch: int, count: int) -> str:
    return f"{count} micro-batches of at most {-(-batch // count)} of the {batch} rows"
