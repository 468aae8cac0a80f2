"""From a fault's end to an incident, and on to the log, the callbacks and the files."""

from __future__ import annotations

import json
import re
import sys
import time
from dataclasses import asdict, dataclass, field, replace
from datetime import datetime, timezone
from pathlib import Path
from typing import Any

from cudnn_guard import environment
from cudnn_guard.diagnosis import diagnose
from cudnn_guard.diagnosis.advice.memory import memory_advice
from cudnn_guard.diagnosis.errors import FaultKind
from cudnn_guard.diagnosis.facts import Environment, Facts, Memory
from cudnn_guard.engine import progress, shortages
from cudnn_guard.engine.best_effort import best_effort, is_worth_a_line, unseen
from cudnn_guard.engine.fault import Fault
from cudnn_guard.engine.plan import Plan
from cudnn_guard.engine.scope import Scope, backward_scopes, thread_state
from cudnn_guard.engine.settings import ReportContext
from cudnn_guard.holders.names import name_of
from cudnn_guard.reporting import call_site, memory_text, text
from cudnn_guard.reporting.incident import Incident
from cudnn_guard.reporting.layout import WIDTH
from cudnn_guard.reporting.log import log
from cudnn_guard.reporting.store import store
from cudnn_guard.reporting.summary import Summary, keep
from cudnn_guard.state.weak import WeakIdDict, put_bounded

_MAX_ERROR_TEXT = 20_000
_ENVIRONMENT_STAYS_TRUE = 2.0  # seconds; one fault often strikes fifty layers in a row


@dataclass
class _Tally:
    """How often one fault has struck a model, and where."""

    count: int = 0
    layers: set[str | None] = field(default_factory=set)


@dataclass
class Record:
    """What this process has reported."""

    summary: Summary = field(default_factory=Summary)
    latest_files: dict[Path, Path | None] = field(default_factory=dict)  # by folder
    tallies: WeakIdDict[dict[object, _Tally]] = field(default_factory=WeakIdDict)
    environment: dict[object, tuple[float, Environment]] = field(default_factory=dict)  # the latest, with its time
    shown_holders: object = None  # one shortage may take several remedies


record = Record()
held_lines: dict[object, str] = {}  # until the pass has ended, so that fifty layers get one line


def take_stock(fault: Fault) -> None:
    """Note the state of the machine and of its memory, before a remedy changes that."""
    fault.began, fault.environment = time.monotonic(), _environment_for(fault)
    if fault.kind is FaultKind.MEMORY:
        fault.memory = unseen("counting what holds the memory", shortages.examine, fault)


def _environment_for(fault: Fault) -> Environment:
    key = (fault.message, fault.health)
    taken, known = record.environment.get(key, (0.0, None))
    if known is None or time.monotonic() - taken > _ENVIRONMENT_STAYS_TRUE:
        known = environment.collect()
        put_bounded(record.environment, key, (time.monotonic(), known), limit=1)
    return replace(known, packages=call_site.versions(fault.error))


def report(fault: Fault, plan: Plan[Any] | None) -> str:
    """Tell everyone who listens what has worked, if anything has. Returns the summary, and never raises."""
    if plan is None:
        message, dead = _without_numbers(fault.message), fault.health is not None and not fault.health.healthy
        for rescuer in fault.settings.rescuers:
            fault.notes += best_effort("writing the rescue file", rescuer.give_up, message, dead) or ()
    summary = best_effort("writing the report", _report, fault, plan)
    if summary is None:
        summary = f"cudnn_guard {'recovered from' if plan else 'gave up on'} {environment.redact(fault.message)}"
        log("WARNING", " ".join((summary, *((plan.action, *plan.caveats) if plan else fault.notes))))
    return summary


def first_use(plan: Plan[Any], scope: Scope) -> None:
    """Report an adopted plan, once it has really served a call."""
    if plan.unreported is not None and not scope.dry_run:
        fault, plan.unreported = plan.unreported, None
        fault.report_context, fault.settings = scope.report_context(), scope.settings
        report(fault, plan)


