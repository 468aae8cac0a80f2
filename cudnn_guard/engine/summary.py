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


def summary() -> Summary:
    """What the guard has done in this process so far, under any of its forms."""
    in_use = tuple(sorted(_remedies_in_use() | progress.current.remedies))
    ending = Ending(in_use, progress.current.costs(), shortages.latest_memory())
    faults = {key: copy.copy(fault) for key, fault in list(report.record.summary.faults.items())}
    return Summary(list(report.record.summary.incidents), [ending], faults)


def after_update(optimizer: Optimizer, scope: Scope) -> None:
    if report.record.summary.incidents:
        progress.current.remedies = _remedies_in_use()
    if progress.current.count_step(optimizer, scope.latest_model()):
        before_model(None, scope)


def before_model(model: Module | None, scope: Scope) -> None:
    tracked = shortages.record.latest
    if tracked is not None and tracked.told is not None and scope.retrying is None and not scope.dry_run:
        unseen("watching the memory", _sample, tracked, model, scope)


def at_exit() -> None:
    """Log the summary if anything has happened, and complete the reports."""
    if report.record.summary.incidents:
        best_effort("writing the summary", _tell, summary())
        start_over()


def start_over() -> None:
    """A forked child has a history of its own."""
    report.record, shortages.record, progress.current = report.Record(), shortages.Record(), progress.Progress()


def _sample(tracked: shortages.TrackedShortage, model: Module | None, scope: Scope) -> None:
    if (told := tracked.told) is not None and (
        memory := shortages.sample(tracked, model, scope.settings.host_limit)
    ) is not None:
        report.follow_up(told, memory, scope.report_context())


def _tell(final: Summary) -> None:
    if tell_launcher is not None:
        tell_launcher(final.endings[0])
    else:
        log("WARNING", final.text("cudnn_guard's summary"))
    for path in filter(None, report.record.latest_files.values()):
        add_ending(path, asdict(final.endings[0]))


def _remedies_in_use() -> set[str]:
    """A plan that was adopted but has not served yet has had no incident."""
    used = {plan.remedy for plan in cache.all_plans()} | ({"host_memory"} if fallback.on_host() else set())
    return used.intersection(fault.last.remedy for fault in list(report.record.summary.faults.values()))


atexit.register(at_exit)  # early, so that it runs after the hooks that may still report an error
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=start_over)
