"""`summary()`, and keeping it up to date as the program goes on."""

from __future__ import annotations

import atexit
import copy
import os
from collections.abc import Callable
from dataclasses import asdict

from torch.nn import Module
from torch.optim import Optimizer

from cudnn_guard.allocator import fallback
from cudnn_guard.engine import cache, progress, report, shortages
from cudnn_guard.engine.best_effort import best_effort, unseen
from cudnn_guard.engine.scope import Scope
from cudnn_guard.reporting.log import log
from cudnn_guard.reporting.store import add_ending
from cudnn_guard.reporting.summary import Ending, Summary

tell_launcher: Callable[[Ending], None] | None = None  # under `cudnn-guard run`, which prints one summary for all
_in_last_step: set[str] = set()  # the remedies; a model that has ended since has taken its plans with it


def summary() -> Summary:
    """What the guard has done in this process so far, under any of its forms."""
    in_use = tuple(sorted(_remedies_in_use() | _in_last_step))
    ending = Ending(in_use, progress.current.costs(), shortages.latest.memory if shortages.latest else None)
    faults = {key: copy.copy(fault) for key, fault in list(report.history.faults.items())}
    return Summary(list(report.history.incidents), [ending], faults)


def after_update(optimizer: Optimizer, scope: Scope) -> None:
    global _in_last_step
    if report.history.incidents:
        _in_last_step = _remedies_in_use()
    if progress.current.count_step(optimizer, scope.latest_model(), bool(_in_last_step)):
        before_model(None, scope)


def before_model(model: Module | None, scope: Scope) -> None:
    watch = shortages.latest
    if watch is not None and watch.told is not None and scope.retrying is None and not scope.dry_run:
        unseen("watching the memory", _sample, watch, model, scope)


def at_exit() -> None:
    """Log the summary if anything has happened, and complete the reports."""
    if report.history.incidents:
        best_effort("writing the summary", _tell, summary())
        start_over()


def start_over() -> None:
    """A forked child has a history of its own."""
    report.history, progress.current, shortages.latest = Summary(), progress.Progress(), None
    tables = (report.latest_reports, report.latest_environment, report.tallies.entries, shortages.watches.entries)
    for table in (*tables, _in_last_step):
        table.clear()


def _sample(watch: shortages.Watch, model: Module | None, scope: Scope) -> None:
    if (told := watch.told) is not None and (
        memory := shortages.sample(watch, model, scope.settings.host_limit)
    ) is not None:
        report.follow_up(told, memory, scope.audience())


def _tell(final: Summary) -> None:
    if tell_launcher is not None:
        tell_launcher(final.endings[0])
    else:
        log("WARNING", final.text("cudnn_guard's summary"))
    for path in filter(None, report.latest_reports.values()):
        add_ending(path, asdict(final.endings[0]))


def _remedies_in_use() -> set[str]:
    """A plan that was adopted but has not served yet has had no incident."""
    used = {plan.remedy for plan in cache.all_plans()} | ({"host_memory"} if fallback.on_host() else set())
    return used.intersection(fault.last.remedy for fault in list(report.history.faults.values()))


atexit.register(at_exit)  # early, so that it runs after the hooks that may still report an error
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=start_over)