def repeat(plan: Plan[Any], scope: Scope, even_if_exact: bool = False) -> None:
    """A remembered plan that changes the mathematics is also reported to each guard that has not heard of it."""
    if not (plan.caveats or even_if_exact) or (incident := plan.incident) is None or scope.dry_run:
        return
    for incidents in scope.incident_lists:
        if not any(known is incident for known in incidents):
            keep(incident, incidents)
    if plan.reported_to.get(scope.site) is None:
        plan.reported_to.put(scope.site, True)
        for callback in scope.settings.on_incident:
            best_effort("calling on_incident", callback, incident)


def add_caveat(plan: Plan[Any], caveat: str, scope: Scope) -> None:
    """A plan has turned out to be inexact. If it has been reported already, that is an incident of its own."""
    if caveat not in plan.caveats:
        plan.caveats.append(caveat)
        if plan.incident is not None:
            plan.incident = replace(plan.incident, exact=False, caveats=tuple(plan.caveats), time=_now())
            log("WARNING", f"cudnn_guard's {plan.remedy} is no longer exact. {caveat}")
            _deliver(plan.incident, scope.report_context())


def log_relaxed(plan: Plan[Any], cheaper: Plan[Any] | None, owner: object) -> None:
    why = "there is room again" if plan.saves_memory else "the fault has passed"
    after = cheaper or ("whole batches on the GPU" if plan.saves_memory else "running as usual")
    log("INFO", f"cudnn_guard: {why}, so {type(owner).__name__} goes from {plan} to {after}.")


def log_held_lines() -> None:
    while held_lines:
        log("WARNING", held_lines.popitem()[1])


def _report(fault: Fault, plan: Plan[Any] | None) -> str:
    if fault.overflowed and plan and plan.adoptable:  # it answers the overflow that has been reported before
        fault.memory = shortages.latest_memory()
    elif fault.overflowed:
        take_stock(fault)
    progress.current.count_incident(0.0 if fault.began is None else time.monotonic() - fault.began)
    model = fault.model() if fault.model else None
    facts, error = _facts(fault, plan), environment.redact(fault.text[-_MAX_ERROR_TEXT:])
    findings = diagnose(error, facts)
    action, reasons = (plan.action, []) if plan else text.why_not(_tried(fault), fault.reasons, fault.unrecoverable)
    notes = [environment.redact(note) for note in (*reasons, *fault.notes)]
    incident = Incident(
        cause=findings[0].cause,
        remedy=plan.remedy if plan else None,
        recovered=plan is not None,
        exact=not (plan and plan.caveats),
        caveats=tuple(map(environment.redact, plan.caveats)) if plan else (),
        replayed=fault.replayed,
        layer=fault.layer,
        error=error,
        action=environment.redact(action),
        fix=findings[0].fix,
        rank=environment.rank()[0],
        time=_now(),
        step=progress.current.step(is_training=bool(fault.training or (fault.memory and shortages.has_optimizer()))),
        model=None if model is None else unseen("naming a model", name_of, model),
        details=json.dumps({"notes": notes, "causes": [asdict(each) for each in findings], "facts": asdict(facts)}),
    )
    if plan:
        plan.incident = incident
        plan.reported_to.put(fault.report_context.site, True)
    if plan and fault.memory:
        shortages.begin_watching(incident, fault.memory)
    arguments = (incident, fault.location, facts, findings, notes)
    # An error's note is not wrapped: whatever shows a traceback does that, and programs search it.
    texts = (best_effort("wording the report", text.summary, *arguments, width) for width in (WIDTH, sys.maxsize))
    wrapped, summary = (each or str(incident) for each in texts)
    _log(fault, incident, wrapped, facts)
    _deliver(incident, fault.report_context)
    return summary


def _tried(fault: Fault) -> list[str]:
    """A remedy that is not allowed has only looked for the operation."""
    return list(filter(fault.settings.allows, fault.tried))


