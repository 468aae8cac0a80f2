"""From a fault's outcome to an incident, and on to the log, the callbacks and the files."""

from __future__ import annotations

import json
import re
import time
from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from datetime import datetime, timezone
from typing import TYPE_CHECKING, ParamSpec, TypeVar

from cudnn_guard import environment
from cudnn_guard.diagnosis import diagnose
from cudnn_guard.diagnosis.errors import classify
from cudnn_guard.diagnosis.facts import Environment, Facts
from cudnn_guard.recovery import signals
from cudnn_guard.recovery.memory import ByOwner, put_bounded
from cudnn_guard.recovery.scope import Scope, Settings
from cudnn_guard.reporting import text
from cudnn_guard.reporting.incident import Incident, RemedyName
from cudnn_guard.reporting.log import log
from cudnn_guard.reporting.store import store

if TYPE_CHECKING:
    from cudnn_guard.recovery.fault import Fault

P = ParamSpec("P")
T = TypeVar("T")

MAX_KEPT_INCIDENTS = 1000
_MAX_ERROR_TEXT = 20_000
_ENVIRONMENT_STAYS_TRUE = 2.0  # seconds; one fault often strikes fifty layers in a row

_counts: ByOwner[dict[object, int]] = ByOwner()
_own_failures: dict[str, int] = {}
_latest_environment: dict[object, tuple[float, Environment]] = {}


@dataclass
class Outcome:
    remedy: RemedyName
    action: str  # a sentence or two: what was done, and what it costs
    caveats: list[str] = field(default_factory=list)
    by_chance: bool = False  # nothing was changed that could explain the success
    incident: Incident | None = None  # once it has been announced
    told: ByOwner[bool] = field(default_factory=ByOwner)  # the guards that it was announced to

    def is_allowed(self, settings: Settings) -> bool:
        return self.remedy in settings.remedies and not (self.caveats and settings.exact_only)


def environment_for(fault: Fault) -> Environment:
    key = (fault.message, fault.health)
    taken, known = _latest_environment.get(key, (0.0, None))
    if known is None or time.monotonic() - taken > _ENVIRONMENT_STAYS_TRUE:
        known = environment.collect()
        put_bounded(_latest_environment, key, (time.monotonic(), known), limit=1)
    return known


def announce(fault: Fault, outcome: Outcome | None) -> str:
    """Tell everyone who listens. Returns the summary, and never raises."""
    if outcome is None:
        fingerprint = _without_numbers(fault.message)
        for rescuer in fault.scope.settings.rescuers:
            fault.notes += contained("writing the rescue file", rescuer.give_up, fingerprint) or ()
    summary = contained("writing the report", _announce, fault, outcome)
    if summary is None:
        summary = f"cudnn_guard {'recovered from' if outcome else 'gave up on'} {environment.redact(fault.message)}"
        log("WARNING", " ".join((summary, *((outcome.action, *outcome.caveats) if outcome else fault.notes))))
    return summary


def remind(outcome: Outcome, scope: Scope) -> None:
    """A remembered remedy that changes the mathematics is also reported to each guard that has not heard of it."""
    if not outcome.caveats or outcome.incident is None:
        return
    for incidents in scope.heard_by:
        if not any(known is outcome.incident for known in incidents[:MAX_KEPT_INCIDENTS]):
            incidents.append(outcome.incident)
    if outcome.told.get(scope.site) is None:
        outcome.told.put(scope.site, True)
        for callback in scope.settings.on_incident:
            contained("calling on_incident", callback, outcome.incident)


