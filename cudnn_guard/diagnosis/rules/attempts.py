"""What was tried: the health check, and the remedies that did or did not help."""

from __future__ import annotations

from collections.abc import Iterator

from cudnn_guard.diagnosis.advice import guard
from cudnn_guard.diagnosis.case import Case
from cudnn_guard.diagnosis.evidence import DECISIVE, FAIR, SLIGHT, STRONG, WEAK, Evidence
from cudnn_guard.diagnosis.reporter import Action
from cudnn_guard.diagnosis.tables.cures import CURES

# These cure so many things that they say little of the cause.
_VAGUE = (Action.CHANGE_VERSION, Action.REINSTALL, Action.REBOOT, Action.FEWER_WORKERS)


def evidence(case: Case) -> Iterator[Evidence]:
    facts = case.facts
    if facts.device_healthy:
        # A failed assertion or a bad access kills the context, and a build without code for the GPU runs nothing.
        yield Evidence("bad_index", -2 * DECISIVE)
        yield Evidence("arch_mismatch", -SLIGHT)
        yield Evidence("hardware", -SLIGHT)
    if facts.transient:
        fix = "Nothing has to change if it stays rare. If it comes back, check the machine with `cudnn-guard doctor`."
        yield Evidence("unknown", FAIR, "The same call passed when it was run again, with nothing changed.", fix)
        yield Evidence("size_limit", -FAIR)
        yield Evidence("usage_error", -FAIR)
    if facts.cured_by == "release_memory":
        # The retry alone may have been the cure, if the fault was a passing one.
        yield Evidence("out_of_memory", STRONG - WEAK, "The call passed once cached memory had been released.")
    elif facts.cured_by == "split_batch":
        reason = "It works with a smaller batch or input."
        # In a report, "not supported" with no size over a limit has mostly turned out to be memory.
        limit = case.family in ("launch_limits", "illegal_access") or (case.live and case.family == "not_supported")
        yield Evidence("out_of_memory", WEAK if limit else FAIR, reason)
        yield Evidence("size_limit", WEAK, reason)
    elif facts.cured_by == "disable_cudnn":
        yield Evidence("cudnn_bug", FAIR if case.live else WEAK + SLIGHT, "The same call works without cuDNN.")
        yield Evidence("size_limit", WEAK if case.family == "not_supported" else 0)
        yield Evidence("bad_index", -WEAK)
    elif reason := guard.memory_remedy_evidence(case):
        yield Evidence("out_of_memory", STRONG, reason)
    yield from _cures(case)
    if facts.cured_by:
        yield Evidence("unknown", -SLIGHT)
    if "split_batch" in facts.not_cured_by:
        yield Evidence("out_of_memory", -WEAK - SLIGHT)
    if "release_memory" in facts.not_cured_by:
        yield Evidence("out_of_memory", -SLIGHT)
    if "disable_cudnn" in facts.not_cured_by and case.kind != "attention":
        yield Evidence("cudnn_bug", -WEAK)
        yield Evidence("library_conflict", -SLIGHT)


def _cures(case: Case) -> Iterator[Evidence]:
    helped, failed = case.reporter.helped, case.reporter.failed
    if Action.CHANGE_VERSION in helped:
        yield from (Evidence(other, -WEAK) for other in ("out_of_memory", "bad_index", "hardware"))
    for cause, actions in CURES.items():
        for action in actions:
            if action in helped:
                weight = WEAK if action in _VAGUE else FAIR + SLIGHT
                yield Evidence(cause, weight, f"The report says that {action.value} helped.")
            elif action in failed and action in (Action.UPDATE_DRIVER, Action.ALLOCATOR_SETTING):
                yield Evidence(cause, -2 * SLIGHT)