def _facts(fault: Fault, plan: Plan[Any] | None) -> Facts:
    health, remedy, settings = fault.health, plan.remedy if plan else None, fault.settings
    model = fault.model() if fault.model else None
    # Chunks of one operation free only its workspace, so their failure does not show that a smaller batch would fail.
    was_split = any(each.remedy == "split_batch" and each.saves_memory and not each.refused for each in fault.attempts)
    untold = "split_batch" if fault.kind is FaultKind.MEMORY and not was_split else None
    # A device error speaks for itself, and may be that of another device.
    healthy = None if health is None or (health.healthy and fault.kind is FaultKind.DEVICE) else health.healthy
    return Facts(
        environment=fault.environment if fault.environment.python else _environment_for(fault),
        operation=fault.operation,
        device_healthy=healthy,
        device_error=environment.redact(health.error) if health and health.error else None,
        cured_by=remedy if plan and not plan.by_chance else None,
        not_cured_by=tuple(name for name in dict.fromkeys(_tried(fault)) if name not in (remedy, untold)),
        form=fault.report_context.form,
        training=fault.training,
        options=tuple(name for name in ("host_memory", "check_indices") if getattr(settings, name)),
        remedies=None if settings.remedies is None else tuple(sorted(settings.remedies)),
        eval_mode=None if model is None else not model.training,
        transient=plan is not None and plan.by_chance,
        memory=fault.memory,
    )


def _log(fault: Fault, incident: Incident, summary: str, facts: Facts) -> None:
    """In full once, and then counted. Faults are the same if they differ only in the layer and in numbers."""
    model, operation = fault.model and fault.model(), fault.operation
    own = record.tallies.setdefault(fault.report_context.site if model is None else model, dict)
    key = (_without_numbers(fault.message), operation.kind, operation.phase, incident.remedy, incident.exact)
    tally = put_bounded(own, key, own.get(key) or _Tally())
    tally.count += 1
    tally.layers.add(fault.layer)
    level = "WARNING" if incident.recovered else "ERROR"
    if tally.count == 1 and incident.recovered and facts.memory and facts.memory.holders is record.shown_holders:
        log(level, f"{text.headline(incident, fault.location, operation)}. {incident.action}")
    elif tally.count == 1:
        record.shown_holders = facts.memory.holders if facts.memory else record.shown_holders
        machine = best_effort("describing the machine", environment.describe, facts.environment)
        is_first = machine and not record.summary.incidents
        log(level, f"{summary}\n\n{machine}" if is_first else summary)
        if facts.memory:
            best_effort("drawing a chart", memory_text.show_in_notebook, facts.memory)
    elif is_worth_a_line(tally.count) or key in held_lines:
        layers = f"{len(tally.layers)} layers of {type(model).__name__}" if model is not None else None
        if incident.recovered and layers and len(tally.layers) > 1 and operation.kind:
            line = text.many_layers(incident, layers, operation, tally.count)
        else:
            line = (
                f"{text.headline(incident, fault.location, operation)}; {tally.count} times so far. {incident.action}"
            )
        if incident.recovered and operation.kind and (thread_state.in_model or backward_scopes):
            held_lines[key] = line
        else:
            log(level, line)


def follow_up(incident: Incident, memory: Memory, report_context: ReportContext) -> None:
    """Tell what the steps after a shortage have shown, if that is news. Growth is an incident of its own."""
    fix = memory_advice(memory) or incident.fix
    if memory.growth is not None:
        details = json.loads(incident.details)
        details["facts"]["memory"] = asdict(memory)
        later = replace(
            incident, fix=fix, time=_now(), step=progress.current.steps or None, details=json.dumps(details)
        )
        _deliver(later, report_context)
    if memory.growth is not None or (memory.fixes and memory.fixes[0].text not in incident.fix):
        log("WARNING", text.follow_up(memory, fix))


def _deliver(incident: Incident, report_context: ReportContext) -> None:
    record.summary.add(incident)
    for incidents in report_context.incident_lists:
        keep(incident, incidents)
    for directory in report_context.settings.report_dirs:
        record.latest_files[directory] = best_effort(f"writing a report to {directory}", store, incident, directory)
    for callback in report_context.settings.on_incident:
        best_effort("calling on_incident", callback, incident)


def _now() -> str:
    return datetime.now(timezone.utc).isoformat(timespec="milliseconds")


def _without_numbers(message: str) -> str:
    return re.sub(r"[\d.]+(?: [KMGT]iB| bytes)?", "#", message.partition(". ")[0][:200])