def _deliver(incident: Incident, scope: Scope) -> None:
    for incidents in scope.heard_by:
        incidents.append(incident)
        if len(incidents) > MAX_KEPT_INCIDENTS:
            del incidents[MAX_KEPT_INCIDENTS // 2]  # the first ones and the latest ones stay
    for directory in scope.settings.report_dirs:
        contained(f"writing a report to {directory}", store, incident, directory)
    for callback in scope.settings.on_incident:
        contained("calling on_incident", callback, incident)


def warn_non_finite(reason: str) -> None:
    log("WARNING", f"cudnn_guard found non-finite values, but cannot test whether cuDNN made them: {reason}.")


def log_divergence() -> None:
    log("INFO", "cudnn_guard called the function again without cuDNN, and the values were still not finite.")


def contained(doing: str, function: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T | None:
    """The guard's own failure never replaces the user's error or result."""
    try:
        return function(*args, **kwargs)
    except Exception as problem:
        if signals.is_from_a_handler(problem):
            raise
        if classify(str(problem)) is None:  # a dead or full GPU is about to get a report of its own
            own_failure(doing, problem)
        return None


def own_failure(doing: str, problem: BaseException) -> None:
    count = put_bounded(_own_failures, doing, _own_failures.get(doing, 0) + 1)
    if is_worth_a_line(count):
        detail = environment.redact(text.gist(f"{type(problem).__name__}: {problem}"))
        log("WARNING", f"cudnn_guard failed in {doing}, and went on without it ({count} so far): {detail}")


def is_worth_a_line(count: int) -> bool:
    return count <= 3 or str(count).rstrip("0") == "1"


def _announce(fault: Fault, outcome: Outcome | None) -> str:
    remedy, health = (outcome.remedy if outcome else None), fault.health
    healthy = health.healthy if health else None
    if healthy and fault.kind == "device":  # the error speaks for itself, and may be that of another device
        healthy = None
    facts = Facts(
        environment=fault.environment if fault.environment.python else environment_for(fault),
        operation=fault.operation,
        device_healthy=healthy,
        device_error=environment.redact(health.error) if health and health.error else None,
        cured_by=remedy if outcome and not outcome.by_chance else None,
        not_cured_by=tuple(name for name in dict.fromkeys(fault.tried) if name != remedy),
    )
    error = environment.redact(fault.text[-_MAX_ERROR_TEXT:])
    findings = diagnose(error, facts)
    notes = [environment.redact(note) for note in fault.notes]
    incident = Incident(
        cause=findings[0].cause,
        remedy=remedy,
        recovered=outcome is not None,
        exact=not (outcome and outcome.caveats),
        caveats=tuple(outcome.caveats) if outcome else (),
        replayed=fault.replayed,
        layer=fault.layer,
        error=error,
        action=environment.redact(outcome.action if outcome else _why_not(fault)),
        fix=findings[0].fix,
        rank=environment.rank()[0],
        time=datetime.now(timezone.utc).isoformat(timespec="milliseconds"),
        details=json.dumps({"notes": notes, "causes": [asdict(each) for each in findings], "facts": asdict(facts)}),
    )
    if outcome:
        outcome.incident = incident
        outcome.told.put(fault.scope.site, True)
    summary = contained("wording the report", text.summary, incident, fault.operation, findings, notes) or str(incident)
    count = _count(fault, incident)
    level = "WARNING" if outcome else "ERROR"
    if count == 1:
        log(level, f"{summary}\n{contained('describing the machine', environment.describe, facts.environment) or ''}")
    elif is_worth_a_line(count):
        log(level, f"{text.headline(incident, fault.operation)}; {count} times so far. {incident.action}")
    _deliver(incident, fault.scope)
    return summary


def _why_not(fault: Fault) -> str:
    tried = f"Tried {', '.join(dict.fromkeys(fault.tried))} in vain. " if fault.tried else ""
    reasons = "".join(f"{reason[0].upper()}{reason[1:]}. " for reason in fault.reasons)
    return f"{tried}{reasons}The error is raised as it was."


def _count(fault: Fault, incident: Incident) -> int:
    """Faults are the same if they differ only in the layer and in numbers, such as sizes."""
    owner = fault.owner and fault.owner()
    counts = _counts.setdefault(fault.scope.site if owner is None else owner, dict)
    operation = fault.operation
    key = (_without_numbers(fault.message), operation.kind, operation.phase, incident.remedy, incident.exact)
    return put_bounded(counts, key, counts.get(key, 0) + 1)


def _without_numbers(message: str) -> str:
    return re.sub(r"[\d.]+(?: [KMGT]iB| bytes)?", "#", message.partition(". ")[0][:200])
