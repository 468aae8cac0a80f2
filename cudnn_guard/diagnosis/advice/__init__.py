"""The fix for a cause, in the terms of the person who asks: their framework, platform and way of running it."""

from __future__ import annotations

from collections.abc import Callable

from cudnn_guard.diagnosis.advice import guard, guesses, installation, memory, runtime
from cudnn_guard.diagnosis.advice.steps import uncapitalised
from cudnn_guard.diagnosis.case import Case
from cudnn_guard.diagnosis.evidence import Evidence
from cudnn_guard.diagnosis.facts import Cause
from cudnn_guard.diagnosis.tables.cures import QUICK

_FIXES: dict[Cause, Callable[[Case], str]] = {
    "arch_mismatch": installation.build_for_this_machine,
    "driver_mismatch": installation.suitable_driver,
    "library_conflict": installation.one_cudnn,
    "library_missing": installation.find_library,
    "out_of_memory": memory.less_memory,
    "size_limit": runtime.within_limits,
    "bad_index": runtime.correct_indices,
    "usage_error": runtime.correct_call,
    "cudnn_bug": runtime.avoid_bug,
    "hardware": runtime.check_hardware,
    "unknown": guesses.narrow_down,
}


def general_fix(case: Case, cause: Cause) -> str:
    return _FIXES[cause](case)


def advise(case: Case, cause: Cause, specific: Evidence | None, *, is_first: bool, is_guess: bool) -> str:
    """The whole fix of a finding. `specific` is the weightiest evidence that brings a fix of its own."""
    specific = None if cause == "out_of_memory" and memory.memory_advice(case.facts.memory) else specific
    fix = specific.fix if specific else general_fix(case, cause)
    if allow := guard.allow_remedies(case, cause):
        return f"{allow} Otherwise, {uncapitalised(fix)}"
    action = specific.action if specific else None
    leads = (specific and specific.leads) or action in QUICK or (cause == "out_of_memory" and case.shortages)
    if is_guess and is_first and (led := guesses.lead_with_a_test(case, cause, fix, is_quick=action in QUICK)):
        return led
    run = guard.run_to_cure(case, cause)
    if not run:
        return fix
    if case.edits_code or leads or not guard.is_best(case, cause):
        return f"{fix} Or {uncapitalised(run)}"
    return f"{run} Without the guard, {uncapitalised(fix)}"
