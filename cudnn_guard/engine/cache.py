"""The plans that have worked, so that nothing has to fail twice; and trying cheaper ones later, with back-off."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass
from itertools import islice
from typing import Any

from cudnn_guard.engine import report
from cudnn_guard.engine.plan import Plan, stacked
from cudnn_guard.engine.target import Target
from cudnn_guard.state import device_memory, sizes
from cudnn_guard.state.weak import WeakIdDict, put_bounded

_FIRST_WAIT = 32  # calls
_LONGEST_WAIT = 2048
_LOOK_EVERY = 4
_MORE_ROOM = 1.2
_AS_LARGE = 0.9  # of the input that a plan was found for; that a smaller one fits without it says nothing


@dataclass(eq=False)
class _Entry:
    """A remembered plan, and when to try a cheaper one."""

    plan: Plan[Any]
    room: int | None
    shape: Hashable  # that it was found for, if it goes by that
    wait: int = _FIRST_WAIT
    calls: int = 0
    suspended: bool = False  # for one call, which shows whether the plan is still needed

    def growth(self, target: Target) -> float:
        return 1.0 if self.shape in (None, target.shape) else sizes.growth(self.shape, target.shape)

    def plan_for(self, target: Target) -> Plan[Any] | None:
        plan = self.plan if self.shape in (None, target.shape) else self.plan.resized(self.growth(target))
        return plan if plan is not None and plan.is_allowed(target.scope.settings) and plan.suits(target) else None

    def is_due(self, target: Target) -> bool:
        self.calls += 1
        if self.growth(target) < _AS_LARGE:
            return False
        if self.calls >= self.wait:
            return True
        room = _room(self.plan, target) if self.room is not None and not self.calls % _LOOK_EVERY else None
        return room is not None and room > _MORE_ROOM * (self.room or 0) + 64 * device_memory.MIB

    def restart(self, target: Target, back_off: bool) -> None:
        self.calls, self.room, self.suspended = 0, _room(self.plan, target), False
        self.wait = min(2 * self.wait, _LONGEST_WAIT) if back_off else self.wait


_cache: WeakIdDict[dict[Hashable, list[_Entry]]] = WeakIdDict()
owners = _cache.entries  # by id; empty while all is well, which is all that the healthy path asks


def plans_for(target: Target) -> list[Plan[Any]]:
    """The plans for a new call of the target."""
    scope = target.scope
    for entry in _entries(target) if scope.retrying is None and not scope.dry_run else ():
        if entry.suspended:  # the call without it has passed
            _forget(entry, target)
        elif not entry.plan.is_needed(target):
            report.log_relaxed(entry.plan, None, target.owner)
            _forget(entry, target)
        elif entry.is_due(target):
            _relax(entry, target)
    plans = in_force(target)
    for plan in plans:
        report.repeat(plan, scope)
    return plans


def in_force(target: Target) -> list[Plan[Any]]:
    remembered = filter(None, (entry.plan_for(target) for entry in _entries(target) if not entry.suspended))
    return stacked(remembered, (plan for plan in target.scope.imposed if plan.suits(target)))


def all_plans(owner: object = None) -> list[Plan[Any]]:
    """Of one owner, or of all."""
    tables = [table for _, table in list(owners.values())] if owner is None else [_cache.get(owner) or {}]
    return [entry.plan for table in tables for entries in list(table.values()) for entry in entries]


def has_plans_of(owner: object, kind: str) -> bool:
    """Whether the owner has plans for an operation of this kind, in either phase."""
    keys: Any = tuple(_cache.get(owner) or ())
    return any(isinstance(key, tuple) and key[0] == kind for key, _ in keys)


def suspended(target: Target) -> list[Plan[Any]]:
    return list(filter(None, (entry.plan_for(target) for entry in _entries(target) if entry.suspended)))


def remember(plan: Plan[Any], target: Target) -> None:
    """Keep a plan for later calls. Each failure of its kind doubles the wait for a try at a cheaper one."""
    key: Any
    for owner, key in target.addresses(plan):
        table = _cache.setdefault(owner, dict)
        entries = table.get(key) or put_bounded(table, key, [])
        entry = _Entry(plan, _room(plan, target), key[1])
        for replaced in [each for known in _lists(table, key) for each in known if plan.replaces(each.plan)]:
            entry.wait = min(2 * replaced.wait, _LONGEST_WAIT)
            _remove(replaced, table)
        table[key] = [*(each for each in entries if not plan.replaces(each.plan)), entry]
    target.remembered()


def _lists(table: dict[Hashable, list[_Entry]], key: Any) -> list[list[_Entry]]:
    """Those for any shape, and those for this one."""
    return [table.get(each, []) for each in dict.fromkeys(((key[0], None), key))]


def _entries(target: Target) -> list[_Entry]:
    if (table := _cache.get(target.owner)) is None:
        return []
    key = target.key, target.shape
    found = [entry for entries in _lists(table, key) for entry in entries if entry.plan_for(target)]
    if target.shape is None or key in table:
        return found
    # A new shape takes the plan of another. The latest has been found where the earlier ones were not enough.
    known: Any = reversed(list(table.items()))
    others = (entry for (of, shape), entries in known if of == target.key and shape is not None for entry in entries)
    return [*found, *islice((entry for entry in others if entry.plan_for(target)), 1)]


def _relax(entry: _Entry, target: Target) -> None:
    others = [plan for plan in in_force(target) if plan is not entry.plan_for(target)]
    for cheaper in entry.plan.relaxed(target):
        fits = target.dry_run([*others, cheaper] if cheaper else others)
        if fits is None:
            entry.suspended = True
            return
        if fits:
            report.log_relaxed(entry.plan, cheaper, target.owner)
            if cheaper is None:
                _forget(entry, target)
            else:
                cheaper.incident, cheaper.reported_to = entry.plan.incident, entry.plan.reported_to
                entry.plan = cheaper
                entry.restart(target, back_off=False)
            return
    entry.restart(target, back_off=True)


def _forget(entry: _Entry, target: Target) -> None:
    table = _cache.get(target.owner) or {}
    _remove(entry, table)
    if not table:
        owners.pop(id(target.owner), None)


def _remove(entry: _Entry, table: dict[Hashable, list[_Entry]]) -> None:
    for key, entries in list(table.items()):
        if entry in entries:
            entries.remove(entry)
        if not entries:
            table.pop(key, None)


def _room(plan: Plan[Any], target: Target) -> int | None:
    return device_memory.room_on(target.gpu()) if plan.saves_memory else None
